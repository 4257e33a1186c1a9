"""A run's data, evaluations and tokenizer as a slice's workers will find them, without reading a corpus."""

from collections.abc import Iterable
from typing import Any

from mlm_tpu import console, storage_errors
from mlm_tpu.cache import Cache
from mlm_tpu.commands.stages import prepared
from mlm_tpu.commands.stages.inputs import recorded_revisions
from mlm_tpu.commands.stages.sources import DataSources, find_outputs, find_split
from mlm_tpu.commands.stages.tokenizer import load_or_train_tokenizer
from mlm_tpu.config.evaluations import Evaluation
from mlm_tpu.config.keys import map_hooks
from mlm_tpu.config.schema import Config
from mlm_tpu.config.sources import SPLITS
from mlm_tpu.errors import UserError, first_line
from mlm_tpu.inference.variants import read_wild_type, require_residue_model
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.readers.earlier_listing import list_source_as_first_released
from mlm_tpu.readers.hooks import Hook
from mlm_tpu.readers.hub import Hub
from mlm_tpu.readers.outputs import Outputs
from mlm_tpu.readers.sources import list_source
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.runs.manifest import Manifest, versions_for
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.tpu import hub_access


def load_hooks(config: Config) -> bool:
    """False if a hook does not load here, but may with the packages that only the workers have."""
    try:
        for key, value in config.flat().items():
            map_hooks(key, value, lambda key, reference: Hook(key, reference).reference)
    except UserError as error:
        if not workers_have_other_packages(config):
            raise
        unchecked = "the hooks load" if config.objective.is_fine_tuning else "the corpus is prepared"
        console.warn(f"It is not checked whether {unchecked}, since on this machine {first_line(error)}")
        return False
    return True


def without_hooks(config: Config) -> Config:
    def no_hook(key: str, reference: str) -> Any:
        return None

    given = config.flat(only_given=True)
    return config.replace({key: map_hooks(key, value, no_hook) for key, value in given.items()})


def workers_have_other_packages(config: Config) -> bool:
    return bool(config.launch.packages or config.launch.image)


def is_from_first_release(resumed: Manifest | None) -> bool:
    return versions_for(resumed).batch_order == 1


def find_sources(config: Config, folder: RunFolder, cache: Cache, resumed: Manifest | None) -> DataSources:
    hub = Hub(cache, recorded_revisions(folder))
    outputs = find_outputs(folder.path, cache)
    list_files = list_source_as_first_released if is_from_first_release(resumed) else list_source
    sources = DataSources({}, cache)
    for split in SPLITS:
        paths = config.data.paths(split)
        if not paths:
            continue
        try:
            with storage_errors.explained(", ".join(paths)):
                sources.corpora[split] = find_split(config.data, split, outputs, list_files=list_files, hub=hub).corpora
        except UserError:
            require_splits_readable(config, [split])  # A missing token has a remedy of its own.
            raise
    return sources


def require_splits_readable(config: Config, splits: Iterable[str]) -> None:
    for split in splits:
        hub_access.require_data_sets_readable(f"data.{split}", config.data.paths(split))


def find_tokenizer(config: Config, sources: DataSources, fingerprints: dict[str, str]) -> Tokenizer | None:
    """That of a new run. None if it is yet to be trained."""
    if not config.tokenizer.source and not config.model.init_from:
        return prepared.find_trained_tokenizer(config, sources) if "train" in fingerprints else None
    hub_access.require_tokenizer_readable(config.tokenizer.source)
    return load_or_train_tokenizer(config, sources)


def check_evaluations(config: Config, spec: ModelSpec, tokenizer: Tokenizer | None, cache: Cache) -> None:
    """Their files are listed. Only a wild type is read."""
    hub = Hub(Cache(cache.root))  # The workers keep these listings out of the shared cache too.
    for evaluation in config.evaluations:
        try:
            with storage_errors.explained(", ".join(evaluation.paths)):
                _require_files(evaluation, hub)
                _require_suitable_model(evaluation, spec, tokenizer)
        except UserError as error:
            raise UserError(f"Evaluation {evaluation.name}: {error}") from None


def _require_files(evaluation: Evaluation, hub: Hub) -> None:
    for key in ("path", "train"):
        for source in evaluation.sources(key):
            hub_access.require_data_sets_readable(key, source.paths)
            list_source(source, key, Outputs(), hub)


def _require_suitable_model(evaluation: Evaluation, spec: ModelSpec, tokenizer: Tokenizer | None) -> None:
    if evaluation.kind in ("minimal_pairs", "variants") and spec.task != "masked_lm":
        raise UserError(
            f"{evaluation.kind} needs a masked LM, but objective.name is {spec.task}.\n"
            "Remove the entry, or use a kind that needs only embeddings: similarity or linear_probe."
        )
    if evaluation.wild_type:
        wild_type = read_wild_type(evaluation.wild_type, "wild_type")
        if tokenizer:
            require_residue_model(spec, tokenizer, wild_type)
