"""The stage that settles a run's data: each split's files, checked and fingerprinted, and the collate hook.

A run that the first release began has fingerprints of other things: of all the files in a folder, and of a hook
without the modules that it imports. Where only those fit, it goes on with the data that it began with, and
gets a second fingerprint, NAME_imports, for those modules.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product

from mlm_tpu import console, storage
from mlm_tpu.cache import Cache, digest
from mlm_tpu.commands.stages.sources import DataSources, FoundSplit, choose_cache, find_outputs, find_split
from mlm_tpu.config.phases import phases_of
from mlm_tpu.config.schema import Config
from mlm_tpu.config.sources import SPLITS, DataConfig
from mlm_tpu.errors import UserError
from mlm_tpu.readers.checks import check_corpus_once
from mlm_tpu.readers.earlier_listing import list_source_as_first_released
from mlm_tpu.readers.fingerprints import fingerprint
from mlm_tpu.readers.hooks import Hook
from mlm_tpu.readers.hub import Hub
from mlm_tpu.readers.hub_files import HUB_PREFIX
from mlm_tpu.readers.model_code import ModelCode
from mlm_tpu.readers.outputs import Outputs
from mlm_tpu.readers.sources import shorten


@dataclass
class RunData:
    sources: DataSources
    collate_hook: Hook | None = None
    fingerprints: dict[str, str] = field(default_factory=dict)
    revisions: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def announce(self) -> None:
        for note in self.notes:
            console.say(note)
        for warning in dict.fromkeys(self.warnings):
            console.warn(warning)


def find_run_data(
    config: Config, stored: dict[str, str], hosts: int = 1, revisions: dict[str, str] | None = None
) -> RunData:
    """`stored` has the fingerprints of the run that is resumed, and is empty for a new one.

    `revisions` has the commits of Hub data sets that are settled already. Any other is pinned here.
    """
    output_dir = storage.locate(config.output_dir)
    cache = choose_cache(config.data.cache_dir, output_dir, hosts)
    outputs = find_outputs(output_dir, cache)
    hub = Hub(cache, revisions)
    data = RunData(DataSources({}, cache))
    for split in SPLITS:
        if config.data.sources(split):
            found = _find_split_of_run(config.data, split, outputs, cache, hub, stored)
            _add_split(data, split, found, stored)
            if not config.objective.is_fine_tuning:  # Every labelled row is checked as it is read.
                _check_split(data, split, stored)
    data.revisions = hub.revisions
    for name, commit in hub.revisions.items():
        if not name.endswith(f"@{commit}"):
            data.notes.append(f"{HUB_PREFIX}{name} is read at commit {commit}.")

    if config.objective.collate:
        hook = Hook("objective.collate", config.objective.collate)
        if hook.own_fingerprint == stored.get("collate") and _has_same_imports("collate", [hook], stored):
            hook.fingerprint = hook.own_fingerprint
        data.collate_hook = hook
        data.fingerprints["collate"] = hook.fingerprint
        _add_imports(data, "collate", [hook], stored)
    data.fingerprints |= extra_loss_fingerprint(config)
    return data


def extra_loss_fingerprint(config: Config) -> dict[str, str]:
    reference = config.objective.extra_loss
    return {"extra_loss": ModelCode.from_config("objective.extra_loss", reference).fingerprint} if reference else {}


def pin_revisions(config: Config, revisions: dict[str, str]) -> dict[str, str]:
    """The commit of each Hub data set that the config names: the one in `revisions`, or else its latest."""
    hub = Hub(Cache.at(None), revisions)
    for phase, split in product(phases_of(config), SPLITS):
        for source in phase.config.data.sources(split):
            for path in source.paths:
                if path.startswith(HUB_PREFIX):
                    hub.pin(path, source.revision, f"data.{split}")
    return hub.revisions


def _find_split_of_run(
    settings: DataConfig, split: str, outputs: Outputs, cache: Cache, hub: Hub, stored: dict[str, str]
) -> FoundSplit:
    if split not in stored:
        return find_split(settings, split, outputs, hub=hub)
    found = None
    with suppress(UserError):  # It is raised again below, unless the run began with other files.
        found = find_split(settings, split, outputs, hub=hub)
    if found and fingerprint(found.corpora, cache) == stored[split]:
        return found
    earlier = _find_split_as_first_released(settings, split, outputs, cache, hub, stored)
    if earlier is None:
        return found or find_split(settings, split, outputs, hub=hub)

    files = _files(earlier)
    kept = set(files).difference(_files(found) if found else [])
    if kept:
        names = shorten([file.name for file in files if file in kept])
        earlier.warnings.append(f"The run keeps files in data.{split} that a new run would leave out: {names}.")
    return earlier


def _find_split_as_first_released(
    settings: DataConfig, split: str, outputs: Outputs, cache: Cache, hub: Hub, stored: dict[str, str]
) -> FoundSplit | None:
    """The split as the first release found it, if that gives the stored fingerprint."""
    try:
        found = find_split(settings, split, outputs, list_files=list_source_as_first_released, hub=hub)
    except UserError:
        return None
    hooks = _transforms(found)
    for hook in hooks:
        hook.fingerprint = hook.own_fingerprint
    fits = fingerprint(found.corpora, cache) == stored[split] and _has_same_imports(split, hooks, stored)
    return found if fits else None


def _add_split(data: RunData, split: str, found: FoundSplit, stored: dict[str, str]) -> None:
    cache = data.sources.cache
    data.sources.corpora[split] = found.corpora
    data.fingerprints[split] = fingerprint(found.corpora, cache)
    data.notes += found.notes
    data.warnings += found.warnings
    _add_imports(data, split, _transforms(found), stored)


def _check_split(data: RunData, split: str, stored: dict[str, str]) -> None:
    is_resumed = data.fingerprints[split] == stored.get(split)
    for corpus in data.sources.corpora[split]:
        try:
            data.warnings += check_corpus_once(corpus, data.sources.cache)
        except UserError as error:
            if not is_resumed:
                raise
            cause = str(error).partition("\n")[0]
            data.warnings.append(f"The run reads data.{split} as it began to, but a new run would be refused. {cause}")


def _add_imports(data: RunData, name: str, hooks: list[Hook], stored: dict[str, str]) -> None:
    """Fingerprint the imports that the hooks' own fingerprints leave out."""
    if all(not hook.imports_fingerprint or hook.fingerprint != hook.own_fingerprint for hook in hooks):
        return
    data.fingerprints[f"{name}_imports"] = _imports_fingerprint(hooks)
    if f"{name}_imports" not in stored:
        data.warnings.append(
            f"The run began without a record of the modules that {hooks[0].key} imports. They are taken to be "
            "unchanged, and an edit is noticed after `train` has resumed it."
        )


def _has_same_imports(name: str, hooks: list[Hook], stored: dict[str, str]) -> bool:
    return stored.get(f"{name}_imports") in (None, _imports_fingerprint(hooks))


def _imports_fingerprint(hooks: list[Hook]) -> str:
    return digest([hook.imports_fingerprint for hook in hooks])


def _transforms(found: FoundSplit) -> list[Hook]:
    return [corpus.transform for corpus in found.corpora if corpus.transform]


def _files(found: FoundSplit) -> list[storage.Location]:
    return [file for corpus in found.corpora for file in corpus.files]
