"""What a card tells the Hub and its reader, and what no file of an export may tell."""

import json
import shutil
from dataclasses import replace

import pytest
import sentencepiece
from huggingface_hub import ModelCard, constants

import mlm_tpu
from mlm_tpu.hf.private_fields import without_private_fields
from mlm_tpu.tokenization.loading import load_tokenizer
from tests.hf.cards import run_example
from tests.hf.heads import HEADS, TEXT_TO_TEXT
from tests.hf.models import export, random_model
from tests.hf.test_electra import electra
from tests.hf.upload_hub import WRITE_TOKEN, UploadHub
from tests.support import ONE_BUCKET, SAVE_AT_THE_END, contents, metrics, sentences, tiny, write_lines

PAIRS = replace(HEADS["classes"], takes_pairs=True)
SHORT = (ONE_BUCKET, *SAVE_AT_THE_END, "train.steps=1")


@pytest.mark.parametrize(
    ("name", "head", "dtype", "pipeline_tag"),
    [
        ("roberta", "pretraining", "bfloat16", "fill-mask"),
        ("esm", "pretraining", "float32", "fill-mask"),
        ("t5 1.1", "pretraining", "float32", "text-generation"),
        ("t5 1.0", TEXT_TO_TEXT, "bfloat16", "text-generation"),
        ("bert", PAIRS, "float32", "text-classification"),
        ("modernbert", HEADS["regression"], "bfloat16", "text-classification"),
        ("bert", HEADS["tags"], "bfloat16", "token-classification"),
        ("esm", HEADS["tags"], "float32", "token-classification"),
    ],
)
def test_the_example_of_each_task_runs(name, head, dtype, pipeline_tag, tokenizers, tmp_path, capsys):
    network, weights, tokenizer = random_model(name, tokenizers, head=head)
    card = ModelCard.load(export(tmp_path / "hf", network.spec, weights, tokenizer, dtype=dtype) / "README.md")
    assert (card.data.library_name, card.data.pipeline_tag) == ("transformers", pipeline_tag)
    model = run_example(card.text, tmp_path / "hf")["model"]
    assert type(model).__name__ in model.config.architectures
    assert capsys.readouterr().out


def test_electras_two_cards_each_load_their_own_model_from_the_hub(tokenizers, hub, tmp_path):
    network, weights, tokenizer = electra(tokenizers)
    scores = {"loss": 9.0, "generator_loss": 2.0}
    folder = export(tmp_path / "hf", network.spec, weights, tokenizer, scores, repository="ada/electra")
    hub.add("ada/electra", contents(folder))
    discriminator = ModelCard.load(folder / "README.md")
    generator = ModelCard.load(folder / "generator" / "README.md")
    assert run_example(discriminator.text)["model"].config.architectures == ["ElectraForPreTraining"]
    assert run_example(generator.text)["model"].config.architectures == ["ElectraForMaskedLM"]
    assert [result.metric_value for result in generator.data.eval_results] == [2.0]


@pytest.fixture(scope="module")
def continued(finished, tmp_path_factory):
    """A run from a model and a data set of the Hub, with a user's files too. Also the Hub's cache that it left."""
    folder = tmp_path_factory.mktemp("continued")
    texts = write_lines(folder / "patients.txt", sentences(30, seed=1))
    pairs = write_lines(folder / "diagnoses.csv", ["good,bad", "The green otter,otter green The", "a fox.,fox. a"])
    pairs_entry = {"kind": "minimal_pairs", "path": str(pairs), "column": "good", "pair": "bad"}
    overrides = [
        "model.init_from=lab/base",
        f"data.train=[{{path: 'hf://owner/corpus'}}, {{path: {texts}}}]",
        "data.validation={path: 'hf://owner/corpus', split: test}",
        f"data.test=[{{path: {texts}}}, {{path: 'hf://owner/corpus'}}]",
        f"evaluations={json.dumps([pairs_entry | {'name': 'word | order'}, pairs_entry | {'name': pairs.name}])}",
    ]
    with pytest.MonkeyPatch.context() as monkeypatch, UploadHub().logged_in(monkeypatch, folder) as hub:
        hub.add("lab/base", contents(finished() / "hf"))
        hub.push(
            {f"{split}.txt": "\n".join(sentences(40, seed)).encode() for seed, split in enumerate(["train", "test"])}
        )
        mlm_tpu.train(tiny(texts, folder / "run", *SHORT, *overrides))
    return folder / "run", folder / "hub-cache"


