"""Format 1 of run.json. Every stored name is spelt out here, so renaming a class or a field cannot change it."""

from typing import Any, Literal

from mlm_tpu.batching.packing import Bucket
from mlm_tpu.config.keys import stored_values
from mlm_tpu.config.resolving import resolve
from mlm_tpu.config.schema import Config, nest
from mlm_tpu.models.spec import GeneratorSpec, HeadSpec, ModelSpec
from mlm_tpu.readers.model_code import ModelCode
from mlm_tpu.runs.manifest import FormatVersions, Manifest, Parent

# The stored name: the field of ModelSpec. A field that is added later needs a default that suits these runs.
_SPEC_FIELDS = {
    "arch": "arch",
    "model_type": "model_type",
    "vocab_size": "vocab_size",
    "pad_id": "pad_id",
    "layers": "layers",
    "width": "width",
    "heads": "heads",
    "head_dim": "head_dim",
    "ffn": "ffn",
    "norm_eps": "norm_eps",
    "activation": "activation",
    "gated": "gated",
    "tied": "tied",
    "max_length": "max_length",
    "token_types": "token_types",
    "local_attention": "local_attention",
    "global_every": "global_every",
    "local_rope_theta": "local_rope_theta",
    "global_rope_theta": "global_rope_theta",
    "dropped_id": "token_dropout_id",
    "stored_frequencies": "stored_frequencies",
    "decoder_layers": "decoder_layers",
    "relative_buckets": "relative_buckets",
    "relative_max_distance": "relative_max_distance",
}
# The stored name: the field of HeadSpec.
_HEAD_FIELDS = {
    "task": "task",
    "labels": "labels",
    "multi_label": "multi_label",
    "takes_pairs": "takes_pairs",
    "max_length": "max_length",
    "source_prefix": "source_prefix",
    "max_target_length": "max_target_length",
    "num_beams": "num_beams",
}
# The stored name: the field of GeneratorSpec.
_GENERATOR_FIELDS = {"width": "width", "heads": "heads", "ffn": "ffn", "special_ids": "special_ids"}


def from_json(stored: dict[str, Any]) -> Manifest:
    fields = {field: stored["model"][name] for name, field in _SPEC_FIELDS.items()}
    fields["stored_frequencies"] = tuple(fields["stored_frequencies"])
    spec = ModelSpec(
        **fields,
        head=_head_from_json(stored["model"].get("head")),
        pooling=stored["model"].get("pooling", "cls"),
        embedding_size=stored["model"].get("embedding_size"),
        generator=_generator_from_json(stored["model"].get("generator")),
        block=_block_from_json(stored["model"].get("block")),
        hf_config=stored.get("hf_config", {}),
    )

    # It is resolved again, so that a key which a later release fills in compares equal to that of the same config.
    config = Config.model_validate(nest(stored["config"]))
    config = resolve(config, spec.config_values() if config.model.init_from else None)

    return Manifest(
        versions=FormatVersions(run=1, batch_order=stored["schedule"], token_store=stored.get("token_store", 1)),
        config=config,
        fingerprints=stored["data"],
        spec=spec,
        buckets=[Bucket(item["length"], item["targets"], item["rows"]) for item in stored["buckets"]],
        lr_extensions=tuple(range(start, stop) for start, stop in stored.get("lr_extensions", ())),
        revisions=dict(stored.get("revisions", {})),
        first_step=stored.get("first_step", 0),
        later_phases=tuple(map(from_json, stored.get("later_phases", ()))),
        parent=Parent(stored["parent"]["step"], from_json(stored["parent"]["run"])) if "parent" in stored else None,
    )


def to_json(manifest: Manifest) -> dict[str, Any]:
    stored = {
        "format": 1,
        "schedule": manifest.versions.batch_order,
        "token_store": manifest.versions.token_store,
        "config": stored_values(manifest.config),
        "data": manifest.fingerprints,
        "revisions": manifest.revisions,
        "model": _spec_to_json(manifest.spec),
        "buckets": [{"length": item.length, "targets": item.targets, "rows": item.rows} for item in manifest.buckets],
        "hf_config": manifest.spec.hf_config,
        "lr_extensions": [[extension.start, extension.stop] for extension in manifest.lr_extensions],
    }
    if manifest.first_step:
        stored["first_step"] = manifest.first_step
    if manifest.later_phases:
        stored["later_phases"] = [to_json(phase) for phase in manifest.later_phases]
    if manifest.parent:
        stored["parent"] = {"step": manifest.parent.step, "run": to_json(manifest.parent.manifest)}
    return stored


def _spec_to_json(spec: ModelSpec) -> dict[str, Any]:
    stored = {name: getattr(spec, field) for name, field in _SPEC_FIELDS.items()}
    if spec.pooling != "cls":  # An earlier release's run has no such field, and resuming leaves its model as stored.
        stored["pooling"] = spec.pooling
    if spec.embedding_size:
        stored["embedding_size"] = spec.embedding_size
    if spec.block:
        block = spec.block
        stored["block"] = {"reference": block.reference, "fingerprint": block.fingerprint, "arguments": block.arguments}
    if spec.generator:
        stored["generator"] = {name: getattr(spec.generator, field) for name, field in _GENERATOR_FIELDS.items()}
    if isinstance(spec.head, HeadSpec):
        stored["head"] = {name: getattr(spec.head, field) for name, field in _HEAD_FIELDS.items()}
    return stored


def _block_from_json(stored: dict[str, Any] | None) -> ModelCode | None:
    if stored is None:
        return None
    return ModelCode("model.block", stored["reference"], stored["fingerprint"], stored.get("arguments", {}))


def _generator_from_json(stored: dict[str, Any] | None) -> GeneratorSpec | None:
    if stored is None:
        return None
    fields = {field: stored[name] for name, field in _GENERATOR_FIELDS.items()}
    fields["special_ids"] = tuple(fields["special_ids"])
    return GeneratorSpec(**fields)


def _head_from_json(stored: dict[str, Any] | None) -> HeadSpec | Literal["pretraining"]:
    """Only a fine-tuning run stores its head."""
    if stored is None:
        return "pretraining"
    fields = {field: stored[name] for name, field in _HEAD_FIELDS.items() if name in stored}
    fields["labels"] = tuple(fields["labels"])
    return HeadSpec(**fields)
