import numpy as np
import pytest

from mlm_tpu import load_config
from mlm_tpu.batching.examples import ConcatenatedExamples
from tests.support import ListedSource, loader_of, on_hub, plan_for, segments, sentences, shared_data

LONG = " ".join(sentences(12))


def texts(loader, epoch=0):
    """The tokens of each example of an epoch, rebuilt from the arrays."""
    steps, found = loader.planner.steps_per_epoch, []
    for batch in map(loader.batch, range(epoch * steps, (epoch + 1) * steps)):
        for row, inputs, targets in segments(batch):
            ids = batch["input_ids"][row].copy()
            ids[batch["target_positions"][row, targets]] = batch["labels"][row, targets]
            assert batch["positions"][row, inputs].tolist() == list(range(len(inputs)))
            found.append(ids[inputs][1:-1].tolist())
    return found


@pytest.mark.parametrize("packing", ["segments", "none"])
@pytest.mark.parametrize("lines", [[*sentences(60), LONG], ["a"]], ids=["many", "less than a batch"])
def test_an_epochs_arrays_hold_every_token_once(tokenizers, packing, lines):
    encoded = tokenizers["bert"].encode(lines)
    expected = [ids[start : start + 62] for ids in encoded for start in range(0, len(ids), 62)]
    assert sorted(texts(loader_of(lines, tokenizers["bert"], packing=packing, buckets=(16, 64)))) == sorted(expected)


def test_truncate_keeps_the_start_and_crop_moves_each_epoch(tokenizers):
    [ids] = tokenizers["bert"].encode([LONG])
    assert texts(loader_of([LONG], tokenizers["bert"], "truncate"), epoch=2) == [ids[:62]]
    cropping = loader_of([LONG], tokenizers["bert"], "crop")
    windows = [ids[start : start + 62] for start in range(len(ids) - 61)]
    starts = [windows.index(texts(cropping, epoch)[0]) for epoch in range(40)]
    assert min(starts) < len(windows) / 4 < 3 * len(windows) / 4 < max(starts)


@pytest.mark.parametrize("separator", [None, 3])
@pytest.mark.parametrize("longest", [1, 7, 62])
def test_concat_cuts_one_unbroken_stream(tokenizers, separator, longest):
    lines = sentences(20)
    first, *others = tokenizers["bert"].encode(lines)
    joined = first + [token for ids in others for token in [separator, *ids] if token is not None]
    stream = ConcatenatedExamples([ListedSource([first, *others]).load([0])], longest, separator)
    rows = [stream.read(np.array([number]), None).tolist() for number in range(len(stream.lengths))]
    assert rows == [joined[start : start + longest] for start in range(0, len(joined), longest)]


def test_masks_change_with_the_epoch_but_not_with_the_batch_size(tokenizers):
    def masked(epoch, tokens):
        loader = loader_of(sentences(40), tokenizers["bert"], tokens=tokens)
        steps = loader.planner.steps_per_epoch
        batches = [loader.batch(epoch * steps + step) for step in range(steps)]
        return {tuple(batch["input_ids"][s.row, s.inputs]) for batch in batches for s in segments(batch)}

    assert masked(0, 64) == masked(0, 1024)
    assert len(masked(0, 64) & masked(1, 64)) < 5


@pytest.mark.parametrize("arch", ["bert", "t5"])
def test_any_rows_read_alone_are_the_rows_of_the_whole_batch(tokenizers, arch):
    loader = loader_of(sentences(60), tokenizers[arch])
    whole, part = loader.batch(2), loader.batch(2, np.array([3, 1, 4, 9]))
    for name, array in part.items():
        np.testing.assert_array_equal(array[:2], whole[name][[3, 1]])
    assert not part["segment_ids"][2:].any()
    assert (part["labels"][2:] == -100).all()


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [4096, 65536])
@pytest.mark.parametrize(
    ("preset", "source", "least"),
    [("bert-base", "google-bert/bert-base-uncased", 0.97), ("t5-tiny", "google-t5/t5-small", 0.95)],
)
def test_wikitext_fills_its_rows(preset, source, least, tokens):
    data = shared_data("text/wikitext-2/train.txt")
    config = load_config(preset, [f"data.train={data}", f"tokenizer.source={on_hub(source)}", f"batch.tokens={tokens}"])
    loader = plan_for(config).loader
    real = np.concatenate([loader.batch(n)["segment_ids"].ravel() > 0 for n in range(loader.planner.steps_per_epoch)])
    assert real.mean() >= least
