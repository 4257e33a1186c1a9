import json
import os
import pty
import re
import sys
import tracemalloc

import numpy as np
import pytest
import transformers
from rich.console import Console

import mlm_tpu
from mlm_tpu import console
from mlm_tpu.commands import predict_files
from mlm_tpu.commands.load_model import load_on_local_devices
from mlm_tpu.inference.embedding import Embedder
from mlm_tpu.inference.model import LoadedModel
from mlm_tpu.inference.runner import Runner
from tests.evaluation.reference import masked_marginal, protein, protein_model, write_table
from tests.hf import pytorch
from tests.hf.models import export
from tests.support import assert_close, write_lines

WILD_TYPE = protein(30)
PROTEINS = {"p" * number: protein(length, number) for number, length in enumerate([25, 30, 0, 23, 28, 0, 24], 1)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    network, weights, tokenizer = protein_model()
    return export(tmp_path_factory.mktemp("model") / "hf", network.spec, weights, tokenizer)


@pytest.fixture(scope="module")
def loaded(folder):
    return load_on_local_devices(str(folder))


@pytest.fixture(autouse=True)
def _one_runner_with_small_chunks(monkeypatch, loaded):
    monkeypatch.setattr(predict_files, "load_on_local_devices", lambda _: loaded)
    monkeypatch.setattr(loaded[0], "batch_tokens", 1)


@pytest.fixture
def fasta(tmp_path):
    return write_lines(tmp_path / "a.fasta", [f">{name}\n{sequence}" for name, sequence in PROTEINS.items()])


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_every_output_has_the_rows_of_all_chunks_in_order(folder, loaded, command, fasta, tmp_path):
    expected = LoadedModel(*loaded).embed(PROTEINS.values())
    for suffix in ("npz", "npy", "jsonl"):
        command("embed", folder, fasta, "-o", tmp_path / f"out.{suffix}")
    stored = np.load(tmp_path / "out.npz")
    lines = json_lines((tmp_path / "out.jsonl").read_text())
    assert json_lines(command("embed", folder, fasta).out) == lines
    assert stored["ids"].tolist() == [line["id"] for line in lines] == list(PROTEINS)
    from_lines = [line["embedding"] or [np.nan] * 32 for line in lines]
    for found in (stored["embeddings"], np.load(tmp_path / "out.npy"), from_lines):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert (sorted(stored), stored["embeddings"].dtype) == (["embeddings", "ids"], np.float32)


def test_the_vectors_of_each_residue_are_stored_end_to_end(folder, loaded, command, fasta, tmp_path):
    arguments = ["embed", folder, fasta, "--pooling", "none", "--layer", -2]
    expected = LoadedModel(*loaded).embed(PROTEINS.values(), pooling="none", layer=1)
    command(*arguments, "-o", tmp_path / "out.npz")
    stored = np.load(tmp_path / "out.npz")
    assert stored["lengths"].tolist() == [len(sequence) for sequence in PROTEINS.values()]
    assert_close(stored["embeddings"], np.concatenate(expected), 1e-5)
    lines = json_lines(command(*arguments).out)
    assert_close(lines[1]["embedding"], expected[1], 1e-5)
    assert lines[2]["embedding"] is None
    assert "Write to a .npz" in command(*arguments, "-o", tmp_path / "out.npy", status=2).err


def test_memory_does_not_grow_with_the_results(folder, loaded, command, tmp_path, monkeypatch):
    monkeypatch.setattr(loaded[0], "batch_tokens", 128)
    file = write_lines(tmp_path / "a.txt", [protein(30, seed) for seed in range(2000)])
    peaks = {}
    for rows in (50, 200, 2000):  # The first compiles.
        if rows > 50:
            tracemalloc.start()
        command("embed", folder, file, f"data.max_records={rows}", "--pooling", "none", "-o", tmp_path / f"{rows}.npz")
        _, peaks[rows] = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peaks[2000] - peaks[200] < (tmp_path / "2000.npz").stat().st_size / 5


@pytest.mark.parametrize("suffix", ["npz", "jsonl"])
def test_a_failure_after_some_chunks_leaves_no_file(folder, command, fasta, tmp_path, monkeypatch, suffix):
    per_record = Embedder.per_record

    def fail_later(self, records, bar):
        if bar.done:
            raise OSError("No space left on device")
        return per_record(self, records, bar)

    monkeypatch.setattr(Embedder, "per_record", fail_later)
    command("embed", folder, fasta, "-o", tmp_path / f"out.{suffix}", status=2)
    assert list(tmp_path.iterdir()) == [fasta]


def test_an_overlong_record_in_the_last_chunk_is_refused_before_any_output(folder, command, tmp_path):
    file = write_lines(tmp_path / "a.txt", [*(protein(30, seed) for seed in range(9)), protein(70)])
    printed = command("embed", folder, file, status=2)
    assert (printed.out, "the first is record 10, with 70" in printed.err) == ("", True)


@pytest.mark.parametrize(("name", "status"), [("embed", 0), ("score", 0), ("predict", 2)])  # It is not fine-tuned.
def test_a_misread_file_is_warned_of_and_a_key_without_effect_refused(folder, command, fasta, tmp_path, name, status):
    table = write_lines(tmp_path / "a.txt", ["id,sequence", "1,MKV", "2,MKL"])
    printed = command(name, folder, table, status=status)
    assert re.search("Warning: .*starts like a table", printed.err)
    assert len(json_lines(printed.out)) == (0 if status else 3)
    assert "data.label has no effect here" in command(name, folder, fasta, "data.label=x", status=2).err


def test_a_closed_pipe_ends_the_command_quietly(folder, command, fasta, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert command("embed", folder, fasta).err == "Reading ...\nEmbedding ...\n"


def test_lines_go_to_standard_output_while_a_terminal_shows_the_bar(folder, command, fasta, monkeypatch):
    screen, terminal = pty.openpty()
    os.set_blocking(terminal, False)
    with open(screen, "rb"), open(terminal, "w") as stream:
        monkeypatch.setattr(console, "_console", Console(file=stream, force_interactive=True))
        assert len(json_lines(command("embed", folder, fasta).out)) == len(PROTEINS)


def variants_at(*positions, offset=0):
    return [f"{WILD_TYPE[position - 1]}{position + offset}W" for position in positions]


def test_variants_get_pytorchs_masked_marginals_from_a_table_or_a_list(folder, command, tmp_path):
    wild_type = write_lines(tmp_path / "wt.fasta", [">wt", WILD_TYPE])
    variants = [*variants_at(*range(1, 31)), ":".join(variants_at(3, 30))]
    theirs = pytorch.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    expected = [masked_marginal(*theirs, WILD_TYPE, variant) for variant in variants]

    rows = [(WILD_TYPE, variant, 0.5) for variant in [*variants, ""]]
    table = write_table(tmp_path / "a.csv", "sequence,Mutant,fitness", rows)
    *lines, empty = json_lines(command("score", folder, table, "--wild-type", wild_type).out)
    assert [line["variant"] for line in lines] == variants
    assert_close([line["score"] for line in lines], expected, 1e-4)
    assert empty == {"id": "33", "variant": "", "score": None}

    shifted = variants_at(*range(1, 31), offset=23)
    for name, header in [("a.txt", []), ("b.txt", ["mutant"]), ("c", []), ("d.csv", []), ("e.csv", ["variant"])]:
        file = write_lines(tmp_path / name, [*header, *shifted])
        command("score", folder, file, "--wild-type", wild_type, "--offset", 23, "-o", tmp_path / f"{name}.npy")
        assert_close(np.load(tmp_path / f"{name}.npy"), expected[:30], 1e-4)
    in_python = mlm_tpu.load_model(folder).score(["", *shifted], wild_type=WILD_TYPE, offset=23)
    np.testing.assert_allclose(in_python, [np.nan, *expected[:30]], atol=1e-4)


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        (variants_at(*range(1, 31), offset=23), "Set offset (--offset) to 23"),
        ([*variants_at(*range(1, 29)), *variants_at(30, offset=1)], "a.txt, line 29: "),
        ([*variants_at(*range(1, 29)), *variants_at(30, offset=1)], "Correct or remove the variant"),
    ],
)
def test_a_variant_that_disagrees_is_refused_before_any_pass(folder, command, tmp_path, monkeypatch, variants, message):
    monkeypatch.delattr(Runner, "log_probabilities")
    wild_type = write_lines(tmp_path / "wt.fasta", [">wt", WILD_TYPE])
    printed = command("score", folder, write_lines(tmp_path / "a.txt", variants), "--wild-type", wild_type, status=2)
    assert message in printed.err
    assert not printed.out
