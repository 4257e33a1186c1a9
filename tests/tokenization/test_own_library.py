"""Every kind of tokenizer gives the ids that its own library gives, on seeded text in many scripts."""

import json
import random
from itertools import product

import pytest
import sentencepiece
import tokenizers as hf_tokenizers
import transformers

from mlm_tpu import UserError
from mlm_tpu.tokenization.loading import load_tokenizer
from mlm_tpu.tokenization.tokenizer import Tokenizer
from tests.support import write_lines
from tests.tokenization import scripts
from tests.tokenization.scripts import training_ids, write_beside

SYMBOLS = ("<url>", "[NAME]", "<URL>", "otte", "boats,", "ЁЛ", "ﬁ", "\t")
SENTENCEPIECE_OPTIONS = {
    "defaults": {},
    "symbols": {"user_defined_symbols": list(SYMBOLS), "control_symbols": ["<ctl>"]},
    "case folding": {"user_defined_symbols": list(SYMBOLS), "normalization_rule_name": "nmt_nfkc_cf"},
    "bytes": {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False},
    "no prefix": {"add_dummy_prefix": False, "split_by_whitespace": False},
}


@pytest.mark.parametrize("kind", ["unigram", "bpe", "char"])
@pytest.mark.parametrize("options", SENTENCEPIECE_OPTIONS)
def test_a_sentencepiece_model_also_after_a_run_has_stored_it(tmp_path, kind, options):
    file = scripts.write_sentencepiece(tmp_path, kind, **SENTENCEPIECE_OPTIONS[options])
    texts = scripts.texts((*SYMBOLS, "<ctl>", "<0x41>", "</s>"))
    expected = sentencepiece.SentencePieceProcessor(str(file)).encode(texts, add_bos=True, add_eos=True)

    tokenizer = load_tokenizer(str(file))
    tokenizer.save(tmp_path / "stored")
    for candidate in (tokenizer, Tokenizer.open(tmp_path / "stored"), load_tokenizer(str(tmp_path / "stored"))):
        assert training_ids(candidate, texts) == expected


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_a_user_defined_symbol_is_text_unless_it_is_a_special_token(tmp_path, kind):
    file = scripts.write_sentencepiece(tmp_path, kind, user_defined_symbols=["<mask>", "<extra_id_0>", "<url>"])
    tokenizer = load_tokenizer(str(file))
    [ids] = tokenizer.encode(["a <mask> <extra_id_0> <url>"])
    assert ids[-1] == tokenizer.vocabulary["<url>"]
    assert tokenizer.is_text_token[ids[-1]]
    assert not {tokenizer.special_token_id("mask_token"), *tokenizer.sentinels} & set(ids)


@pytest.mark.parametrize(("lower", "strip", "chinese"), [*product([False, True], [None, False, True], [False, True])])
def test_a_vocab_txt_with_its_settings(tmp_path, lower, strip, chinese):
    file = scripts.write_vocab_txt(tmp_path)
    settings = {"do_lower_case": lower, "strip_accents": strip, "tokenize_chinese_chars": chinese}
    write_beside(file, tokenizer_config=settings)
    reference = hf_tokenizers.BertWordPieceTokenizer(
        str(file), lowercase=lower, strip_accents=strip, handle_chinese_chars=chinese
    )
    expected = [encoding.ids for encoding in reference.encode_batch(scripts.texts())]
    assert training_ids(load_tokenizer(str(tmp_path)), scripts.texts()) == expected
    renamed = file.rename(tmp_path / "my words.txt")
    assert training_ids(load_tokenizer(str(renamed)), scripts.texts()) == expected


@pytest.mark.parametrize("script", scripts.WORDS)
@pytest.mark.parametrize(("lower", "strip"), [(False, False), (True, False), (True, True)])
def test_a_vocab_txt_without_settings_is_read_as_it_was_learned(tmp_path, script, lower, strip):
    file = scripts.write_vocab_txt(tmp_path, script, lowercase=lower, strip_accents=strip)
    reference = hf_tokenizers.BertWordPieceTokenizer(str(file), lowercase=lower, strip_accents=strip)
    lines = scripts.corpus(script)[:20]
    assert training_ids(load_tokenizer(str(file)), lines) == [
        encoding.ids for encoding in reference.encode_batch(lines)
    ]


def test_a_vocab_txt_with_added_tokens_and_special_tokens_of_its_own(tmp_path):
    file = scripts.write_vocab_txt(tmp_path)
    tokens = file.read_text().replace("[UNK]", "<oov>").replace("[MASK]", "<blank>").splitlines()
    write_lines(file, tokens)
    write_beside(
        file,
        tokenizer_config={"do_lower_case": False},
        special_tokens_map={"unk_token": "<oov>", "mask_token": {"content": "<blank>"}},
        added_tokens={"COVID-19": len(tokens), "green boats": len(tokens) + 1},
    )
    texts = scripts.texts(("COVID-19", "green boats"))
    tokenizer = load_tokenizer(str(file))
    assert training_ids(tokenizer, texts) == transformers.BertTokenizer.from_pretrained(tmp_path)(texts).input_ids
    assert tokenizer.encode(["COVID-19 ᚠ"]) == [[len(tokens), tokens.index("<oov>")]]
    assert tokenizer.special_token_id("mask_token") == tokens.index("<blank>")


