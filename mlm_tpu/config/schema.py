"""The config's sections, and each key's type, default and marks. docs/config.md describes them.

The larger sections have files of their own.
"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from mlm_tpu.architectures import Arch, TokenizerKind
from mlm_tpu.config.evaluations import Evaluations
from mlm_tpu.config.marks import (
    ONLY_PRETRAINING,
    ONLY_SPAN_CORRUPTION,
    ONLY_TEXT_TO_TEXT,
    ONLY_WITH_NEW_HEAD,
    Limit,
    Mark,
    NoEffect,
    OnResume,
    no_effect_unless_architecture,
    no_effect_unless_task,
)
from mlm_tpu.config.objective import ObjectiveConfig
from mlm_tpu.config.optimizer import OptimizerConfig
from mlm_tpu.config.sources import DataConfig
from mlm_tpu.config.values import (
    WHOLE_NUMBER,
    Argument,
    BelowOne,
    Count,
    HookName,
    Positive,
    Section,
    Size,
    Text,
    TokenCount,
)


def _is_tokenizer_trained(config: "Config") -> bool:
    return not config.tokenizer.source and not config.model.init_from


def _states_its_casing(config: "Config") -> bool:
    """Whether a loaded tokenizer says if it is cased. A vocab.txt does not."""
    return not (config.tokenizer.source or "").endswith(".txt")


def _concat_ignores_buckets(config: "Config") -> bool:
    batch = config.batch
    return batch.packing == "concat" and batch.buckets not in ("auto", (batch.max_length,))


_NOT_WITH_SOURCE = NoEffect("tokenizer.source", lambda config: bool(config.tokenizer.source))
_NOT_WITH_INIT_FROM = NoEffect("model.init_from", lambda config: bool(config.model.init_from))
_NOT_WITH_IMAGE = NoEffect("launch.image", lambda config: bool(config.launch.image))
_ONLY_WITH_INIT_FROM = NoEffect("model.init_from", lambda config: not config.model.init_from)
_ONLY_WITH_BLOCK = NoEffect("model.block", lambda config: not config.model.block)
_ONLY_LOADED_TOKENIZER = NoEffect("tokenizer.source", _is_tokenizer_trained)
_ONLY_WITH_DECODER = no_effect_unless_architecture(lambda traits: traits.has_decoder)
_ONLY_CONFIGURABLE_FFN = no_effect_unless_architecture(lambda traits: traits.ffn == "configurable")
_ONLY_LOCAL_ATTENTION = no_effect_unless_architecture(lambda traits: traits.local_attention)
_ONLY_ROTARY = no_effect_unless_architecture(lambda traits: traits.positions == "rotary")
_ONLY_LEARNED_POSITIONS = no_effect_unless_architecture(lambda traits: traits.positions == "learned")
_ONLY_WITH_RAMP = NoEffect("batch.ramp_from", lambda config: not config.batch.ramp_from)
_ONLY_ELECTRA = no_effect_unless_task("replaced_token_detection")

MAX_LENGTH = 2**18
MAX_TARGET_LENGTH = 2**14
_LAYERS_LIMIT = Limit(2**10)
_WIDTH_LIMIT = Limit(2**16)
_LENGTH_LIMIT = Limit(MAX_LENGTH)
_Identifier = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class TokenizerConfig(Section):
    source: Annotated[Text | None, OnResume.COMPARED_BY_CONTENT, Mark.FROM_LOADED_MODEL] = None
    kind: Annotated[TokenizerKind | None, _NOT_WITH_SOURCE, _NOT_WITH_INIT_FROM] = None
    vocab_size: Annotated[Size, Limit(4_000_000), _NOT_WITH_SOURCE, _NOT_WITH_INIT_FROM] = 32000
    lowercase: Annotated[
        bool | None,
        NoEffect("tokenizer.source", lambda config: bool(config.tokenizer.source) and _states_its_casing(config)),
        NoEffect("model.init_from", lambda config: bool(config.model.init_from) and _states_its_casing(config)),
    ] = None
    extra_ids: Annotated[Count | None, Limit(20_000), ONLY_SPAN_CORRUPTION] = None
    add_missing: Annotated[bool, _ONLY_LOADED_TOKENIZER] = False


class ModelConfig(Section):
    arch: Annotated[Arch, Mark.FROM_LOADED_MODEL] = "bert"
    init_from: Text | None = None
    block: Annotated[HookName | None, Mark.HOOK, Mark.PER_HOST, OnResume.COMPARED_BY_CONTENT] = None
    block_args: Annotated[dict[_Identifier, Argument] | None, OnResume.COMPARED_BY_CONTENT, _ONLY_WITH_BLOCK] = None
    resize_vocab: Annotated[bool, _ONLY_WITH_INIT_FROM] = False
    extend_positions: Annotated[bool, _ONLY_WITH_INIT_FROM, _ONLY_LEARNED_POSITIONS] = False
    freeze_backbone: Annotated[bool, OnResume.DEFINES_RUN, ONLY_WITH_NEW_HEAD] = False
    layers: Annotated[Size, _LAYERS_LIMIT, Mark.FROM_LOADED_MODEL] = 12
    decoder_layers: Annotated[Size | None, _LAYERS_LIMIT, Mark.FROM_LOADED_MODEL, _ONLY_WITH_DECODER] = None
    width: Annotated[Size, _WIDTH_LIMIT, Mark.FROM_LOADED_MODEL] = 768
    heads: Annotated[Size, _WIDTH_LIMIT, Mark.FROM_LOADED_MODEL] = 12
    head_dim: Annotated[Size | None, _WIDTH_LIMIT, Mark.FROM_LOADED_MODEL] = None
    ffn: Annotated[Size, Limit(2**20), Mark.FROM_LOADED_MODEL] = 3072
    embedding_size: Annotated[Size | None, _WIDTH_LIMIT, _NOT_WITH_INIT_FROM, _ONLY_ELECTRA] = None
    generator_size: Annotated[Annotated[float, Field(gt=0, le=1)] | None, _NOT_WITH_INIT_FROM, _ONLY_ELECTRA] = None
    dropout: Annotated[BelowOne, Mark.PER_PHASE] = 0.0
    attention_dropout: Annotated[BelowOne | None, Mark.PER_PHASE] = None
    feed_forward_proj: Annotated[Literal["relu", "gated-gelu"], Mark.FROM_LOADED_MODEL, _ONLY_CONFIGURABLE_FFN] = "relu"
    tie_word_embeddings: Annotated[bool, Mark.FROM_LOADED_MODEL] = True
    local_attention: Annotated[Size, Field(ge=2), Mark.FROM_LOADED_MODEL, _ONLY_LOCAL_ATTENTION] = 128
    global_attn_every_n_layers: Annotated[Size, _LAYERS_LIMIT, Mark.FROM_LOADED_MODEL, _ONLY_LOCAL_ATTENTION] = 3
    rope_theta: Annotated[Annotated[float, Field(gt=1)] | None, Mark.PER_PHASE, _ONLY_ROTARY] = None
    attention: Annotated[Literal["auto", "xla", "splash"], OnResume.MAY_CHANGE, Mark.PER_PHASE] = "auto"
    remat: Annotated[Literal["auto", "none", "matmuls", "full"], OnResume.MAY_CHANGE, Mark.PER_PHASE] = "auto"
    scan: Annotated[Literal["auto"] | bool, OnResume.MAY_CHANGE] = "auto"

    @property
    def attention_dropout_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout


class BatchConfig(Section):
    max_length: Annotated[Size, Field(ge=4), _LENGTH_LIMIT] = 512
    max_target_length: Annotated[Size, Field(ge=2), Limit(MAX_TARGET_LENGTH), ONLY_TEXT_TO_TEXT] = 128
    buckets: Annotated[
        Literal["auto"] | Annotated[tuple[Size, ...], Field(min_length=1)],
        Limit(256),
        NoEffect("batch.packing", _concat_ignores_buckets),
    ] = "auto"
    packing: Literal["segments", "none", "concat"] = "segments"
    tokens: Annotated[Size, Limit(2**27)] = 65536
    ramp_from: Annotated[Size | None, ONLY_PRETRAINING] = None
    ramp_steps: Annotated[Size | None, _ONLY_WITH_RAMP] = None
    ramp_tokens: Annotated[TokenCount | None, _ONLY_WITH_RAMP] = None
    accumulate: Annotated[Literal["auto"] | Size, OnResume.MAY_CHANGE] = "auto"

    @field_validator("buckets", mode="before")
    @classmethod
    def _refuse_split_number(cls, buckets: Any) -> Any:
        if isinstance(buckets, list) and any(re.fullmatch(r"0\d\d", str(length)) for length in buckets):
            raise ValueError("In batch.buckets, a comma ends a number.\nWrite 1024, not 1,024.")
        return buckets

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.buckets != "auto" and max(self.buckets) != self.max_length:
            raise ValueError(
                f"batch.buckets ends at {max(self.buckets)}, but batch.max_length is {self.max_length}.\n"
                "Make the longest bucket equal to batch.max_length, or set batch.buckets=auto."
            )
        if self.tokens < self.max_length:
            raise ValueError(
                f"batch.tokens ({self.tokens}) does not hold one row of batch.max_length ({self.max_length}).\n"
                "It counts tokens with padding, not rows: set it to rows x batch.max_length."
            )
        return self

    @model_validator(mode="after")
    def _check_ramp(self) -> Self:
        if self.ramp_from is None:
            return self
        if not self.max_length <= self.ramp_from < self.tokens:
            raise ValueError(
                f"batch.ramp_from is {self.ramp_from} tokens, but it must hold a row of batch.max_length "
                f"({self.max_length}) and be less than batch.tokens ({self.tokens}).\n"
                "Change it, or set batch.ramp_from=null to train without a ramp."
            )
        if not self.ramp_steps and not self.ramp_tokens:
            raise ValueError(
                "batch.ramp_from is set, but the ramp has no length.\nSet batch.ramp_steps or batch.ramp_tokens."
            )
        return self


class TrainConfig(Section):
    steps: Annotated[Size | None, Mark.PER_PHASE] = None
    epochs: Annotated[Positive | None, Limit(1_000_000), Mark.PER_PHASE] = None
    tokens: Annotated[TokenCount | None, Mark.PER_PHASE] = None
    branch_from: Annotated[Text | None, OnResume.DEFINES_RUN, ONLY_PRETRAINING] = None
    log_every: Annotated[Size, Mark.PER_PHASE] = 50
    log_layer_norms: Annotated[bool, Mark.PER_PHASE] = False
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ("tensorboard",)
    eval_every: Annotated[Size | Literal["epoch"], Mark.PER_PHASE] = 1000
    save_every: Annotated[Size, Mark.PER_PHASE] = 1000
    save_every_minutes: Positive | None = 30.0
    save_total_limit: Size | None = 3
    keep_every: Size | None = None
    keep_best: Size = 1
    best_metric: Annotated[Text | None, OnResume.DEFINES_RUN] = None
    early_stopping_patience: Size | None = None
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    platform: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    profile_steps: tuple[Size, Size] | None = None

    @field_validator("report_to", mode="before")
    @classmethod
    def _as_list(cls, trackers: Any) -> Any:
        """Transformers takes one name too, and `none`."""
        if trackers in (None, "none"):
            return ()
        return (trackers,) if isinstance(trackers, str) else trackers

    @model_validator(mode="after")
    def _check_profile_steps(self) -> Self:
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            raise ValueError("train.profile_steps ends before it begins.\nGive the first and the last, as [10, 12].")
        return self


class MeshConfig(Section):
    fsdp: Size = 1
    tensor: Size = 1
    pmap: bool = False

    @model_validator(mode="after")
    def _check_pmap(self) -> Self:
        if self.pmap and self.fsdp * self.tensor > 1:
            raise ValueError("mesh.pmap keeps whole weights on each device.\nRemove it, or mesh.fsdp and mesh.tensor.")
        return self


class ClusterConfig(Section):
    coordinator: Annotated[str, Field(pattern=r"^.+:\d+$")] | None = None
    processes: Annotated[Size | None, Limit(2**16)] = None
    process_id: Count | None = None

    @model_validator(mode="after")
    def _check_processes(self) -> Self:
        is_set = [value is not None for value in (self.coordinator, self.processes, self.process_id)]
        if any(is_set) and not all(is_set):
            raise ValueError(
                "cluster.coordinator, cluster.processes and cluster.process_id go together.\n"
                "Set all three, or none on a TPU pod."
            )
        if (self.process_id or 0) >= (self.processes or 1):
            raise ValueError(f"cluster.process_id is {self.process_id} of {self.processes}.\nCount processes from 0.")
        return self


class LaunchConfig(Section):
    tpu: Text | None = None
    zone: Text | None = None
    project: Text | None = None
    spot: bool = False
    reserved: bool = False
    runtime_version: Text | None = None
    service_account: Text | None = None
    network: Text | None = None
    subnetwork: Text | None = None
    internal_ips: bool = False
    gcloud_flags: tuple[Text, ...] = ()
    image: Annotated[Text | None, Mark.HOLDS_URLS] = None
    packages: Annotated[tuple[Text, ...], Mark.HOLDS_URLS, _NOT_WITH_IMAGE] = Field(default=(), repr=False)
    env: Annotated[dict[_Identifier, str], Mark.SECRET, Mark.NOT_STORED] = Field(default_factory=dict, repr=False)
    retries: Count = 10
    stall_minutes: Positive | None = 60.0
    max_hours: Positive | None = None
    keep: bool = False

    @model_validator(mode="after")
    def _check_capacity_kind(self) -> Self:
        if self.spot and self.reserved:
            raise ValueError("launch.spot and launch.reserved are both set.\nKeep one.")
        return self


class Config(Section):
    output_dir: Annotated[Text, OnResume.MAY_CHANGE, Mark.PER_HOST] = "runs/default"
    seed: Annotated[int, Field(ge=0, lt=2**32), WHOLE_NUMBER, OnResume.DEFINES_RUN] = 0
    data: Annotated[DataConfig, OnResume.COMPARED_BY_CONTENT, Mark.PER_PHASE] = DataConfig()
    tokenizer: Annotated[TokenizerConfig, OnResume.DEFINES_MODEL] = TokenizerConfig()
    model: Annotated[ModelConfig, OnResume.DEFINES_MODEL] = ModelConfig()
    objective: Annotated[ObjectiveConfig, OnResume.DEFINES_RUN, Mark.PER_PHASE] = ObjectiveConfig()
    batch: Annotated[BatchConfig, OnResume.DEFINES_RUN, Mark.PER_PHASE] = BatchConfig()
    optimizer: Annotated[OptimizerConfig, OnResume.CHANGES_WITH_WARNING, Mark.PER_PHASE] = OptimizerConfig()
    train: Annotated[TrainConfig, OnResume.MAY_CHANGE] = TrainConfig()
    # Each has a name and dotted keys. The first one's keys are this config's own. `phases.py` makes configs of them.
    phases: Annotated[tuple[dict[str, Any], ...], OnResume.MAY_CHANGE, Mark.PER_HOST, ONLY_PRETRAINING] = ()
    evaluations: Annotated[Evaluations, OnResume.MAY_CHANGE, Mark.PER_HOST] = ()
    mesh: Annotated[MeshConfig, OnResume.MAY_CHANGE] = MeshConfig()
    cluster: Annotated[ClusterConfig, OnResume.MAY_CHANGE, Mark.PER_HOST, Mark.NOT_STORED] = ClusterConfig()
    launch: Annotated[LaunchConfig, OnResume.MAY_CHANGE, Mark.PER_HOST] = LaunchConfig()

    def flat(self, *, only_given: bool = False) -> dict[str, Any]:
        """The values under their dotted keys."""
        values: dict[str, Any] = {}
        for name, value in self.model_dump(mode="json", exclude_unset=only_given).items():
            if name in SECTIONS:
                values |= {f"{name}.{key}": item for key, item in value.items()}
            else:
                values[name] = value
        return values

    def replace(self, values: dict[str, Any]) -> "Config":
        """A copy with other values under these dotted keys."""
        return Config.model_validate(nest(self.flat(only_given=True) | values))


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
KEYS = [name for name in Config.model_fields if name not in SECTIONS]
KEYS += [f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields]


def nest(values: dict[str, Any]) -> dict[str, Any]:
    """Dotted keys as sections."""
    nested: dict[str, Any] = {}
    for dotted_key, value in values.items():
        section, _, key = dotted_key.rpartition(".")
        if section:
            nested.setdefault(section, {})[key] = value
        else:
            nested[key] = value
    return nested
