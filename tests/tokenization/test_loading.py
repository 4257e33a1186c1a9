import io

import pytest
import sentencepiece
import tokenizers as library
import transformers

from mlm_tpu import UserError
from mlm_tpu.commands.job import Job
from mlm_tpu.tokenization.loading import load_tokenizer
from tests.support import on_hub, sentences, shared_data, tiny

TEXTS = [*sentences(30, seed=1), "Naïve  東京 ☃☃ ﬁne, THE   Otter\tleft"]


@pytest.mark.parametrize("kind", ["unigram", "bpe", "char"])
@pytest.mark.parametrize(
    "options", [{}, {"byte_fallback": True, "add_dummy_prefix": False, "normalization_rule_name": "identity"}]
)
def test_a_sentencepiece_model_gives_sentencepieces_ids(tmp_path, kind, options):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(200)),
        model_writer=written,
        model_type=kind,
        vocab_size=100 + 256 * bool(options),
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    (tmp_path / "a.model").write_bytes(written.getvalue())
    expected = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue()).encode(TEXTS)
    assert load_tokenizer(str(tmp_path / "a.model")).encode(TEXTS) == expected


@pytest.mark.slow
def test_t5s_sentencepiece_model_gives_sentencepieces_ids_on_wikitext():
    from huggingface_hub import hf_hub_download

    lines = [line.strip() for line in shared_data("text/wiki.test.raw").read_text().splitlines()]
    model = hf_hub_download(on_hub("google-t5/t5-small"), "spiece.model")
    assert load_tokenizer(model).encode(lines) == sentencepiece.SentencePieceProcessor(model).encode(lines)


def test_bionemos_model_and_esms_vocabulary_give_their_own_librarys_ids():
    model, vocabulary = (
        str(shared_data(f"tokenizers/{n}")) for n in ("protein_sequence_sentencepiece.model", "esm2_vocab.txt")
    )
    texts, bionemo, esm = ["MKVLAAGXBZ", "MK V??jL.A"], load_tokenizer(model), load_tokenizer(vocabulary)
    assert bionemo.encode(texts) == sentencepiece.SentencePieceProcessor(model).encode(texts)
    assert (bionemo.template_ids, bionemo.special_token_id("pad_token"), bionemo.special_token_id("mask_token")) == (
        ([1], [2]),
        3,
        4,
    )
    assert [[0, *ids, 2] for ids in esm.encode(texts)] == transformers.EsmTokenizer(vocabulary)(texts)["input_ids"]
    assert load_tokenizer("protein").vocabulary == esm.vocabulary
    assert bionemo.residues
    assert esm.residues


@pytest.mark.parametrize("lowercase", [False, True])
def test_a_vocab_txt_gives_berts_ids_and_tells_its_own_case(tmp_path, lowercase):
    theirs = library.BertWordPieceTokenizer(lowercase=lowercase)
    theirs.train_from_iterator(sentences(200), vocab_size=150, show_progress=False)
    [file] = theirs.save_model(str(tmp_path))
    ours, theirs = load_tokenizer(file), library.BertWordPieceTokenizer(file, lowercase=lowercase)
    before, after = ours.template_ids
    assert [before + ids + after for ids in ours.encode(TEXTS)] == [item.ids for item in theirs.encode_batch(TEXTS)]


@pytest.mark.parametrize("name", ["vocab.json", "tokenizer.json", ""])
def test_a_bpe_without_control_tokens_gives_its_ids_and_gets_what_is_missing(corpus, tmp_path, name):
    theirs = library.ByteLevelBPETokenizer()
    theirs.train_from_iterator(sentences(200), vocab_size=300, show_progress=False)
    theirs.save(str(tmp_path / name)) if name == "tokenizer.json" else theirs.save_model(str(tmp_path))
    source = f"tokenizer.source={tmp_path / name}"
    with pytest.raises(UserError, match=r"no mask token.*\n.*add_missing"):
        _ = Job(tiny(corpus, tmp_path / "run", source)).objective
    for arch, size in (("bert", 302), ("t5", 402)):
        job = Job(tiny(corpus, tmp_path / "run", source, "tokenizer.add_missing=true", f"model.arch={arch}"))
        assert job.tokenizer.encode(TEXTS) == [item.ids for item in theirs.encode_batch(TEXTS)]
        assert job.spec.vocab_size == size


@pytest.mark.parametrize("name", ["a.model", "tokenizer.json", "vocab.txt"])
def test_a_damaged_tokenizer_file_is_refused(tmp_path, name):
    (tmp_path / name).write_text("not one")
    with pytest.raises(UserError, match=name):
        load_tokenizer(str(tmp_path / name))


@pytest.mark.parametrize(
    ("kind", "text", "read"), [("protein", "mK v\tUJ*.A?", "MKVUX.A<unk>"), ("dna", "acgU ry", "ACGTNN")]
)
def test_a_sequence_tokenizer_follows_its_policy_on_both_of_its_paths(kind, text, read):
    tokenizer = load_tokenizer(kind)
    [ids] = tokenizer.encode([text])
    assert tokenizer.decode(ids) == read
    assert tokenizer.encode_flat([text, "*"])[0].tolist() == ids
    assert tokenizer._ids_by_letter is not None
