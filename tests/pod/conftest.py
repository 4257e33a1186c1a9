import pytest

import mlm_tpu
from tests.support import TINY, tiny_arguments

# Long enough for a signal to land in the middle. Without dropout, so that layouts can be compared.
STEPS = 40


@pytest.fixture(scope="session", params=["bert", "t5"])
def arch(request):
    return request.param


@pytest.fixture(scope="session")
def arguments(arch, corpus):
    def arguments(folder, *overrides):
        # Rounding can put a ReLU on the other side of its kink, and then two runs part for a reason of no interest.
        own = ["optimizer.lr=1e-3"] if arch == "bert" else ["optimizer.lr=1e-2", "model.feed_forward_proj=gated-gelu"]
        common = f"model.arch={arch}", *own, f"train.steps={STEPS}", "train.eval_every=20", "train.save_every=10"
        return tiny_arguments(corpus, folder, *common, *overrides)

    return arguments


@pytest.fixture(scope="session")
def undisturbed(arguments, tmp_path_factory):
    """The folder of a run on one device that nothing stopped."""
    folder = tmp_path_factory.mktemp("undisturbed")
    mlm_tpu.train(mlm_tpu.load_config(TINY, arguments(folder)[1:]))
    return folder
