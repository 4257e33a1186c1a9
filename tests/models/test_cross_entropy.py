import jax
import numpy as np
import pytest
import torch

from mlm_tpu.models.layers import Projection
from mlm_tpu.training.loss import loss_sum, loss_sum_and_guesses, piece_count
from tests.support import assert_close


@pytest.mark.parametrize("pieces", [1, 4])
def test_the_loss_in_pieces_gives_pytorchs_loss_gradients_and_guesses(pieces):
    rng = np.random.default_rng(0)
    states, table, bias = (rng.normal(size=shape).astype(np.float32) for shape in ((3, 8, 5), (16, 5), (16,)))
    labels = np.where(rng.random((3, 8)) < 0.3, -100, rng.integers(0, 11, (3, 8)))

    def ours(states, table, bias):
        return loss_sum(states, Projection(table, bias, 11), labels, pieces) / 7

    loss, gradients = jax.value_and_grad(ours, (0, 1, 2))(states, table, bias)
    tensors = [torch.tensor(array, requires_grad=True) for array in (states, table, bias)]
    logits = torch.nn.functional.linear(*tensors)[..., :11]
    expected = torch.nn.functional.cross_entropy(logits.transpose(1, 2), torch.tensor(labels), reduction="sum") / 7
    expected.backward()
    assert_close(loss, expected.item(), 1e-5)
    for gradient, tensor in zip(gradients, tensors, strict=True):
        assert_close(gradient, tensor.grad, 1e-5)
    np.testing.assert_equal(
        np.asarray(loss_sum_and_guesses(states, Projection(table, bias, 11), labels, pieces)[1]),
        logits.argmax(-1).numpy(),
    )


def test_the_loss_never_holds_all_the_logits():
    labels, shape = np.zeros((256, 80), np.int32), jax.ShapeDtypeStruct

    def loss(states, table):
        return loss_sum(states, Projection(table, None, 8192), labels, piece_count(labels, 1))

    step = jax.jit(jax.grad(loss, (0, 1))).lower(shape((256, 80, 16), "float32"), shape((8192, 16), "float32"))
    assert step.compile().memory_analysis().temp_size_in_bytes < 0.25 * labels.size * 8192 * 4
