"""Uploading an export to a model repository of the Hugging Face Hub, in one commit."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, constants, errors, get_token
from huggingface_hub.utils import validate_repo_id

from mlm_tpu import console
from mlm_tpu.errors import UserError, first_line
from mlm_tpu.readers.hub_errors import raise_if_outage
from mlm_tpu.readers.hub_files import HUB_PREFIX
from mlm_tpu.redaction import redact
from mlm_tpu.storage_errors import StorageUnavailable

# They belong to the repository, not to a model in it.
_KEPT_FILES = {".gitattributes", "LICENSE", "LICENSE.md", "LICENSE.txt"}
_LOG_IN = (
    "Create a token with write access at https://huggingface.co/settings/tokens. "
    "Then run `hf auth login`, or set HF_TOKEN, which takes precedence."
)


@dataclass(frozen=True)
class HubTarget:
    repository: str  # owner/name
    public: bool = False
    replace: bool = False  # whether it may hold a model already


def is_hub_location(location: str) -> bool:
    """Also with a slash too few, which would otherwise become a local folder."""
    return location.startswith("hf:/")


def repository_name(location: str) -> str:
    """owner/name, from hf://owner/name."""
    name = location.removeprefix(HUB_PREFIX).removesuffix("/")
    with suppress(errors.HFValidationError):
        validate_repo_id(name)
        if "/" in name:
            return name
    raise UserError(
        f"{location} is not the name of a model on the Hub.\n"
        "Write hf://owner/name, with letters, digits, and single -, _ or . between them."
    )


def prepare_repository(target: HubTarget) -> None:
    """Refuse all that would stop the upload. A new repository is created empty, since only that proves the access."""
    with _client(target.repository) as api:
        api.create_repo(target.repository, private=not target.public, exist_ok=True)
        api.auth_check(target.repository, write=True)
        _require_suitable(api.model_info(target.repository), target)


def upload(folder: Path, target: HubTarget, message: str) -> None:
    """The repository then holds the folder's files, and none of an earlier model."""
    files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
    with _client(target.repository) as api:
        before = api.model_info(target.repository)
        _require_suitable(before, target)  # It may have changed during the export.
        earlier_files = _model_files(before)
        stale_files = [name for name in earlier_files if name not in files]
        additions = [CommitOperationAdd(name, file) for name, file in files.items()]
        deletions = [CommitOperationDelete(name) for name in stale_files]
        # `upload_folder` may split its work into several commits.
        api.create_commit(target.repository, [*additions, *deletions], commit_message=message, parent_commit=before.sha)
    if earlier_files:
        removed = f" Removed: {', '.join(stale_files)}." if stale_files else ""
        console.say(f"The earlier files stay in the repository's history, at revision {before.sha}.{removed}")


def _require_suitable(info: ModelInfo, target: HubTarget) -> None:
    name = target.repository
    if not info.private and not target.public:
        raise UserError(
            f"{name} is a public repository, so anyone could download the model.\n"
            "Pass --public if you mean that. Otherwise choose another name, or make it private in its settings."
        )
    if info.private and target.public:
        raise UserError(
            f"{name} is a private repository, and making it public would publish its history too.\n"
            "Leave out --public, choose another name, or make it public in its settings."
        )
    files = _model_files(info)
    if files and not target.replace:
        raise UserError(
            f"{name} already holds {len(files)} file(s), such as {files[0]}.\n"
            "Choose another name, or pass --replace, after which they stay only in the repository's history."
        )


def _model_files(info: ModelInfo) -> list[str]:
    return sorted({file.rfilename for file in info.siblings or []} - _KEPT_FILES)


@contextmanager
def _client(repository: str) -> Iterator[HfApi]:
    """A client with the user's token. Its errors are raised as ours."""
    if constants.HF_HUB_OFFLINE:
        raise UserError(f"HF_HUB_OFFLINE is set, so nothing can be uploaded to {repository}.\nUnset it.")
    token = get_token()
    if not token:
        raise UserError(f"Uploading to {repository} needs a token of the Hub, and there is none.\n{_LOG_IN}")
    api = HfApi(token=token)
    try:
        yield api
    except UserError:
        raise
    except Exception as error:  # The Hub's client has a kind for each way to fail.
        failure = f"The upload to {repository} failed"
        raise_if_outage(error, failure)
        # The client parses one answer before it looks at its status, and Xet has timeouts of its own.
        if isinstance(error, json.JSONDecodeError | TimeoutError):
            raise StorageUnavailable(
                f"{failure}: the Hub gave no proper answer.\nCheck the network, or wait for the Hub to recover."
            ) from None
        raise UserError(redact(_explain(error, api, repository), [token])) from None


def _explain(error: Exception, api: HfApi, repository: str) -> str:
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    reason = getattr(error, "server_message", None) or " ".join(str(error).split()) or first_line(error)
    if status == HTTPStatus.UNAUTHORIZED:
        return f"The Hub does not accept the token, which may have expired or been revoked.\n{_LOG_IN}"
    if status == HTTPStatus.FORBIDDEN:
        return _explain_missing_access(api, repository) or (
            f"The Hub refuses to write to {repository} ({reason}).\n"
            "Check the token's permissions, your role in the organization, and its storage quota."
        )
    if status == HTTPStatus.PRECONDITION_FAILED:
        return f"{repository} got another commit during the upload, and is left so.\nLook at it, then export again."
    return (
        f"The upload to {repository} failed ({reason}).\nCheck the name and the repository's page, then export again."
    )


def _explain_missing_access(api: HfApi, repository: str) -> str | None:
    """None if the account does not show why. The Hub strictly limits `whoami`, so it is asked only after a refusal."""
    try:
        account = api.whoami()
        user = account["name"]
    except Exception:  # The refusal is still the error to report.
        return None
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        return f"The token of {user} is read-only, so it cannot upload to {repository}.\n{_LOG_IN}"

    owner, _, name = repository.partition("/")
    namespaces = [user, *(organization["name"] for organization in account.get("orgs", []))]
    if owner.lower() in map(str.lower, namespaces):
        return None
    return (
        f"The token is that of {user}, who may not write to {owner}.\n"
        f"Export to {HUB_PREFIX}{user}/{name}, or use a token of {owner} or of one of its members."
    )
