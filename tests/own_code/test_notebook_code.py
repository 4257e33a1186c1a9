"""A block from a notebook has no file, so it is compared by what it is in memory."""

import sys
from types import ModuleType

import pytest

from mlm_tpu.readers.model_code import ModelCode

CELL = """
from functools import partial
import jax
from flax import nnx

EXPERTS = 4
SIZES = {"inner": [8, 16]}
activation = partial(jax.nn.gelu, approximate=True)
width = 1
steps = 100

@jax.jit
def squash(x):
    return jax.nn.relu(x)

class Gate(nnx.Module):
    def __call__(self, x, kind="top"):
        return squash(x) if kind in {"top", "all"} else x

def make_base(depth):
    class Base(nnx.Module):
        def depth(self):
            return depth
    return Base

class Block(make_base(2)):
    scale = 1.0

    def __init__(self, parts):
        super().__init__()
        self.gates = [Gate() for _ in range(parts.width) if EXPERTS]

    def __call__(self, x, context):
        return activation(x) * self.scale * SIZES["inner"][0]
"""


@pytest.fixture
def block_of(monkeypatch):
    def block_of(cell):
        main = ModuleType("__main__")
        exec(cell, vars(main))
        monkeypatch.setitem(sys.modules, "__main__", main)
        return ModelCode.from_config("model.block", "__main__:Block")

    return block_of


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("EXPERTS = 4", "EXPERTS = 1"),
        ("[8, 16]", "[8, 32]"),
        ("jax.nn.gelu", "jax.nn.silu"),
        ("approximate=True", "approximate=False"),
        ("jax.nn.relu", "jax.nn.sigmoid"),
        ('kind="top"', 'kind="all"'),
        ("make_base(2)", "make_base(3)"),
        ("scale = 1.0", "scale = 50.0"),
        ("* self.scale", "+ self.scale"),
    ],
)
def test_a_change_to_anything_that_it_uses_makes_another_block(block_of, old, new):
    assert block_of(CELL) != block_of(CELL.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"), [("steps = 100", "steps = 200"), ("width = 1", "width = 2"), ("class Gate", "# A gate\nclass Gate")]
)
def test_running_the_cell_again_with_other_changes_gives_the_same_block(block_of, old, new):
    assert block_of(CELL) == block_of(CELL.replace(old, new))
