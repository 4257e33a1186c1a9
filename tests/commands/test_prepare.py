import json

import pytest

from mlm_tpu.commands.prepare import prepare
from tests.support import all_records, plan_for, tiny, tiny_arguments, write_lines


def test_every_record_is_accounted_for(tmp_path, capsys):
    rows = ["id,sequence", "1,MKV", "2,MKV", "3,", "4,too,wide", "5,drop", "6,*", "7,mk xj", f"8,{'A' * 70}"]
    hook = write_lines(tmp_path / "h.py", ["def f(text): return None if text == 'drop' else text"])
    overrides = "data.on_error=skip", f"data.transform={hook}:f", "data.deduplicate=true", "data.holdout=0"
    printed = "\n".join(
        prepare(tiny(write_lines(tmp_path / "a.csv", rows), tmp_path, *overrides, "tokenizer.source=protein"))
    )
    for expected in (
        "6 records from 1 file(s), besides 1 empty ones and 1 bad ones",
        "the column 'sequence'",
        "4 lower-case letters read as capitals, 1 spaces and 1 stops dropped, 2 rare letters",
        "1 by data.transform, 1 without a token",
        "Duplicates: 1 removed",
        "13.33 tokens per word, 0.00% unknown",
        "3 records, 77 tokens; 1 longer than 62 tokens are cropped, which leaves out 8 tokens",
    ):
        assert expected in printed
    assert [line.split()[2:4] for line in printed.splitlines() if line.endswith("#")] == [["4", "2"], ["128", "1"]]
    assert "1 bad record(s) of data.train were skipped" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "warning"), [("ACGTTGCA", "look like DNA"), ("MKV12", "40.0% of the tokens are unknown")]
)
def test_records_that_do_not_suit_the_tokenizer_get_a_warning(tmp_path, capsys, record, warning):
    prepare(tiny(write_lines(tmp_path / "a.txt", [record]), tmp_path, "tokenizer.source=protein"))
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(("holdout", "is_warned"), [(0.3, False), (0.7, True)])
def test_holding_out_most_of_the_records_gets_a_warning(tmp_path, capsys, holdout, is_warned):
    table = write_lines(tmp_path / "a.csv", ["donor,sequence", "1,MK", "2,MKV", "3,MKVL"])
    prepare(tiny(table, tmp_path, "data.holdout_by=donor", f"data.holdout={holdout}", "tokenizer.source=protein"))
    assert ("more records than are left to train on" in capsys.readouterr().err) == is_warned


def test_editing_a_transform_rebuilds_the_store(tmp_path):
    corpus, lengths = write_lines(tmp_path / "a.txt", ["MKV"]), []
    for factor in (1, 2):
        hook = write_lines(tmp_path / "h.py", [f"def f(text): return text * {factor}"])
        plan = plan_for(tiny(corpus, tmp_path, f"data.transform={hook}:f", "tokenizer.source=protein"))
        lengths += map(len, all_records(plan.dataset.train))
    assert lengths == [3, 6]


@pytest.mark.parametrize("by", ["donor", "file", "subject"])
def test_a_held_out_group_leaves_training_whole_with_every_copy_of_its_records(tmp_path, by):
    # A record's length tells its donor. Every donor also has one record that all have.
    for donor in range(1, 6):
        rows = [f"{donor},{letter * 10 * donor}" for letter in "ACD"]
        write_lines(
            tmp_path / "in" / f"{donor}.csv", [f'"{{""Subject"": {donor}}}"', "donor,sequence", *rows, f"{donor},MK"]
        )
    plan = plan_for(
        tiny(tmp_path / "in", tmp_path, f"data.holdout_by={by}", "data.holdout=0.4", "tokenizer.source=protein")
    )
    train, held = (list(map(len, all_records(plan.dataset.splits[split]))) for split in ("train", "validation"))
    assert (len(train), len(held), len(set(held))) == (9, 7, 3)
    assert set(train).isdisjoint(held)


def test_sigterm_ends_prepare_with_the_status_that_says_to_run_it_again(command, tmp_path):
    hook = write_lines(tmp_path / "h.py", ["import signal", "def f(text): signal.raise_signal(signal.SIGTERM)"])
    arguments = tiny_arguments(write_lines(tmp_path / "a.txt", ["MKV"]), tmp_path / "run", f"data.transform={hook}:f")
    assert "Run the same command" in command("prepare", *arguments, "tokenizer.source=protein", status=75).err


def test_an_empty_ray_address_is_refused(command, corpus, tmp_path):
    assert "--ray has no address" in command("prepare", *tiny_arguments(corpus, tmp_path), "--ray", "", status=2).err


def test_token_ids_do_not_count_in_the_tokens_per_word(tmp_path):
    text = write_lines(tmp_path / "a.txt", ["MKV", "MKVLA"])
    ids = write_lines(tmp_path / "b.jsonl", [json.dumps({"input_ids": [5, 6, 7] * count}) for count in (1, 9)])
    printed = prepare(tiny(f"[{{path: {text}}}, {{path: {ids}}}]", tmp_path / "run", "tokenizer.source=protein"))
    assert "4.00 tokens per word" in "\n".join(printed)
