"""The extra loss reads the states that the head reads, and its gradient joins the task's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mlm_tpu.models import prng
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.heads.objectives import objective_for
from mlm_tpu.models.network import Network
from mlm_tpu.training.step import make_gradient_fn
from tests.own_code.conftest import BLOCKS
from tests.support import ONE_BUCKET, plan_for, tiny


def network_and_batch(corpus, folder, *overrides):
    plan = plan_for(tiny(corpus, folder, ONE_BUCKET, f"objective.extra_loss={BLOCKS}:first_channel", *overrides))
    network = Network(plan.spec, objective=objective_for(plan.spec, plan.config.objective))
    return network, plan.loader.batch(0)


@pytest.mark.slow
def test_t5s_gradient_is_that_of_the_task_plus_that_of_a_second_pass_through_its_encoder(corpus, tmp_path):
    network, batch = network_and_batch(corpus, tmp_path, "model.arch=t5", "model.layers=1")
    microbatches = jax.tree.map(lambda array: array[None], batch)

    def plain_extra_loss(weights):
        hidden = network.model(weights).backbone.encode(batch, Dropout())
        return (hidden[..., 0] ** 2).mean(where=batch["segment_ids"] > 0)

    @jax.jit
    def both():
        weights = network.initial_weights(prng.key(0))
        _, of_task = make_gradient_fn(Network(network.spec))(weights, microbatches, prng.key(1))
        extra, of_extra = jax.value_and_grad(plain_extra_loss)(weights)
        losses, gradients = make_gradient_fn(network)(weights, microbatches, prng.key(1))
        return (losses["extra_loss"], gradients), (extra, jax.tree.map(jnp.add, of_task, of_extra))

    jax.tree.map(lambda ours, plain: np.testing.assert_allclose(ours, plain, atol=1e-5), *both())


def test_electra_logs_it_beside_its_own_terms_also_with_an_own_block(corpus, tmp_path):
    overrides = "objective.name=replaced_token_detection", f"model.block={BLOCKS}:WithAdapter"
    network, batch = network_and_batch(corpus, tmp_path, *overrides)
    microbatches = jax.tree.map(lambda array: array[None], batch)
    losses, gradients = jax.eval_shape(make_gradient_fn(network), network.shapes, microbatches, prng.key(0))
    assert losses.keys() == {"loss", "generator_loss", "discriminator_loss", "extra_loss"}
    assert [name for name in gradients if name.endswith("alpha")] == ["layers.group.0.alpha"]
