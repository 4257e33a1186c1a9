"""Every config key, with its type and default. docs/config.md says what each does."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from mlm_tpu.config.sources import DataConfig
from mlm_tpu.config.values import BelowOne, Count, HookName, NonNegative, Positive, Section, Share, Size, Text

Arch = Literal["bert", "roberta", "modernbert", "megatron-bert", "esm", "t5"]
TokenizerKind = Literal["bpe", "wordpiece", "unigram"]


class TokenizerConfig(Section):
    source: Text | None = None
    kind: TokenizerKind | None = None
    vocab_size: Size = 32000
    lowercase: bool | None = None
    extra_ids: Count | None = None
    add_missing: bool = False


class ModelConfig(Section):
    arch: Arch = "bert"
    init_from: Text | None = None
    resize_vocab: bool = False
    layers: Size = 12
    decoder_layers: Size | None = None
    width: Size = 768
    heads: Size = 12
    head_dim: Size | None = None
    ffn: Size = 3072
    dropout: BelowOne = 0.0
    attention_dropout: BelowOne | None = None
    feed_forward_proj: Literal["relu", "gated-gelu"] = "relu"
    tie_word_embeddings: bool = True
    local_attention: Annotated[Size, Field(ge=2)] = 128
    global_attn_every_n_layers: Size = 3
    attention: Literal["auto", "xla", "splash"] = "auto"
    remat: Literal["auto", "none", "matmuls", "full"] = "auto"
    scan: Literal["auto"] | bool = "auto"

    @property
    def attention_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout


class ObjectiveConfig(Section):
    rate: Annotated[float, Field(gt=0, lt=1)] = 0.15
    mask_replace_prob: Share = 0.8
    random_replace_prob: Share = 0.1
    whole_word: bool = False
    mean_noise_span_length: Annotated[float, Field(ge=1)] = 3.0
    collate: HookName | None = None

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.mask_replace_prob + self.random_replace_prob > 1 + 1e-9:
            raise ValueError(
                f"objective.mask_replace_prob ({self.mask_replace_prob}) and objective.random_replace_prob "
                f"({self.random_replace_prob}) add up to more than 1.\nLower one of them."
            )
        return self


class BatchConfig(Section):
    max_length: Annotated[Size, Field(ge=4)] = 512
    buckets: Literal["auto"] | Annotated[tuple[Size, ...], Field(min_length=1)] = "auto"
    packing: Literal["segments", "none", "concat"] = "segments"
    tokens: Size = 65536
    accumulate: Literal["auto"] | Size = "auto"

    @model_validator(mode="after")
    def _rows_fit(self) -> Self:
        if self.buckets != "auto" and max(self.buckets) != self.max_length:
            raise ValueError(
                f"batch.buckets ends at {max(self.buckets)}, but batch.max_length is {self.max_length}.\n"
                "Make the longest bucket equal to batch.max_length, or set batch.buckets=auto."
            )
        if self.tokens < self.max_length:
            raise ValueError(
                f"batch.tokens ({self.tokens}) does not hold one row of batch.max_length ({self.max_length}).\n"
                "It counts slots, not rows: set it to rows x batch.max_length."
            )
        return self


class OptimizerConfig(Section):
    name: Literal["auto", "adamw", "lamb", "adafactor", "muon"] = "auto"
    lr: NonNegative = 1e-4
    schedule: Literal["constant", "linear", "cosine", "polynomial", "rsqrt", "wsd"] = "linear"
    warmup_steps: Count | None = None
    decay_steps: Size | None = None
    end_lr: NonNegative = 0.0
    power: Positive = 1.0
    weight_decay: NonNegative = 0.01
    b1: BelowOne = 0.9
    b2: BelowOne = 0.999
    eps: Positive = 1e-8
    clip_norm: NonNegative | None = 1.0


class TrainConfig(Section):
    steps: Size | None = None
    epochs: Positive | None = None
    log_every: Size = 50
    eval_every: Size = 1000
    save_every: Size = 1000
    save_every_minutes: Positive | None = 30.0
    save_total_limit: Size | None = 3
    keep_best: Size = 1
    early_stopping_patience: Size | None = None
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    platform: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    profile_steps: tuple[Size, Size] | None = None

    @model_validator(mode="after")
    def _profile_runs_forwards(self) -> Self:
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            raise ValueError("train.profile_steps ends before it begins.\nGive the first and the last, as [10, 12].")
        return self


class MeshConfig(Section):
    fsdp: Size = 1
    tensor: Size = 1
    pmap: bool = False

    @model_validator(mode="after")
    def _pmap_copies(self) -> Self:
        if self.pmap and self.fsdp * self.tensor > 1:
            raise ValueError("mesh.pmap keeps whole weights on each device.\nRemove it, or mesh.fsdp and mesh.tensor.")
        return self


class ClusterConfig(Section):
    coordinator: Annotated[str, Field(pattern=r"^.+:\d+$")] | None = None
    processes: Size | None = None
    process_id: Count | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if [self.coordinator, self.processes, self.process_id].count(None) in (1, 2):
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
    image: Text | None = None
    packages: tuple[Text, ...] = ()
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str] = Field(default_factory=dict)
    retries: Count = 10
    keep: bool = False

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.spot and self.reserved:
            raise ValueError("launch.spot and launch.reserved are both set.\nKeep one.")
        return self


class Config(Section):
    output_dir: Text = "runs/default"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    data: DataConfig
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    batch: BatchConfig = BatchConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    mesh: MeshConfig = MeshConfig()
    cluster: ClusterConfig = ClusterConfig()
    launch: LaunchConfig = LaunchConfig()

    def flat(self, *, only_given: bool = False) -> dict[str, Any]:
        """The values under their dotted keys."""
        values: dict[str, Any] = {}
        for name, value in self.model_dump(mode="json", exclude_unset=only_given).items():
            values |= {f"{name}.{key}": item for key, item in value.items()} if name in SECTIONS else {name: value}
        return values

    def replace(self, values: dict[str, Any]) -> "Config":
        """A copy with other values under these dotted keys."""
        return Config.model_validate(nest(self.flat(only_given=True) | values))


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
KEYS = [name for name in Config.model_fields if name not in SECTIONS] + [
    f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields
]


def nest(values: dict[str, Any]) -> dict[str, Any]:
    """Dotted keys as sections."""
    nested: dict[str, Any] = {}
    for dotted, value in values.items():
        section, _, key = dotted.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[key] = value
    return nested
