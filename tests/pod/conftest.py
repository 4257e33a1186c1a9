import pytest

from tests.support import tiny_arguments

# Long enough for a signal to land in the middle. Without dropout, so that layouts can be compared.
STEPS = 40
_OWN = {
    "bert": ["optimizer.lr=1e-3"],
    # Rounding can put a ReLU on the other side of its kink, and then two runs part for a reason of no interest.
    "t5": ["model.arch=t5", "model.feed_forward_proj=gated-gelu"],
}


def _overrides(arch):
    return *_OWN[arch], f"train.steps={STEPS}", "train.eval_every=20", "train.save_every=10"


@pytest.fixture(params=list(_OWN))
def arch(request):
    return request.param


@pytest.fixture
def arguments(arch, corpus):
    return lambda folder, *overrides: tiny_arguments(corpus, folder, *_overrides(arch), *overrides)


@pytest.fixture
def undisturbed(arch, finished):
    """The folder of a run on one device that nothing stopped."""
    return finished(*_overrides(arch), "train.save_every=1000")
