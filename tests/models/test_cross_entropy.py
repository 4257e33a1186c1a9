import jax
import numpy as np
import pytest
import torch

from mlm_tpu.models.heads.cross_entropy import VocabProjection, count_chunks, cross_entropy, cross_entropy_and_argmax
from tests.support import assert_close


@pytest.mark.parametrize("chunks", [1, 4])
def test_the_chunked_loss_gives_pytorchs_loss_gradients_and_predictions(chunks):
    rng = np.random.default_rng(0)
    states, table, bias = (rng.normal(size=shape).astype(np.float32) for shape in ((3, 8, 5), (16, 5), (16,)))
    labels = np.where(rng.random((3, 8)) < 0.3, -100, rng.integers(0, 11, (3, 8)))

    def ours(states, table, bias):
        return cross_entropy(states, VocabProjection(table, bias, 11), labels, chunks) / 7

    loss, gradients = jax.value_and_grad(ours, (0, 1, 2))(states, table, bias)
    tensors = [torch.tensor(array, requires_grad=True) for array in (states, table, bias)]
    logits = torch.nn.functional.linear(*tensors)[..., :11]
    expected = torch.nn.functional.cross_entropy(logits.transpose(1, 2), torch.tensor(labels), reduction="sum") / 7
    expected.backward()
    assert_close(loss, expected.item(), 1e-5)
    for gradient, tensor in zip(gradients, tensors, strict=True):
        assert_close(gradient, tensor.grad, 1e-5)
    np.testing.assert_equal(
        np.asarray(cross_entropy_and_argmax(states, VocabProjection(table, bias, 11), labels, chunks)[1]),
        logits.argmax(-1).numpy(),
    )


def test_the_loss_never_holds_all_the_logits():
    labels, shape = np.zeros((256, 80), np.int32), jax.ShapeDtypeStruct

    def loss(states, table):
        return cross_entropy(states, VocabProjection(table, None, 8192), labels, count_chunks(labels, 1))

    step = jax.jit(jax.grad(loss, (0, 1))).lower(shape((256, 80, 16), "float32"), shape((8192, 16), "float32"))
    assert step.compile().memory_analysis().temp_size_in_bytes < 0.25 * labels.size * 8192 * 4
