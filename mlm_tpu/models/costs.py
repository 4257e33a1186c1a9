"""What a row costs, worked out on paper."""

from mlm_tpu.models.spec import ModelSpec


def train_flops(spec: ModelSpec, length: int, targets: int) -> int:
    """The matmuls of one full row, forwards and backwards. Work that is done again to save memory does not count."""
    inner = spec.heads * spec.head_dim
    projections, ffn = 4 * spec.width * inner, (2 + spec.gated) * spec.width * spec.ffn
    seen = sum(min(length, spec.local_attention + 1) if spec.is_local(n) else length for n in range(spec.layers))
    encoder = length * (spec.layers * (projections + ffn) + 2 * inner * seen)
    own = targets * (projections + ffn + 2 * inner * targets)
    cross = (targets + length) * projections // 2 + 2 * inner * targets * length
    head = targets * spec.width * (spec.vocab_size + (spec.arch != "t5") * spec.width)
    return 6 * (encoder + spec.decoder_layers * (own + cross) + head)


def least_activations(spec: ModelSpec, length: int, targets: int, remat: str) -> int:
    """How many values the backward pass of one row needs kept, at the very least."""
    each = spec.width if remat == "full" else spec.width + 3 * spec.heads * spec.head_dim + (1 + spec.gated) * spec.ffn
    return each * (spec.layers * length + spec.decoder_layers * targets)
