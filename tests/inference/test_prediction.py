import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.models.spec import HeadSpec
from tests.evaluation.reference import write_table
from tests.support import sentences, write_lines

CLASSES = ("zebra", "ant", "moth", "owl")
TAGS = ("O", "B-X", "I-X", "B-Y")
TEXTS = ["A fox.", " ".join(sentences(9)), "The green kettle paints a comet."]  # The second is too long.
PAIRS = ["One small moth jabs the orchard.", "Every otter", "That glacier"]


def oracle(folder, loader=transformers.AutoModelForSequenceClassification):
    return loader.from_pretrained(folder).requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def logits(folder, texts, pairs=None, max_length=64):
    model, tokenizer = oracle(folder)
    inputs = tokenizer(texts, pairs, truncation=True, max_length=max_length, padding=True, return_tensors="pt")
    return model(**inputs).logits


def json_lines(printed):
    return [json.loads(line) for line in printed.out.splitlines()]


def test_pairs_get_pytorchs_classes_and_an_empty_row_gets_null(exported, command, tmp_path):
    folder = exported("bert", HeadSpec("classification", CLASSES))
    rows = [*zip(TEXTS, PAIRS, strict=True), ("", "A fox."), ("A fox.", "")]
    arguments = [
        "predict",
        folder,
        write_table(tmp_path / "a.csv", "one,two", rows),
        "data.column=one",
        "data.pair=two",
    ]
    printed = command(*arguments)
    lines = json_lines(printed)
    expected = logits(folder, TEXTS, PAIRS).softmax(-1)
    for line, row in zip(lines, expected, strict=False):
        assert line["prediction"] == CLASSES[row.argmax()]
        assert line["probabilities"] == pytest.approx(dict(zip(CLASSES, row.tolist(), strict=True)), abs=1e-5)
    assert lines[3:] == [{"id": line, "prediction": None, "probabilities": None} for line in "56"]
    assert "1 input(s) were truncated to fit 64 tokens" in printed.err

    command(*arguments, "-o", tmp_path / "a.npz")
    stored = np.load(tmp_path / "a.npz")
    assert (tuple(stored["labels"]), "".join(stored["ids"])) == (CLASSES, "23456")
    np.testing.assert_allclose(stored["probabilities"], [*expected.tolist(), *[[np.nan] * 4] * 2], atol=1e-5)


