"""A run's data, tokenizer and model as a slice's workers will find them, without reading a corpus or any weights."""

from typing import Any

from mlm_tpu import console, storage_errors
from mlm_tpu.cache import Cache
from mlm_tpu.commands.stages import prepared
from mlm_tpu.commands.stages.inputs import recorded_revisions
from mlm_tpu.commands.stages.model import new_model_spec
from mlm_tpu.commands.stages.sources import DataSources, find_outputs, find_split
from mlm_tpu.commands.stages.task import require_usable_tokenizer
from mlm_tpu.commands.stages.tokenizer import load_or_train_tokenizer
from mlm_tpu.config.keys import map_hooks
from mlm_tpu.config.schema import Config
from mlm_tpu.config.sources import SPLITS
from mlm_tpu.errors import UserError, first_line
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.readers.earlier_listing import list_source_as_first_released
from mlm_tpu.readers.hooks import Hook
from mlm_tpu.readers.hub import Hub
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
        console.warn(f"It is not checked whether the corpus is prepared, since on this machine {first_line(error)}")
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
            hub_access.require_data_sets_readable(config, [split])  # A missing token has a remedy of its own.
            raise
    return sources


def find_initial_model(config: Config, resumed: Manifest | None, step: int) -> tuple[ModelSpec | None, int]:
    """The spec of `model.init_from`, and the bytes that each worker downloads of it."""
    name = config.model.init_from
    if not name:
        return None, 0
    stored_spec = resumed.spec if resumed and resumed.config.model.init_from == name else None
    if stored_spec and step:
        return stored_spec, 0
    model = hub_access.describe_model(name, may_be_tied=config.model.tie_word_embeddings)
    return stored_spec or model.spec, model.download_bytes


def find_tokenizer(config: Config, sources: DataSources, fingerprints: dict[str, str]) -> Tokenizer | None:
    """That of a new run. None if it is yet to be trained."""
    if not config.tokenizer.source and not config.model.init_from:
        return prepared.find_trained_tokenizer(config, sources) if "train" in fingerprints else None
    hub_access.require_tokenizer_readable(config.tokenizer.source)
    return load_or_train_tokenizer(config, sources)


def new_spec(config: Config, init_from: ModelSpec | None, tokenizer: Tokenizer | None) -> ModelSpec:
    if tokenizer is None:
        return spec_without_tokenizer(config)
    require_usable_tokenizer(config, tokenizer)
    return new_model_spec(config.model, init_from, tokenizer, config.batch.max_length)


def spec_without_tokenizer(config: Config) -> ModelSpec:
    """The size of a tokenizer.source is not known yet, so its embeddings count as nearly nothing."""
    vocab_size = 1 if config.tokenizer.source else config.tokenizer.vocab_size
    return ModelSpec.from_config(config.model, vocab_size, pad_id=0, max_length=config.batch.max_length)
