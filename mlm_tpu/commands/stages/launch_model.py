"""A run's model as a slice's workers will make it, without reading any weights or labels."""

from dataclasses import replace
from typing import NamedTuple, cast

from mlm_tpu import storage, storage_errors
from mlm_tpu.architectures import FineTuningTask
from mlm_tpu.commands.stages.context import with_first_context
from mlm_tpu.commands.stages.model import missing_generator_error, new_model_spec, with_block
from mlm_tpu.commands.stages.model_source import find_checkpoint, find_run, require_another_run
from mlm_tpu.commands.stages.scoring import choose_best_metric
from mlm_tpu.commands.stages.task import require_usable_tokenizer
from mlm_tpu.config.objective import ObjectiveConfig
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import UserError
from mlm_tpu.hf.configs import MODEL_TYPES, is_discriminator_config, with_defaults, with_generator
from mlm_tpu.hf.exporting import export_bytes
from mlm_tpu.hf.head_configs import classifier_from_config
from mlm_tpu.hf.own_block_config import split_own_block
from mlm_tpu.hf.pretrained import spec_without_weights
from mlm_tpu.hf.weight_names import GENERATOR_FOLDER
from mlm_tpu.models.heads.objectives import objective_for
from mlm_tpu.models.objective import Metric
from mlm_tpu.models.spec import HeadSpec, ModelSpec
from mlm_tpu.runs.manifest import Manifest
from mlm_tpu.tasks import metrics
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.tpu import hub_access
from mlm_tpu.tpu.reachability import is_hub_name

_KEY = "model.init_from"
_WEIGHTS_FILES = {"model.safetensors", "model.safetensors.index.json"}
_POSSIBLE_METRICS: dict[FineTuningTask, tuple[str, ...]] = {
    "classification": (*metrics.CLASS_METRICS, *metrics.MULTI_LABEL_METRICS),  # The data decides between them.
    "regression": metrics.NUMBER_METRICS,
    "tagging": metrics.TAG_METRICS,
    "text_to_text": metrics.TEXT_METRICS,
}


class InitialModel(NamedTuple):
    spec: ModelSpec | None  # None without model.init_from
    download_bytes: int  # on each worker's disk


def find_initial_model(config: Config, resumed: Manifest | None, step: int) -> InitialModel:
    source = config.model.init_from
    if not source:
        return InitialModel(None, 0)
    stored_spec = resumed.spec if resumed and resumed.config.model.init_from == source else None
    if stored_spec and step:
        return InitialModel(stored_spec, 0)

    may_be_tied = config.model.tie_word_embeddings
    if is_hub_name(source):
        model = _describe_files(source, hub_access.list_model(source), may_be_tied)
    else:
        with storage_errors.explained(source):
            require_another_run(source, config.output_dir)
            model = _describe_stored(source, may_be_tied)
    return InitialModel(stored_spec or model.spec, model.download_bytes)


def new_spec(config: Config, init_from: ModelSpec | None, tokenizer: Tokenizer | None) -> ModelSpec:
    """For a resolved config."""
    if tokenizer is None:
        return spec_without_tokenizer(config)
    require_usable_tokenizer(config, tokenizer)
    if init_from and not config.objective.is_fine_tuning:
        _require_pretraining_head(init_from)
    spec = new_model_spec(config.model, init_from, tokenizer, config.batch.max_length)
    return _with_smallest_head(with_first_context(spec, config), config.objective)


def spec_without_tokenizer(config: Config) -> ModelSpec:
    """The size of a tokenizer.source is not known yet, so its embeddings count as nearly nothing."""
    vocab_size = 1 if config.tokenizer.source else config.tokenizer.vocab_size
    spec = ModelSpec.from_config(config.model, vocab_size, pad_id=0, max_length=config.batch.max_length)
    return _with_smallest_head(with_first_context(with_block(spec, config), config), config.objective)


