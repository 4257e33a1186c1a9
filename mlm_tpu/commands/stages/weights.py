"""The stage that reads the weights of `model.init_from`."""

from dataclasses import replace

from mlm_tpu import console
from mlm_tpu.commands.stages.inputs import RunInputs
from mlm_tpu.commands.stages.model import missing_generator_error
from mlm_tpu.commands.stages.model_source import open_model, open_model_tokenizer
from mlm_tpu.config.objective import ObjectiveConfig
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import UserError
from mlm_tpu.hf.converting import from_hf, missing_weights, require_importable
from mlm_tpu.hf.pretrained import Pretrained
from mlm_tpu.hf.resizing import extend_positions, resize_vocab
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.spec import HeadSpec, ModelSpec
from mlm_tpu.models.stack import parse_layer_weight

_CLASSIFIER_WEIGHTS = {"classifier.kernel", "classifier.bias"}


def load_initial_weights(inputs: RunInputs, spec: ModelSpec) -> Weights:
    """The weights in this host's memory, for the run's tokenizer. Those that start anew are left out."""
    settings = inputs.config.model
    assert settings.init_from
    # A run that stopped before its first checkpoint needs the model again.
    pretrained = inputs.pretrained or open_model(settings.init_from, block=spec.block)
    network = Network(replace(pretrained.spec, head=spec.head, block=spec.block))
    new_names = _new_weights(network, pretrained, inputs.config)
    weights = from_hf(network, pretrained.read_tensor, leave_out=new_names)
    if new_names:
        layers = sorted(set(map(_module_name, new_names)))
        console.say(f"Newly initialised, since model.init_from has none that fits: {', '.join(layers)}.")
    _warn_of_replaced_layers(network, pretrained.spec)
    if settings.resize_vocab:
        old_tokenizer = open_model_tokenizer(settings.init_from)
        weights = resize_vocab(weights, pretrained.spec, spec, old_tokenizer, inputs.tokenizer)
    return extend_positions(weights, spec) if settings.extend_positions else weights


def check_initial_weights(inputs: RunInputs, spec: ModelSpec) -> None:
    """Refuse what `load_initial_weights` would, with one tensor in memory at a time."""
    pretrained = inputs.pretrained
    if not pretrained:
        return
    network = Network(replace(pretrained.spec, head=spec.head, block=spec.block))
    require_importable(network, pretrained.read_tensor, leave_out=_new_weights(network, pretrained, inputs.config))


def _warn_of_replaced_layers(network: Network, loaded: ModelSpec) -> None:
    if network.spec.block == loaded.block:
        return
    if loaded.block:
        console.warn(f"model.init_from was trained with {loaded.block.name}, whose code or arguments were not these.")
        return
    unused = Network(replace(network.spec, block=None)).shapes.keys() - network.shapes.keys()
    if unused:
        modules = ", ".join(sorted(set(map(_module_name, unused))))
        console.warn(f"These weights of model.init_from are dropped, since model.block has no such names: {modules}.")


def _module_name(weight_name: str) -> str:
    """Such as "classifier", or in a layer "layers.attention"."""
    in_layer = parse_layer_weight(weight_name)
    if in_layer:
        return f"layers.{in_layer.name_in_block.partition('.')[0]}"
    return weight_name.partition(".")[0]


def _new_weights(network: Network, pretrained: Pretrained, config: Config) -> set[str]:
    """The names of the weights that the loaded model cannot give."""
    return _new_head_weights(network, pretrained, config) | _new_block_weights(network, pretrained)


def _new_block_weights(network: Network, pretrained: Pretrained) -> set[str]:
    block = network.spec.block
    if block is None or block == pretrained.spec.block:
        return set()
    in_layers = {name for name in network.shapes if name.startswith(("layers.", "encoder.layers."))}
    missing = missing_weights(network, pretrained.has_tensor) & in_layers
    if missing == in_layers:
        raise block.error(
            "shares no weight with the layers of model.init_from, which would all be lost.\n"
            "Name its parts attention, attention_norm, ffn and ffn_norm to load them, or remove model.init_from."
        )
    return missing


def _new_head_weights(network: Network, pretrained: Pretrained, config: Config) -> set[str]:
    head = network.spec.head
    loaded_head = pretrained.spec.head
    if network.spec.traits.has_decoder:  # One head serves all its tasks.
        return set()
    if head == "pretraining" and loaded_head == "none" and pretrained.is_discriminator:
        raise missing_generator_error(f"model.init_from: {config.model.init_from}")
    if head == "pretraining" and loaded_head != "pretraining":
        found = f"a {loaded_head.task} head" if isinstance(loaded_head, HeadSpec) else "no head"
        raise UserError(
            f"model.init_from: {config.model.init_from} has {found}, but {network.spec.task} needs its "
            "pretraining head.\nUse a model that was saved with that head, or set objective.name to fine-tune this one."
        )
    if not isinstance(head, HeadSpec):
        return set()

    missing = missing_weights(network, pretrained.has_tensor) - network.backbone_names
    keeps_classifier = isinstance(loaded_head, HeadSpec) and _has_same_outputs(loaded_head, head, config.objective)
    return missing - _CLASSIFIER_WEIGHTS if keeps_classifier else missing | _CLASSIFIER_WEIGHTS


def _has_same_outputs(loaded: HeadSpec, wanted: HeadSpec, settings: ObjectiveConfig) -> bool:
    if loaded.task != wanted.task or loaded.multi_label != wanted.multi_label:
        return False
    unnamed = tuple(f"LABEL_{number}" for number in range(len(wanted.labels)))  # Transformers' default
    # Sorted names need not be in the order of an unnamed head's outputs. Only the user knows that.
    is_named_by_user = loaded.labels == unnamed and settings.labels is not None
    return wanted.task == "regression" or loaded.labels == wanted.labels or is_named_by_user