@pytest.mark.slow
def test_the_metadata_has_the_hubs_names_and_every_score_of_the_step(continued, command, monkeypatch, tmp_path):
    run, hub_cache = continued
    assert ModelCard.load(run / "hf" / "README.md").data.base_model == "lab/base"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub_cache))
    command("export", run, tmp_path / "hf")
    card = ModelCard.load(tmp_path / "hf" / "README.md")
    assert (card.data.base_model, card.data.datasets) == ("lab/base", ["owner/corpus"])

    summary = json.loads((run / "summary.json").read_text())
    found = {(result.dataset_name, result.metric_type): result.metric_value for result in card.data.eval_results}
    assert found["owner/corpus", "loss"] == summary["validation_loss"]
    assert found["Test data", "accuracy"] == summary["test_accuracy"]
    assert found["word | order", "minimal_pairs"] == summary["evaluations"]["word | order"]
    assert found["Evaluation 2", "minimal_pairs"] == summary["evaluations"]["diagnoses.csv"]
    assert r"| word \| order (minimal_pairs) |" in card.text

    assert any("patients" in name for name in metrics(run, "test")[0])
    assert_no_file_tells(tmp_path / "hf", "patients", "diagnoses", run.parent, WRITE_TOKEN)


@pytest.mark.slow
@pytest.mark.parametrize("doubt", ["another machine", "a folder of that name", "another model of that name"])
def test_a_base_model_that_may_be_a_folder_is_left_out(doubt, continued, command, monkeypatch, tmp_path):
    run, hub_cache = continued
    cache = shutil.copytree(hub_cache, tmp_path / "cache")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.chdir(tmp_path)
    [cached_config] = cache.glob("models--lab--base/snapshots/*/config.json")
    if doubt == "a folder of that name":
        shutil.copytree(cached_config.parent, tmp_path / "lab" / "base")
    elif doubt == "another model of that name":
        cached_config.write_text(json.dumps(json.loads(cached_config.read_text()) | {"hidden_size": 768}))
    else:
        shutil.rmtree(cache)
    command("export", run, "hf")
    assert_no_file_tells(tmp_path / "hf", "lab/base")


@pytest.mark.slow
def test_no_file_has_a_path_or_a_secret_of_the_loaded_model(finished, corpus, command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    given = shutil.copytree(finished() / "hf", tmp_path / "runs" / "my-bert")
    fields = {
        "_name_or_path": str(given),
        "cache_dir": "my-bert-cache",
        "token": "password1",
        "trained": {"on": ["gs://my-bucket/corpus"], "by": WRITE_TOKEN, "from": "runs/my-bert", "epochs": 3},
        "tracker": {"wandb_token": "password1" * 4},
    }
    for file in (given / "config.json", given / "tokenizer_config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    mlm_tpu.train(tiny(corpus, "run", *SHORT, "model.init_from=runs/my-bert", f"tokenizer.source={given}"))
    monkeypatch.chdir(given)
    command("export", tmp_path / "run", tmp_path / "hf", "--sentence-transformers")

    for folder in (tmp_path / "run" / "hf", tmp_path / "hf"):
        assert_no_file_tells(folder, "my-bert", "gs://", "password1", WRITE_TOKEN, tmp_path, corpus.name)
        assert json.loads((folder / "config.json").read_text())["trained"] == {"epochs": 3}


def test_text_for_the_model_is_kept_though_it_looks_like_a_path():
    fields = {
        "additional_special_tokens": ["/think", "a/b"],
        "eos_token": {"content": "/end"},
        "vocab_list": ["./"],
        "use_file": False,
        "task_specific_params": {"translation": {"prefix": "translate English to German: "}},
    }
    assert without_private_fields(fields) == fields


def test_a_sentencepiece_model_loses_the_paths_of_its_training_and_encodes_as_before(tokenizers, tmp_path):
    corpus = write_lines(tmp_path / "patients.txt", sentences(100))
    sizes = {"vocab_size": 60, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(input=corpus, model_prefix=tmp_path / "mine", minloglevel=2, **sizes)
    original = sentencepiece.SentencePieceProcessor(str(tmp_path / "mine.model"))
    assert b"patients" in original.serialized_model_proto()
    # A sample of the corpus with its pieces, as self_test_sample_size stores it.
    sample = _field(1, b"green otter") + _field(2, " ".join(original.encode_as_pieces("green otter")).encode())
    (tmp_path / "mine.model").write_bytes(original.serialized_model_proto() + _field(4, _field(1, sample)))
    network, weights, _ = random_model("t5 1.0", tokenizers)
    folder = export(tmp_path / "hf", network.spec, weights, load_tokenizer(str(tmp_path / "mine.model")))

    assert_no_file_tells(folder, tmp_path, "patients", "green otter")
    exported = sentencepiece.SentencePieceProcessor(str(folder / "spiece.model"))
    assert exported.encode(sentences(20, seed=1)) == original.encode(sentences(20, seed=1))


def _field(number, content):
    """A short field of a protocol buffer."""
    return bytes([number << 3 | 2, len(content)]) + content


def assert_no_file_tells(folder, *private):
    files = contents(folder)
    assert "README.md" in files
    assert [(name, text) for name in files for text in private if str(text).encode() in files[name]] == []