def require_possible_metric(best_metric: str | None, spec: ModelSpec) -> None:
    names = _POSSIBLE_METRICS[spec.head.task] if isinstance(spec.head, HeadSpec) else ()
    task_metrics = [Metric(name, higher_is_better=True) for name in names]
    choose_best_metric((*objective_for(spec).metrics, *task_metrics), best_metric)


def _with_smallest_head(spec: ModelSpec, settings: ObjectiveConfig) -> ModelSpec:
    """Unless the config names the classes, only the data does. Then one output stands for them."""
    if not settings.is_fine_tuning:
        return spec
    return replace(spec, head=HeadSpec(cast(FineTuningTask, settings.name), settings.labels or ("unknown",)))


def _require_pretraining_head(init_from: ModelSpec) -> None:
    if init_from.head == "none":  # Without reading weights, only a discriminator is known to lack it.
        raise missing_generator_error(_KEY)
    if isinstance(init_from.head, HeadSpec) and not init_from.traits.has_decoder:
        raise UserError(
            f"{_KEY} has a {init_from.head.task} head, but {init_from.traits.task} needs its pretraining head.\n"
            "Use a model that was saved with that head, or set objective.name to fine-tune this one."
        )


def _describe_stored(source: str, may_be_tied: bool) -> InitialModel:
    """A run, `RUN@STEP` or a Hugging Face folder, as `open_model` would open it."""
    checkpoint = find_checkpoint(source, _KEY)
    if checkpoint:  # It is exported to the worker's disk, so it takes about as much of it as a download of the export.
        return InitialModel(checkpoint.spec, export_bytes(replace(checkpoint.spec, block=None)))
    run, _ = find_run(source, _KEY)
    return _describe_files(source, _list_folder(run.hf if run else storage.locate(source)), may_be_tied)


def _list_folder(folder: storage.Location) -> hub_access.ModelFiles:
    children = {file.name: file for file in storage.children(folder)}
    if GENERATOR_FOLDER in children:
        children |= {f"{GENERATOR_FOLDER}/{file.name}": file for file in storage.children(folder / GENERATOR_FOLDER)}
    files = {name: file for name, file in children.items() if name.endswith((".json", ".safetensors"))}
    if not files:
        raise UserError(f"{_KEY}: {folder} holds no model.\nGive a run, or a folder that Transformers has saved.")
    sizes = {name: file.stat().st_size for name, file in files.items()}
    return hub_access.ModelFiles(sizes, files.get("config.json"), files.get(f"{GENERATOR_FOLDER}/config.json"))


def _describe_files(source: str, files: hub_access.ModelFiles, may_be_tied: bool) -> InitialModel:
    """Only its weights tell a bare backbone from a model with its pretraining head, so it counts as the second."""
    if files.config is None:
        raise UserError(f"{_KEY}: {source} holds no config.json.\nName a model that Transformers has saved.")
    config_json, block = split_own_block(storage.read_json(files.config))
    model_type = config_json.get("model_type")
    if model_type not in MODEL_TYPES:
        raise UserError(f"{_KEY}: {source} is a {model_type} model.\nUse one of: {', '.join(MODEL_TYPES)}.")
    if _WEIGHTS_FILES.isdisjoint(files.sizes):
        raise UserError(
            f"{_KEY}: {source} has no model.safetensors.\n"
            "Load the model in Transformers and call save_pretrained, which writes that file."
        )

    config = with_defaults(config_json)
    spec = replace(spec_without_weights(config, may_be_tied=may_be_tied), block=block)
    if is_discriminator_config(config):
        spec = replace(spec, head="none")
        if files.generator_config:
            spec = with_generator(spec, with_defaults(storage.read_json(files.generator_config)))
    classifier = None if spec.traits.has_decoder else classifier_from_config(config)
    return InitialModel(replace(spec, head=classifier) if classifier else spec, files.weight_bytes)
