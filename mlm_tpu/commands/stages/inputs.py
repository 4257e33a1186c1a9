"""From a config to a run's inputs: the resolved config, the files and the tokenizer. Nothing is tokenized yet."""

from dataclasses import dataclass

from mlm_tpu.commands.stages.model import read_loaded_spec, resolve_config
from mlm_tpu.commands.stages.sources import DataSources, find_sources
from mlm_tpu.commands.stages.tokenizer import load_or_train_tokenizer, tokenizer_changes
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import UserError
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.readers.fingerprints import fingerprint
from mlm_tpu.readers.hooks import Hook
from mlm_tpu.runs.folder import CHOOSE_ANOTHER_FOLDER, RunFolder
from mlm_tpu.runs.manifest import Manifest
from mlm_tpu.runs.resume import run_changes
from mlm_tpu.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class RunInputs:
    config: Config  # resolved
    folder: RunFolder
    earlier: Manifest | None  # of the run that is resumed
    loaded: ModelSpec | None  # of model.init_from
    sources: DataSources
    collate_hook: Hook | None
    tokenizer: Tokenizer


def read_inputs(config: Config, earlier: Manifest | None = None, hosts: int = 1) -> RunInputs:
    """With `earlier`, the tokenizer is the one that the run has stored."""
    folder = RunFolder(config.output_dir)
    sources = find_sources(config.data, folder.path, hosts)
    loaded = read_loaded_spec(config.model.init_from, earlier)
    config = resolve_config(config, loaded)
    collate_hook = Hook("objective.collate", config.objective.collate) if config.objective.collate else None
    tokenizer = Tokenizer.open(folder.tokenizer) if earlier else load_or_train_tokenizer(config, sources)
    return RunInputs(config, folder, earlier, loaded, sources, collate_hook, tokenizer)


def inputs_for_writing(config: Config, hosts: int = 1) -> RunInputs:
    """For a command that writes to `output_dir`. It resumes the run that is there, and refuses any other."""
    folder = RunFolder(config.output_dir)
    folder.require_no_foreign_files()
    inputs = read_inputs(config, folder.read_manifest(), hosts)
    changes = _changes(inputs)
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise UserError(f"output_dir {folder.path} holds another run:{listed}\n{CHOOSE_ANOTHER_FOLDER}")
    return inputs


def inputs_for_reading(config: Config) -> RunInputs:
    """Those of the run in `output_dir` if this is its config, and else those of a run that is yet to begin."""
    inputs = read_inputs(config, RunFolder(config.output_dir).read_manifest())
    return read_inputs(config) if _changes(inputs) else inputs


def fingerprint_inputs(inputs: RunInputs) -> dict[str, str]:
    """The fingerprints of the splits' content, and of the collate hook's code."""
    cache = inputs.sources.cache
    fingerprints = {split: fingerprint(corpora, cache) for split, corpora in inputs.sources.corpora.items()}
    if inputs.collate_hook:
        fingerprints["collate"] = inputs.collate_hook.fingerprint
    return fingerprints


def _changes(inputs: RunInputs) -> list[str]:
    if not inputs.earlier:
        return []
    changes = run_changes(inputs.earlier, inputs.config, fingerprint_inputs(inputs))
    return changes or tokenizer_changes(inputs.earlier, inputs.tokenizer, inputs.config, inputs.sources)
