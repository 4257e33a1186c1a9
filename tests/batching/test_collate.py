import numpy as np
import pytest

from mlm_tpu import UserError
from tests.support import plan_for, tiny, write_lines


def loader_with(corpus, folder, body):
    hook = write_lines(folder / "h.py", ["def f(row, rng, tokenizer):", f"    {body}"])
    return plan_for(tiny(corpus, folder / "run", f"objective.collate={hook}:f")).loader


def test_a_hook_draws_the_same_for_a_row_on_any_host_and_anew_for_each_row_and_step(corpus, tmp_path):
    loader = loader_with(
        corpus, tmp_path, "return row | {'input_ids': rng.integers(0, len(tokenizer), len(row['input_ids']))}"
    )
    whole, own = loader.batch(3), loader.batch(3, np.array([4, 2, 99]))
    np.testing.assert_array_equal(own["input_ids"][:2], whole["input_ids"][[4, 2]])
    assert not own["input_ids"][2].any()
    assert len({tuple(row[:32]) for step in (3, 4) for row in loader.batch(step)["input_ids"][:4]}) == 8


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise KeyError('x')", "raised KeyError: 'x', at step 1, row 0"),
        ("pass", "no dict"),
        ("return row | {'labels': row['labels'][1:]}", "gave labels the shape"),
        ("return row | {'labels': row['labels'] / 2}", "float64"),
        ("return row | {'input_ids': row['input_ids'] * 0 + len(tokenizer)}", r"put \d+ in input_ids"),
        ("return row | {'input_ids': row['input_ids'] * 0 - 100}", "put -100 in input_ids"),
        ("return row | {'target_positions': row['target_positions'] + 64}", r"put \d+ in target_positions"),
    ],
)
def test_a_hook_that_fails_or_changes_a_shape_is_named(corpus, tmp_path, body, message):
    with pytest.raises(UserError, match=rf"objective.collate .*h.py:f.*{message}"):
        loader_with(corpus, tmp_path, body).batch(0)