def test_missing_values_are_empty_words_come_in_any_sequence_and_rows_are_refused(exported):
    model = mlm_tpu.load_model(exported("bert", HeadSpec("classification", CLASSES)))
    [expected] = model.predict("A fox.")
    words = ["A", "fox."]
    found = model.predict(pd.Series(["A fox.", None, np.nan, tuple(words), np.array(words)]))
    assert [line["prediction"] is None for line in found] == [False, True, True, False, False]
    for line in (found[0], *found[3:]):
        assert line["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-6)
    assert np.isnan(model.embed(["A fox.", None, np.nan])).all(axis=1).tolist() == [False, True, True]

    for rows in ([{"text": "A fox."}], {"text": ["A fox."]}, pd.DataFrame({"text": ["A fox."]}), [7]):
        with pytest.raises(UserError, match=r"\['text'\]"):
            model.predict(rows)


def test_multi_label_names_the_classes_above_one_half(exported):
    folder = exported("roberta", HeadSpec("classification", CLASSES, multi_label=True))
    expected = logits(folder, TEXTS).sigmoid().numpy()
    assert 0 < (expected > 0.5).mean() < 1
    padded = [f" {text}\n" for text in TEXTS]  # Training strips its cells.
    for ours, row in zip(mlm_tpu.load_model(folder).predict(padded), expected, strict=True):
        assert ours["prediction"] == np.array(CLASSES)[row > 0.5].tolist()
        assert list(ours["probabilities"].values()) == pytest.approx(row, abs=1e-5)


@pytest.mark.parametrize(("asked", "length"), [(None, 8), (12, 12)])
def test_regression_gives_pytorchs_number_for_the_length_asked_or_trained_on(exported, asked, length):
    folder = exported("esm", HeadSpec("regression", ("score",), max_length=8))
    expected = logits(folder, TEXTS, max_length=length)[:, 0].tolist()
    ours = mlm_tpu.load_model(folder).predict(TEXTS, max_length=asked)
    assert ours == [{"prediction": pytest.approx(number, abs=1e-5)} for number in expected]


def pytorch_tags(model, tokenizer, words):
    """As many words at a time as fit 64 tokens."""
    if not words:
        return []
    fitting = max(n for n in range(len(words) + 1) if len(tokenizer(" ".join(words[:n])).input_ids) <= 64)
    inputs = tokenizer(words[:fitting], is_split_into_words=True, return_tensors="pt")
    tags = model(**inputs).logits[0].argmax(-1)
    first_tags = [TAGS[tags[inputs.word_ids().index(word)]] for word in range(fitting)]
    return first_tags + pytorch_tags(model, tokenizer, words[fitting:])


def test_every_word_gets_pytorchs_tag_in_any_format_and_at_any_length(exported, command, tmp_path):
    folder = exported("megatron-bert", HeadSpec("tagging", TAGS))
    theirs = oracle(folder, transformers.AutoModelForTokenClassification)
    all_words = [text.split() for text in TEXTS]
    expected = [{"prediction": pytorch_tags(*theirs, words), "words": words} for words in all_words]
    assert len(all_words[1]) > 64
    assert len(set(expected[1]["prediction"])) > 1
    assert mlm_tpu.load_model(folder).predict([*all_words, []]) == [*expected, {"prediction": None, "words": None}]

    files = {
        "a.txt": TEXTS,
        "a.jsonl": [json.dumps({"tokens": words, "ner_tags": [0] * len(words)}) for words in all_words],
        "a.tsv": ["id\tsentence", *(f"{number}\t{words}" for number, words in enumerate(all_words))],
        "a.conll": ["".join(f"{word}\tO\n" for word in words) for words in all_words],
    }
    for name, lines in files.items():
        found = json_lines(command("predict", folder, write_lines(tmp_path / name, lines)))
        assert [{"prediction": line["prediction"], "words": line["words"]} for line in found] == expected
    assert "Write to a .jsonl" in command("predict", folder, tmp_path / "a.txt", "-o", tmp_path / "a.npy", status=2).err


@pytest.mark.parametrize(
    ("head", "options", "prefix", "beams"),
    [
        (HeadSpec("text_to_text", source_prefix="say: ", max_target_length=5, num_beams=3), {}, "say: ", 3),
        ("pretraining", {"max_new_tokens": 5}, "", 1),
    ],
    ids=["fine-tuned", "pretrained"],
)
def test_t5_writes_what_pytorch_generates(exported, head, options, prefix, beams):
    folder = exported("t5 1.1", head)
    model, tokenizer = oracle(folder, transformers.AutoModelForSeq2SeqLM)
    expected = []
    for text in PAIRS:
        inputs = torch.tensor([tokenizer(prefix + text).input_ids])
        # Its cache fails on a decoder that is deeper than the encoder.
        [ids] = model.generate(inputs, max_new_tokens=5, num_beams=beams, use_cache=False)
        expected.append({"prediction": tokenizer.decode(ids, skip_special_tokens=True).strip()})
    assert len({line["prediction"] for line in expected}) > 1
    assert mlm_tpu.load_model(folder).predict(PAIRS, **options) == expected


@pytest.mark.parametrize(
    ("name", "head", "options", "message"),
    [
        ("esm", "pretraining", {}, "has only its masked LM head.\nFine-tune it"),
        ("bert", "none", {}, "is a bare backbone.\nFine-tune it"),
        ("t5 1.1", "pretraining", {"pairs": ["b"]}, "takes no pairs"),
        ("t5 1.1", "pretraining", {"num_beams": 0}, "Set it to 1 or more"),
        ("bert", HeadSpec("classification", CLASSES), {"pairs": ["b", "c"]}, "Give one for each text"),
        ("t5 1.1", "pretraining", {"max_new_tokens": 10**6}, "the limit is 16,384"),
        ("t5 1.1", "pretraining", {"max_length": 10**6}, "the model takes 262,144"),
        ("bert", HeadSpec("classification", CLASSES, takes_pairs=False), {"pairs": ["b"]}, "on single texts"),
        ("bert", HeadSpec("classification", CLASSES), {"num_beams": 2}, "generates no text"),
        ("bert", HeadSpec("classification", CLASSES), {"max_length": 65}, "the model takes 64"),
        ("bert", HeadSpec("classification", CLASSES), {"max_length": 2}, "no room for text"),
    ],
)
def test_what_a_model_cannot_predict_is_refused(exported, name, head, options, message):
    with pytest.raises(UserError, match=message):
        mlm_tpu.load_model(exported(name, head)).predict(["a"], **options)
