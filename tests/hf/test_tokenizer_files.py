"""An export's tokenizer under `AutoTokenizer` and the named classes, in Transformers 4 and 5."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import jax
import pytest
import sentencepiece
import tokenizers as hf_tokenizers
import transformers

from mlm_tpu import load_config
from mlm_tpu.config.schema import MeshConfig, ModelConfig
from mlm_tpu.distributed.mesh import Placement, create_mesh
from mlm_tpu.hf.tokenizer_files import write_tokenizer
from mlm_tpu.inference.fill_mask import encode_with_masks
from mlm_tpu.inference.model import LoadedModel
from mlm_tpu.inference.runner import Runner
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tokenization import training
from mlm_tpu.tokenization.loading import load_tokenizer
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.tokenization.training import TokenizerRecipe
from tests.hf import fine_tuning
from tests.hf.models import random_model
from tests.support import on_hub, write_lines
from tests.tokenization import scripts
from tests.tokenization.scripts import training_ids, write_beside
from tests.tokenization.test_own_library import SENTENCEPIECE_OPTIONS, SYMBOLS

TEXTS = ["The otter sells Straße", "Москва 北京 COVID-19 boats", *scripts.texts(count=30)]
SEQUENCES = ["ACGTTGA CA", "TTGpSACn", "GATTACA"]
PREFIX_SPACE = {"add_prefix_space": True}
CLASSES = {
    "bert": [("AutoTokenizer", {}), ("BertTokenizer", {}), ("BertTokenizerFast", {})],
    "roberta": list(product(["AutoTokenizer", "RobertaTokenizer", "RobertaTokenizerFast"], [{}, PREFIX_SPACE])),
    "esm": [("AutoTokenizer", {}), ("EsmTokenizer", {})],
    "t5": [("AutoTokenizer", {}), ("T5Tokenizer", {}), ("T5TokenizerFast", {})],
}


@pytest.fixture(params=[5, pytest.param(4, marks=pytest.mark.slow)], ids="Transformers {}".format)
def ask(request):
    """A function from questions to `fine_tuning.answers`."""
    if request.param == 5:
        return lambda questions: [fine_tuning.answers(*question) for question in questions]
    older = Path(sys.prefix) / "transformers4"
    if not older.exists():
        pytest.skip("needs Transformers 4, which `make test` installs")

    def ask(questions):
        environment = os.environ | {"PYTHONPATH": str(older), "USE_TORCH": "0", "USE_FLAX": "0", "USE_TF": "0"}
        command = [sys.executable, fine_tuning.__file__]
        done = subprocess.run(command, input=json.dumps(questions), env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return ask


def export(folder, tokenizer, model_type, *overrides):
    """The tokenizer's files in an export, by way of a run's folder."""
    stored = folder.with_name(f"{folder.name}-stored")
    tokenizer.save(stored)
    spec = ModelSpec.from_config(ModelConfig(arch=model_type), tokenizer.size, 0, 512)
    write_tokenizer(folder, Tokenizer.open(stored), spec, load_config("demo", overrides))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return str(folder)


def assert_exports_answer_as_originals(ask, originals, tmp_path):
    questions = []
    for number, (model_type, original) in enumerate(originals):
        tokenizer = load_tokenizer(str(original))
        exported = export(tmp_path / f"export{number}", tokenizer, model_type, f"tokenizer.source={original}")
        texts = SEQUENCES if model_type == "esm" else TEXTS
        for class_name, options in CLASSES[model_type]:
            questions += [(folder, class_name, options, texts) for folder in (str(original), exported)]
    found = ask(questions)
    for question, expected, got in zip(questions[::2], found[::2], found[1::2], strict=True):
        assert got == expected, question[:3]


def test_an_export_answers_as_its_original(ask, tmp_path):
    cased = scripts.write_vocab_txt(tmp_path / "cased")
    settings = {"do_lower_case": False, "tokenize_chinese_chars": False, "padding_side": "left"}
    write_beside(cased, tokenizer_config=settings, added_tokens={"COVID-19": len(cased.read_text().splitlines())})
    accents = scripts.write_vocab_txt(tmp_path / "accents", lowercase=True)
    write_beside(accents, tokenizer_config={"strip_accents": False, "truncation_side": "left"})
    roberta = scripts.write_vocab_json(tmp_path / "roberta")
    spaced = scripts.write_vocab_json(tmp_path / "spaced")
    write_beside(spaced, tokenizer_config=PREFIX_SPACE)
    esm_tokens = ["<cls>", "<pad>", "<eos>", "<unk>", *"ACGT", "TTG", "<mask>"]
    esm = write_lines(tmp_path / "esm" / "vocab.txt", esm_tokens)
    write_beside(esm, added_tokens={"pS": len(esm_tokens)})
    t5 = scripts.write_sentencepiece(tmp_path / "t5", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    # Published folders have both files. From the model alone, Transformers 4 and 5 build different pipelines.
    transformers.T5Tokenizer.from_pretrained(t5.parent).backend_tokenizer.save(str(t5.with_name("tokenizer.json")))

    files = [("bert", cased), ("bert", accents), ("roberta", roberta), ("roberta", spaced), ("esm", esm), ("t5", t5)]
    for model_type, file in files:
        write_beside(file, config={"model_type": model_type})
    assert_exports_answer_as_originals(ask, [(model_type, file.parent) for model_type, file in files], tmp_path)


def test_a_sentencepiece_model_with_added_sentinels_keeps_its_ids_under_t5s_classes(ask, tmp_path):
    file = scripts.write_sentencepiece(tmp_path / "given", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    tokenizer = load_tokenizer(str(file)).with_special_tokens({}, sentinels=114).with_eos_template()
    folder = export(tmp_path / "hf", tokenizer, "t5")
    texts = [*scripts.corpus("latin", "cyrillic", "thai")[:10], "<extra_id_113>"]
    expected = [*training_ids(tokenizer, texts[:-1]), [tokenizer.sentinels[113], 1]]
    for answer in ask([(folder, class_name, options, texts) for class_name, options in CLASSES["t5"]]):
        assert (answer["size"], answer["ids"]) == (tokenizer.size, expected)


@pytest.mark.slow
def test_an_export_answers_as_its_published_original(ask, tmp_path):
    from huggingface_hub import snapshot_download

    names = {"bert": "google-bert/bert-base-uncased", "roberta": "FacebookAI/roberta-base", "t5": "google-t5/t5-small"}
    patterns = ["config.json", "tokenizer*.json", "vocab.*", "merges.txt", "*.model"]
    originals = [(kind, snapshot_download(on_hub(name), allow_patterns=patterns)) for kind, name in names.items()]
    assert_exports_answer_as_originals(ask, originals, tmp_path)


def test_a_trained_or_built_in_tokenizer_gives_its_training_ids_under_the_named_classes(ask, tmp_path):
    lines = scripts.corpus("latin", "accents", "cyrillic", "chinese", "thai")
    recipes = [
        TokenizerRecipe("bert", "wordpiece", 400),
        TokenizerRecipe("bert", "wordpiece", 400, lowercase=True),
        TokenizerRecipe("roberta", "bpe", 400),
        TokenizerRecipe("t5", "unigram", 400, extra_ids=114),
    ]
    cases = [(recipe.arch, training.train(lines, recipe), lines[:20]) for recipe in recipes]
    cases += [("esm", load_tokenizer(kind), ["GATTACA", "ACGN"]) for kind in ("protein", "dna")]

    questions = []
    expected = []
    for number, (arch, tokenizer, texts) in enumerate(cases):
        folder = export(tmp_path / str(number), tokenizer, arch)
        for class_name, options in CLASSES[arch]:
            if class_name != "T5Tokenizer":  # In Transformers 4 it needs a SentencePiece model.
                questions.append((folder, class_name, options, texts))
                seen = [f" {text}" for text in texts] if options else texts
                expected.append((tokenizer.size, training_ids(tokenizer, seen)))
    for question, answer, size_and_ids in zip(questions, ask(questions), expected, strict=True):
        assert (answer["size"], answer["ids"]) == size_and_ids, question[:3]


@pytest.mark.parametrize("kind", ["unigram", "bpe", "char"])
@pytest.mark.parametrize("options", SENTENCEPIECE_OPTIONS)
def test_the_export_of_a_sentencepiece_model_gives_its_ids_and_takes_a_mask(tmp_path, kind, options):
    file = scripts.write_sentencepiece(tmp_path / "given", kind, **SENTENCEPIECE_OPTIONS[options])
    tokenizer = load_tokenizer(str(file)).with_special_tokens({"mask_token": "<mask>"})
    exported = transformers.AutoTokenizer.from_pretrained(export(tmp_path / "hf", tokenizer, "bert"))
    reference = sentencepiece.SentencePieceProcessor(str(file))

    # The limits that docs/tokenizers.md states: letters that the normalizer must join, and symbols that it changes.
    words = [word for word in scripts.words_of() if word not in ("ｶﾞｲﾄﾞ", "ㅋㅋㅠㅠ", "ﬁne")]
    texts = [*map(" ".join, zip(words, reversed(words), strict=True)), " a  b", "a<url>b [NAME] ᚠ"]
    if "user_defined_symbols" in SENTENCEPIECE_OPTIONS[options]:
        texts += [f"a{symbol}b {symbol} c" for symbol in SYMBOLS]
    else:
        texts.append("a b  ")
    assert exported(texts, add_special_tokens=False).input_ids == reference.encode(texts)

    before = reference.encode("The")
    after = reference.encode("The sells")[len(before) :]
    assert exported.encode("The <mask> sells", add_special_tokens=False) == [*before, exported.mask_token_id, *after]


@pytest.mark.parametrize("learner", ["ByteLevelBPE", "SentencePieceBPE"])
@pytest.mark.parametrize(("name", "mask"), [("roberta", "<mask>"), ("t5 1.0", "<extra_id_0>")])
def test_a_typed_mask_takes_the_space_before_it(tokenizers, tmp_path, learner, name, mask):
    given = getattr(hf_tokenizers, f"{learner}Tokenizer")()
    given.train_from_iterator(
        scripts.corpus("latin"), vocab_size=300, show_progress=False, special_tokens=["<unk>", "<pad>", mask]
    )
    given.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(str(tmp_path / "tokenizer.json"))
    mask_id = given.token_to_id(mask)
    [first, _, last] = given.encode("The otter sells").ids

    network, weights, _ = random_model(name, tokenizers)
    model = LoadedModel(Runner(network.spec, Placement(create_mesh(jax.devices(), MeshConfig()))), weights, tokenizer)
    assert encode_with_masks(f"The {mask} sells", model._mask_tokenizer, [mask_id]) == [first, mask_id, last]
    exported = transformers.AutoTokenizer.from_pretrained(export(tmp_path / "hf", tokenizer, network.spec.arch))
    assert exported.encode(f"The {mask} sells") == [first, mask_id, last]


@pytest.mark.parametrize(("trained_on", "expected"), [(64, 128), (256, 256)])
def test_a_continued_model_truncates_as_its_original_unless_it_saw_longer_rows(tmp_path, trained_on, expected):
    file = scripts.write_vocab_txt(tmp_path / "given")
    write_beside(file, tokenizer_config={"do_lower_case": False, "model_max_length": 128})
    overrides = f"model.init_from={file.parent}", f"batch.max_length={trained_on}"
    folder = export(tmp_path / "hf", load_tokenizer(str(file)), "bert", *overrides)
    assert len(transformers.AutoTokenizer.from_pretrained(folder).encode("a " * 600, truncation=True)) == expected
