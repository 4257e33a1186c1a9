"""Blocks and losses as a user would write them, from the public parts alone."""

import jax
import jax.numpy as jnp
from flax import nnx


class PostNorm(nnx.Module):
    """BERT's layer."""

    def __init__(self, parts):
        self.attention = parts.attention()
        self.attention_norm = parts.norm()
        self.ffn = parts.feed_forward()
        self.ffn_norm = parts.norm()

    def __call__(self, x, context):
        x = self.attention_norm(x + self.attention(x, context))
        return self.ffn_norm(x + self.ffn(x, context))


class PreNorm(nnx.Module):
    """The layer of ModernBERT, ESM-2 and T5's encoder."""

    def __init__(self, parts):
        self.attention = parts.attention()
        self.attention_norm = None if parts.input_is_normed else parts.norm()
        self.ffn = parts.feed_forward()
        self.ffn_norm = parts.norm()

    def __call__(self, x, context):
        query, key, value = self.attention.project(self.attention_norm(x) if self.attention_norm else x)
        x += self.attention.attend(query, key, value, context)
        return x + self.ffn(self.ffn_norm(x), context)


class WithAdapter(PostNorm):
    """It has a scalar, a matrix and a stack of matrices that Transformers has no name for. At first it adds nothing."""

    def __init__(self, parts, experts=2):
        super().__init__(parts)
        self.adapter = parts.linear(parts.width, 8)
        self.experts = nnx.Param(0.1 * parts.rngs.params.normal((experts, 8, parts.width)))
        self.alpha = nnx.Param(jnp.zeros(()))

    def __call__(self, x, context):
        x = super().__call__(x, context)
        return x + self.alpha * jnp.einsum("rla,eaw->rlw", context.dropout(self.adapter(x)), self.experts[...])


class _Mixer(nnx.Module):
    """A branch that starts closed, so that at its first weights it leaks nothing."""

    def __init__(self, parts):
        self.mixed = parts.linear(parts.width, parts.width)
        self.alpha = nnx.Param(jnp.zeros(()))

    def __call__(self, x, context):
        return x + self.alpha * self.mixed(self.mix(x, context))


class MaskedMean(_Mixer):
    def mix(self, x, context):
        return context.mask @ x / context.mask.sum(axis=-1, keepdims=True)


class MaskedShift(_Mixer):
    def mix(self, x, context):
        return jnp.where(context.positions[..., None] > 0, jnp.roll(x, 1, axis=1), 0) * (context.layer + 1)


class UnmaskedAttention(_Mixer):
    def mix(self, x, context):
        return jax.nn.softmax(x @ x.swapaxes(1, 2) / x.shape[-1]) @ x


class Shift(_Mixer):
    def mix(self, x, context):
        return jnp.roll(x, -1, axis=1)


class BatchMean(_Mixer):
    def mix(self, x, context):
        return x - jax.lax.stop_gradient(x.mean(axis=0))


class SeesPadding(_Mixer):
    def mix(self, x, context):
        return (context.mask | (context.segment_ids == 0)[:, None]) @ x


class RowPositions(_Mixer):
    def mix(self, x, context):
        return x * jnp.cos(jnp.arange(x.shape[1]))[:, None]


class Raises(PostNorm):
    def __call__(self, x, context):
        return self.attention(x)


class ReturnsPair(PostNorm):
    def __call__(self, x, context):
        return x, 0.0


class KeepsStatistics(PostNorm):
    def __init__(self, parts):
        self.norm = nnx.BatchNorm(parts.width, rngs=parts.rngs)


class HalfPrecision(PostNorm):
    def __init__(self, parts):
        self.scale = nnx.Param(jnp.ones(parts.width, jnp.bfloat16))


class PlainList(PostNorm):
    def __init__(self, parts):
        self.experts = [parts.feed_forward(), parts.feed_forward()]


class Empty(nnx.Module):
    def __init__(self, parts):
        pass


def first_channel(hidden, batch):
    return hidden[..., 0] ** 2


def position(hidden, batch):
    return batch["positions"] + 1.0


def averaged(hidden, batch):
    return hidden.mean()
