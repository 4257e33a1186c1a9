"""All that decides a model's weights and logits. A run stores it, so its fields are part of the run's format."""

from dataclasses import dataclass, replace
from typing import Any

from mlm_tpu.config.schema import Arch, ModelConfig
from mlm_tpu.errors import UserError

_VOCABULARY_TILE = 128
ROTARY = ("modernbert", "esm")

# What each architecture's paper chose, where the config has no key for it.
_PUBLISHED: dict[Arch, dict[str, Any]] = {
    "bert": {"norm_eps": 1e-12, "token_types": 2},
    "roberta": {"norm_eps": 1e-5, "token_types": 1},
    "modernbert": {"norm_eps": 1e-5, "gated": True},
    "megatron-bert": {"norm_eps": 1e-5, "token_types": 2},
    "esm": {"norm_eps": 1e-5, "global_rope_theta": 10_000.0},
    "t5": {"norm_eps": 1e-6},
}


@dataclass(frozen=True)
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
    activation: str = "gelu"
    gated: bool = False
    tied: bool = True
    # Encoders
    max_length: int = 0
    token_types: int = 0
    # ModernBERT
    local_attention: int = 128
    global_every: int = 3
    local_rope_theta: float = 10_000.0
    global_rope_theta: float = 160_000.0
    # ESM: with token dropout, the mask token, whose embedding it leaves out
    dropped_id: int | None = None
    stored_frequencies: tuple[float, ...] = ()  # ESM-2's files have rounded ones, which PyTorch uses
    # T5
    decoder_layers: int = 0
    relative_buckets: int = 32
    relative_max_distance: int = 128

    def __post_init__(self) -> None:
        object.__setattr__(self, "stored_frequencies", tuple(self.stored_frequencies))  # JSON gives a list.

    @classmethod
    def of(
        cls, model: ModelConfig, vocab_size: int, pad_id: int, max_length: int, mask_id: int | None = None
    ) -> "ModelSpec":
        """A new model, sized by the config, the tokenizer and the longest row."""
        spec = cls(
            model.arch,
            model.arch,
            vocab_size,
            pad_id,
            model.layers,
            model.width,
            model.heads,
            head_dim(model),
            model.ffn,
            tied=model.tie_word_embeddings,
            local_attention=model.local_attention,
            global_every=model.global_attn_every_n_layers,
            **_PUBLISHED[model.arch],
        )
        if model.arch != "t5":
            return replace(spec, max_length=max_length, dropped_id=mask_id if model.arch == "esm" else None)
        gated = model.feed_forward_proj == "gated-gelu"
        decoder_layers = model.decoder_layers or model.layers
        return replace(spec, decoder_layers=decoder_layers, gated=gated, activation="gelu_new" if gated else "relu")

    def settings(self) -> dict[str, Any]:
        """The config keys that describe this model."""
        values: dict[str, Any] = {key: getattr(self, key) for key in ("arch", "layers", "width", "heads", "ffn")}
        values |= {"head_dim": self.head_dim, "tie_word_embeddings": self.tied}
        if self.arch == "t5":
            values |= {"decoder_layers": self.decoder_layers}
            values |= {"feed_forward_proj": "gated-gelu" if self.gated else "relu"}
        if self.arch == "modernbert":
            values |= {"local_attention": self.local_attention, "global_attn_every_n_layers": self.global_every}
        return {f"model.{key}": value for key, value in values.items()}

    def is_local(self, layer: int) -> bool:
        return self.arch == "modernbert" and layer % self.global_every > 0

    def frequencies(self, layer: int) -> tuple[float, ...]:
        """Of its rotary positions, if it has those."""
        theta = self.local_rope_theta if self.is_local(layer) else self.global_rope_theta
        exact = tuple(theta ** -(index / self.head_dim) for index in range(0, self.head_dim, 2))
        return (self.stored_frequencies or exact) if self.arch in ROTARY else ()

    @property
    def vocab_rows(self) -> int:
        """Padded for the hardware, and alike on all of it, so that checkpoints move freely."""
        return -(-self.vocab_size // _VOCABULARY_TILE) * _VOCABULARY_TILE

    @property
    def first_position(self) -> int:
        # RoBERTa and ESM count positions from pad_id + 1, so a full row reaches past max_length.
        return self.pad_id + 1 if self.arch in ("roberta", "esm") else 0


def head_dim(model: ModelConfig) -> int:
    if model.head_dim is None and model.width % model.heads:
        nearest = min(
            (n for n in range(1, model.width + 1) if model.width % n == 0), key=lambda n: abs(n - model.heads)
        )
        raise UserError(
            f"model.heads ({model.heads}) does not divide model.width ({model.width}).\n"
            f"Set model.heads={nearest}" + (", or give model.head_dim." if model.arch == "t5" else ".")
        )
    size = model.head_dim or model.width // model.heads
    if model.arch != "t5" and size * model.heads != model.width:
        raise UserError(
            f"model.head_dim ({size}) x model.heads ({model.heads}) is not model.width ({model.width}), and "
            f"Transformers cannot load such a {model.arch}.\nRemove model.head_dim, which only t5 may choose freely."
        )
    if model.arch in ROTARY and size % 2:
        raise UserError(
            f"Rotary positions need heads of even size, but model.width / model.heads is {size}.\nChange one of them."
        )
    return size
