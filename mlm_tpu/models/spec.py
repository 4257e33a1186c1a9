"""All that decides a model's weights and logits. It needs no JAX. `runs/format_1.py` says how a run stores it."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mlm_tpu.architectures import (
    ARCHITECTURES,
    DISCRIMINATOR_MODEL_TYPE,
    TRAITS_BY_MODEL_TYPE,
    Arch,
    FineTuningTask,
    TaskName,
    Traits,
)
from mlm_tpu.config.resolving import head_dim
from mlm_tpu.config.schema import ModelConfig
from mlm_tpu.readers.model_code import ModelCode

Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"]  # Hugging Face's names
_VOCAB_ROWS_MULTIPLE = 128


@dataclass(frozen=True)
class HeadSpec:
    """The head of a fine-tuned model, and what predicting with it needs to know."""

    task: FineTuningTask
    labels: tuple[str, ...] = ()  # the name of each output: classes, tags, or the one number of a regression
    multi_label: bool = False
    # Its inputs in fine-tuning. They are unknown, None and 0, for a model from elsewhere.
    takes_pairs: bool | None = None
    max_length: int = 0
    # Text to text
    source_prefix: str = ""
    max_target_length: int = 128
    num_beams: int = 1


@dataclass(frozen=True)
class GeneratorSpec:
    """ELECTRA's generator, where it differs from the discriminator."""

    width: int
    heads: int
    ffn: int
    special_ids: tuple[int, ...] = ()  # It never samples these.

    @classmethod
    def scaled(cls, model: ModelConfig, share: float) -> "GeneratorSpec":
        """That share of the model's sizes, rounded so that the heads divide the width."""
        heads = max(round(share * model.heads), 1)
        width = heads * max(round(share * model.width / heads), 1)
        return cls(width, heads, ffn=max(round(share * model.ffn), 1))


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    arch: Arch
    model_type: str  # Hugging Face's name, which tells XLM-RoBERTa from RoBERTa and mT5 from T5
    vocab_size: int
    pad_id: int
    layers: int
    width: int
    heads: int
    head_dim: int
    ffn: int
    norm_eps: float
    activation: Activation = "gelu"
    gated: bool = False
    tied: bool = True
    max_length: int = 0  # 0 is no limit, as with relative positions
    token_types: int = 0
    block: ModelCode | None = None  # the user's own class for the encoder's layers
    # Local attention
    local_attention: int = 128
    global_every: int = 3
    # Rotary positions
    local_rope_theta: float = 10_000.0
    global_rope_theta: float = 160_000.0
    stored_frequencies: tuple[float, ...] = ()  # ESM-2's files have rounded ones, which PyTorch uses
    # Token dropout: the mask token, whose embedding is zeroed
    token_dropout_id: int | None = None
    # A decoder, and relative positions
    decoder_layers: int = 0
    relative_buckets: int = 32
    relative_max_distance: int = 128
    # ELECTRA
    embedding_size: int | None = None  # None is the width
    generator: GeneratorSpec | None = None  # a part of the pretraining head
    # "pretraining" is the head of the architecture's own task, or ELECTRA's, and "none" is a bare backbone.
    head: HeadSpec | Literal["pretraining", "none"] = "pretraining"
    pooling: Literal["cls", "mean"] = "cls"  # what a head that labels a whole example reads: its first token, or all
    # The config.json of a loaded model. It decides nothing here: an export passes on the fields that we do not use.
    hf_config: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def from_config(
        cls, model: ModelConfig, vocab_size: int, pad_id: int, max_length: int, mask_id: int | None = None
    ) -> "ModelSpec":
        """A new model, sized by the config, the tokenizer and the longest row."""
        traits = ARCHITECTURES[model.arch]
        spec = cls(
            arch=model.arch,
            model_type=model.arch,
            vocab_size=vocab_size,
            pad_id=pad_id,
            layers=model.layers,
            width=model.width,
            heads=model.heads,
            head_dim=head_dim(model),
            ffn=model.ffn,
            norm_eps=traits.norm_eps,
            gated=traits.ffn == "gated",
            tied=model.tie_word_embeddings,
            max_length=0 if traits.positions == "relative" else max_length,
            token_types=traits.token_types,
            local_attention=model.local_attention,
            global_every=model.global_attn_every_n_layers,
            global_rope_theta=traits.rope_theta,
            token_dropout_id=mask_id if traits.token_dropout else None,
            decoder_layers=(model.decoder_layers or model.layers) if traits.has_decoder else 0,
        )
        if traits.ffn == "configurable":
            gated = model.feed_forward_proj == "gated-gelu"
            spec = replace(spec, gated=gated, activation="gelu_new" if gated else "relu")
        if model.generator_size:
            spec = replace(
                spec,
                model_type=DISCRIMINATOR_MODEL_TYPE,
                embedding_size=model.embedding_size or model.width,
                generator=GeneratorSpec.scaled(model, model.generator_size),
            )
        return spec

    @property
    def traits(self) -> Traits:
        return TRAITS_BY_MODEL_TYPE.get(self.model_type, ARCHITECTURES[self.arch])

    @property
    def task(self) -> TaskName | None:
        """What the head is for. A bare backbone has no task."""
        if isinstance(self.head, HeadSpec):
            return self.head.task
        if self.head == "none":
            return None
        return "replaced_token_detection" if self.generator else self.traits.task

    @property
    def embedding_width(self) -> int:
        return self.embedding_size or self.width

    @property
    def generator_model(self) -> "ModelSpec | None":
        """The head's generator as a masked LM of its own, with the embeddings that it shares."""
        if self.head != "pretraining" or not self.generator:
            return None
        return replace(
            self,
            width=self.generator.width,
            heads=self.generator.heads,
            head_dim=self.generator.width // self.generator.heads,
            ffn=self.generator.ffn,
            embedding_size=self.embedding_width,
            generator=None,
            block=None,
        )

    @property
    def vocab_rows(self) -> int:
        """The vocabulary's size with padding. It is the same on all hardware, so that checkpoints move freely."""
        return -(-self.vocab_size // _VOCAB_ROWS_MULTIPLE) * _VOCAB_ROWS_MULTIPLE

    @property
    def first_position(self) -> int:
        """The row of the position table that an example's first token takes."""
        return self.pad_id + 1 if self.traits.positions_follow_pad_id else 0

    def config_values(self) -> dict[str, Any]:
        """The config keys that describe this model."""
        values: dict[str, Any] = {
            "model.arch": self.arch,
            "model.layers": self.layers,
            "model.width": self.width,
            "model.heads": self.heads,
            "model.ffn": self.ffn,
            "model.head_dim": self.head_dim,
            "model.tie_word_embeddings": self.tied,
        }
        if self.traits.has_decoder:
            values["model.decoder_layers"] = self.decoder_layers
        if self.traits.ffn == "configurable":
            values["model.feed_forward_proj"] = "gated-gelu" if self.gated else "relu"
        if self.traits.local_attention:
            values["model.local_attention"] = self.local_attention
            values["model.global_attn_every_n_layers"] = self.global_every
        return values

    def is_local(self, layer: int) -> bool:
        """Whether this layer attends within a sliding window."""
        return self.traits.local_attention and layer % self.global_every > 0

    def rope_frequencies(self, layer: int) -> tuple[float, ...]:
        """The frequencies of this layer's rotary positions. Empty if the model has other positions."""
        if self.traits.positions != "rotary":
            return ()
        if self.stored_frequencies:
            return self.stored_frequencies
        theta = self.local_rope_theta if self.is_local(layer) else self.global_rope_theta
        return tuple(theta ** -(index / self.head_dim) for index in range(0, self.head_dim, 2))
