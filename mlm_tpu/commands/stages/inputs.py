"""From a config to a run's inputs: the resolved config, the files and the tokenizer. Nothing is tokenized yet."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from mlm_tpu import storage
from mlm_tpu.commands.stages.branching import open_branch_point, require_parents_model
from mlm_tpu.commands.stages.model import configured_block, resolve_config
from mlm_tpu.commands.stages.model_source import open_model, require_another_run, split_step
from mlm_tpu.commands.stages.run_data import RunData, find_run_data, pin_revisions
from mlm_tpu.commands.stages.sources import DataSources
from mlm_tpu.commands.stages.tokenizer import ANOTHER_TOKENIZER, load_or_train_tokenizer, tokenizer_changes
from mlm_tpu.config.phases import phases_of
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import UserError
from mlm_tpu.hf.pretrained import Pretrained
from mlm_tpu.readers.hooks import Hook
from mlm_tpu.runs.folder import CHOOSE_ANOTHER_FOLDER, RunFolder
from mlm_tpu.runs.manifest import FormatVersions, Manifest, Parent, versions_for
from mlm_tpu.runs.resume import run_changes, with_stored_separators
from mlm_tpu.store.token_store import TokenStore
from mlm_tpu.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class RunInputs:
    """Of one phase. The functions here give the first, and `phase_inputs.py` the others."""

    config: Config  # resolved
    folder: RunFolder
    resumed: Manifest | None  # None for a new run
    pretrained: Pretrained | None  # model.init_from, unless the resumed run began from it and needs it no longer
    sources: DataSources
    collate_hook: Hook | None
    fingerprints: dict[str, str]  # of each split's files, and of the collate hook's code
    tokenizer: Tokenizer
    revisions: dict[str, str]  # the commit of each Hub data set, by "owner/name@revision"
    versions: FormatVersions
    parent: Parent | None = None
    phase_name: str | None = None
    origins: tuple["SourceOrigin", ...] = ()  # of each training source, if the run has several phases or a parent


@dataclass(eq=False)
class SourceGroup:
    """The training sources that one phase brings in. They share a token store, which later phases use as it is."""

    inputs: RunInputs  # with these sources alone
    store: TokenStore | None = None  # once it has been opened


class SourceOrigin(NamedTuple):
    group: SourceGroup
    number: int  # among the group's sources


def read_inputs(
    config: Config, resumed: Manifest | None = None, hosts: int = 1, revisions: dict[str, str] | None = None
) -> RunInputs:
    """The inputs that a config names. A resumed run keeps the tokenizer and the commits that it has stored."""
    if resumed:
        config = with_stored_separators(resumed, config)
        revisions = revisions or resumed.revisions
    revisions = revisions or parents_revisions(config)
    data = find_run_data(config, resumed.fingerprints if resumed else {}, hosts, revisions)
    data.announce()
    return _with_model_and_tokenizer(config, resumed, data)


def _with_model_and_tokenizer(config: Config, resumed: Manifest | None, data: RunData) -> RunInputs:
    folder = RunFolder(config.output_dir)
    branch_point = open_branch_point(config) if config.train.branch_from and not resumed else None
    earlier = branch_point.manifest if branch_point else resumed

    init_from = config.model.init_from
    pretrained = None
    init_from_spec = None
    if init_from and earlier and earlier.config.model.init_from == init_from:
        init_from_spec = earlier.spec
    elif init_from:
        require_another_run(init_from, config.output_dir)
        pretrained = open_model(init_from, block=configured_block(config))
        init_from_spec = pretrained.spec
    config = resolve_config(config, init_from_spec)

    parent = resumed.parent if resumed else None
    if branch_point:
        parent = Parent(branch_point.step, branch_point.manifest)
        tokenizer = Tokenizer.open(branch_point.run.tokenizer)
        require_parents_model(
            parent.manifest, config, tokenizer_changes(parent.manifest, tokenizer, config, data.sources)
        )
    elif resumed:
        tokenizer = Tokenizer.open(folder.tokenizer)
    else:
        tokenizer = load_or_train_tokenizer(config, data.sources)
    return RunInputs(
        config,
        folder,
        resumed,
        pretrained,
        data.sources,
        data.collate_hook,
        data.fingerprints,
        tokenizer,
        data.revisions,
        versions_for(earlier),
        parent,
        phases_of(config)[0].name,
    )


def revisions_for_writing(config: Config, *, restart: bool) -> dict[str, str]:
    """The commits of a run's Hub data sets. One host asks for all, so that a push cannot come between two hosts."""
    recorded = {} if restart else recorded_revisions(RunFolder(config.output_dir))
    return pin_revisions(config, recorded or parents_revisions(config))