def test_a_token_that_is_added_to_a_vocab_txt_with_a_repeated_line_gets_an_id_of_its_own(tmp_path):
    file = write_lines(tmp_path / "vocab.txt", ["[PAD]", "[UNK]", "a", "a", "b", "c"])
    tokenizer = load_tokenizer(str(file)).with_special_tokens({"mask_token": "<mask>"})
    assert tokenizer.encode(["a b c"]) == [[3, 4, 5]]
    assert tokenizer.special_token_id("mask_token") == 6


def test_lower_casing_by_default_a_cased_vocabulary_is_warned_of(tmp_path, capsys):
    file = scripts.write_vocab_txt(tmp_path, "cyrillic")
    write_beside(file, tokenizer_config={"model_max_length": 512})
    load_tokenizer(str(file))
    assert "do_lower_case" in capsys.readouterr().err


@pytest.mark.parametrize("prefix_space", [None, False, True])
def test_a_vocab_json(tmp_path, prefix_space):
    file = scripts.write_vocab_json(tmp_path)
    if prefix_space is not None:
        size = len(json.loads(file.read_text()))
        write_beside(file, tokenizer_config={"add_prefix_space": prefix_space}, added_tokens={"COVID-19": size})
    texts = scripts.texts(("COVID-19",))
    reference = transformers.RobertaTokenizer.from_pretrained(tmp_path)
    tokenizer = load_tokenizer(str(file))
    assert training_ids(tokenizer, texts) == reference(texts).input_ids
    assert tokenizer.backend.encode("a", "b").ids == reference("a", "b").input_ids


@pytest.mark.parametrize("learner", ["BertWordPiece", "ByteLevelBPE", "CharBPE", "SentencePieceBPE"])
def test_a_tokenizer_json(tmp_path, learner):
    reference = getattr(hf_tokenizers, f"{learner}Tokenizer")()
    reference.train_from_iterator(scripts.corpus(), vocab_size=500, show_progress=False)
    reference.add_tokens(["COVID-19"])
    reference.save(str(tmp_path / "tokenizer.json"))
    texts = scripts.texts(("COVID-19",))
    expected = [encoding.ids for encoding in reference.encode_batch(texts)]
    assert training_ids(load_tokenizer(str(tmp_path / "tokenizer.json")), texts) == expected


ESM_TOKENS = {
    "letters": [*"ACGT.-"],
    "k-mers": [*map("".join, product("ACGT", repeat=3)), *"ACGT"],
    "uneven": [*"ACGT", "AC", "ACGT", "Ga", "T#", "<phospho>", "[+80]", "^]"],
}


@pytest.mark.parametrize("tokens", ESM_TOKENS)
@pytest.mark.parametrize("settings", ["none", "added tokens", "no eos"])
def test_an_esm_vocabulary(tmp_path, tokens, settings):
    file = write_lines(tmp_path / "vocab.txt", ["<cls>", "<pad>", "<eos>", "<unk>", *ESM_TOKENS[tokens], "<mask>"])
    reference = transformers.EsmTokenizer(str(file), eos_token=None if settings == "no eos" else "<eos>")
    sources = [file]
    if settings == "added tokens":
        reference.add_tokens(["pS", "AA", "<acetyl>"])
    if settings != "none":
        reference.save_pretrained(tmp_path)
        sources.append(tmp_path)

    rng = random.Random(0)
    pieces = [*"ACGT" * 6, *ESM_TOKENS["uneven"], "pS", "<acetyl>", *"Nn? \t水"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 30))) for _ in range(200)]
    for source in sources:
        assert training_ids(load_tokenizer(str(source)), texts) == reference(texts).input_ids


def test_a_tokenizer_that_splits_in_python_is_refused_under_the_key_that_named_it(tmp_path):
    file = scripts.write_vocab_txt(tmp_path)
    write_beside(file, tokenizer_config={"tokenizer_class": "BertJapaneseTokenizer"})
    for source in (file, tmp_path):
        with pytest.raises(UserError, match=r"^model\.init_from: .*BertJapaneseTokenizer"):
            load_tokenizer(str(source), "model.init_from")


@pytest.mark.parametrize(("name", "content"), [("vocab.txt", "a\nb\n"), ("vocab.json", '{"a": 0}')])
def test_an_error_names_the_key_that_gave_the_vocabulary(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=r"^model\.init_from: ") as refusal:
        load_tokenizer(str(tmp_path), "model.init_from")
    assert "tokenizer.source" not in str(refusal.value)
