import io

import pytest
import sentencepiece
import tokenizers as hf_tokenizers
import transformers

from mlm_tpu import UserError
from mlm_tpu.tokenization.loading import load_tokenizer
from tests.support import on_hub, plan_for, sentences, shared_data, tiny

TEXTS = [*sentences(30, seed=1), "Naïve  東京 ☃☃ ﬁne, THE   Otter\tleft"]
PROTEINS = ["MKVLAAGXBZ", "MK V??jL.A"]


def encode_with_template(tokenizer, texts):
    before, after = tokenizer.template_ids
    return [before + ids + after for ids in tokenizer.encode(texts)]


@pytest.mark.parametrize("kind", ["unigram", "bpe", "char"])
@pytest.mark.parametrize(
    "options",
    [
        {"vocab_size": 100},
        {"vocab_size": 356, "byte_fallback": True, "add_dummy_prefix": False, "normalization_rule_name": "identity"},
    ],
)
def test_a_sentencepiece_model_gives_sentencepieces_ids(tmp_path, kind, options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(200)),
        model_writer=model,
        model_type=kind,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    file = tmp_path / "a.model"
    file.write_bytes(model.getvalue())
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert load_tokenizer(str(file)).encode(TEXTS) == reference.encode(TEXTS)


@pytest.mark.slow
def test_t5s_sentencepiece_model_gives_sentencepieces_ids_on_wikitext():
    from huggingface_hub import hf_hub_download

    lines = [line.strip() for line in shared_data("text/wiki.test.raw").read_text().splitlines()]
    file = hf_hub_download(on_hub("google-t5/t5-small"), "spiece.model")
    assert load_tokenizer(file).encode(lines) == sentencepiece.SentencePieceProcessor(file).encode(lines)


def test_bionemos_protein_model_gives_sentencepieces_ids():
    file = str(shared_data("tokenizers/protein_sequence_sentencepiece.model"))
    tokenizer = load_tokenizer(file)
    assert tokenizer.encode(PROTEINS) == sentencepiece.SentencePieceProcessor(file).encode(PROTEINS)
    assert tokenizer.template_ids == ([1], [2])
    assert tokenizer.special_token_id("pad_token") == 3
    assert tokenizer.special_token_id("mask_token") == 4
    assert tokenizer.residues


def test_esms_vocabulary_gives_esms_ids_and_is_the_built_in_one():
    file = str(shared_data("tokenizers/esm2_vocab.txt"))
    tokenizer = load_tokenizer(file)
    reference = transformers.EsmTokenizer(file)
    assert [[0, *ids, 2] for ids in tokenizer.encode(PROTEINS)] == reference(PROTEINS)["input_ids"]
    assert tokenizer.vocabulary == load_tokenizer("protein").vocabulary
    assert tokenizer.residues


@pytest.mark.parametrize("lowercase", [False, True])
def test_a_vocab_txt_gives_berts_ids_and_its_casing_is_detected(tmp_path, lowercase):
    trained = hf_tokenizers.BertWordPieceTokenizer(lowercase=lowercase)
    trained.train_from_iterator(sentences(200), vocab_size=150, show_progress=False)
    [file] = trained.save_model(str(tmp_path))

    reference = hf_tokenizers.BertWordPieceTokenizer(file, lowercase=lowercase)
    expected = [encoding.ids for encoding in reference.encode_batch(TEXTS)]
    assert encode_with_template(load_tokenizer(file), TEXTS) == expected


@pytest.mark.parametrize("name", ["vocab.json", "tokenizer.json", ""])
def test_a_bpe_without_special_tokens_gives_its_ids_and_gets_what_is_missing(corpus, tmp_path, name):
    theirs = hf_tokenizers.ByteLevelBPETokenizer()
    theirs.train_from_iterator(sentences(200), vocab_size=300, show_progress=False)
    if name == "tokenizer.json":
        theirs.save(str(tmp_path / name))
    else:
        theirs.save_model(str(tmp_path))

    source = f"tokenizer.source={tmp_path / name}"
    with pytest.raises(UserError, match=r"no mask token.*\n.*add_missing"):
        plan_for(tiny(corpus, tmp_path / "run", source))
    for arch, size in (("bert", 302), ("t5", 402)):
        plan = plan_for(tiny(corpus, tmp_path / "run", source, "tokenizer.add_missing=true", f"model.arch={arch}"))
        assert plan.inputs.tokenizer.encode(TEXTS) == [item.ids for item in theirs.encode_batch(TEXTS)]
        assert plan.spec.vocab_size == size


@pytest.mark.parametrize("name", ["a.model", "tokenizer.json", "vocab.txt"])
def test_a_damaged_tokenizer_file_is_refused(tmp_path, name):
    (tmp_path / name).write_text("not one")
    with pytest.raises(UserError, match=name):
        load_tokenizer(str(tmp_path / name))


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match=r"tokenizer\.source"):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize(
    ("kind", "text", "read_as"), [("protein", "mK v\tUJ*.A?", "MKVUX.A<unk>"), ("dna", "acgU ry", "ACGTNN")]
)
def test_a_residue_tokenizer_normalizes_alike_in_its_pipeline_and_its_lookup_table(kind, text, read_as):
    tokenizer = load_tokenizer(kind)
    [ids] = tokenizer.encode([text])
    assert tokenizer.decode(ids) == read_as

    assert tokenizer._ascii_id_table is not None
    tokens, _ = tokenizer.encode_flat([text, "*"])
    assert tokens.tolist() == ids