def parents_revisions(config: Config) -> dict[str, str]:
    """A branch reads a Hub data set at its parent's commit, or it would be a new source."""
    if not config.train.branch_from:
        return {}
    location, _ = split_step(config.train.branch_from)
    return recorded_revisions(RunFolder(location))


def inputs_for_writing(config: Config, hosts: int = 1, revisions: dict[str, str] | None = None) -> RunInputs:
    """For a command that writes to `output_dir`. It resumes the run that is there, and refuses any other."""
    folder = RunFolder(config.output_dir)
    folder.require_no_foreign_files()
    inputs = read_inputs(config, folder.read_manifest(), hosts, revisions or recorded_revisions(folder))
    changes = _changes(inputs)
    if changes:
        raise another_run(folder, changes)
    return inputs


def inputs_for_reading(config: Config) -> RunInputs:
    """Those of the run in `output_dir` if this is its config, and else those of a run that is yet to begin."""
    folder = RunFolder(config.output_dir)
    resumed = folder.read_manifest()
    if resumed:
        resumed_config = with_stored_separators(resumed, config)
        data = find_run_data(resumed_config, resumed.fingerprints, revisions=resumed.revisions)
        inputs = _with_model_and_tokenizer(resumed_config, resumed, data)
        if not _changes(inputs):
            data.announce()
            return inputs
    return read_inputs(config, revisions=recorded_revisions(folder))


def require_writable(inputs: RunInputs) -> None:
    """Refuse what `inputs_for_writing` would, given the result of `inputs_for_reading`."""
    inputs.folder.require_no_foreign_files()
    earlier = inputs.folder.read_manifest()
    if earlier and not inputs.resumed:
        changes = run_changes(earlier, inputs.config, inputs.fingerprints)
        raise another_run(inputs.folder, changes or [ANOTHER_TOKENIZER])


def recorded_revisions(folder: RunFolder) -> dict[str, str]:
    """They hold before the run has a result too, so that `train` finds the store that `prepare` built."""
    stored = storage.read_json(folder.manifest) if folder.manifest.exists() else None
    revisions = stored.get("revisions") if isinstance(stored, dict) else None
    return revisions if isinstance(revisions, dict) else {}


def another_run(folder: RunFolder, changes: list[str]) -> UserError:
    listed = "".join(f"\n  {change}" for change in changes)
    return UserError(f"output_dir {folder.path} holds another run:{listed}\n{CHOOSE_ANOTHER_FOLDER}")


@contextmanager
def without_restart_advice(remedy: str) -> Iterator[None]:
    """The stages suggest --restart, which only `train` has. Another command gives `remedy` instead."""
    try:
        yield
    except UserError as error:
        if CHOOSE_ANOTHER_FOLDER not in str(error):
            raise
        raise UserError(str(error).replace(CHOOSE_ANOTHER_FOLDER, remedy)) from None


def _changes(inputs: RunInputs) -> list[str]:
    if not inputs.resumed:
        return []
    changes = run_changes(inputs.resumed, inputs.config, inputs.fingerprints)
    return changes or tokenizer_changes(inputs.resumed, inputs.tokenizer, inputs.config, inputs.sources)
