import json

import numpy as np
import pytest
import torch
import transformers
from Bio import SeqIO

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.models.spec import HeadSpec
from mlm_tpu.training.compiling import record_compilations
from tests.hf import pytorch
from tests.support import assert_close, on_hub, sentences, shared_data, write_lines

RECORDS = [record for record in sentences(30) if len(record) < 90][:9]


@pytest.fixture(scope="module")
def folders(exported):
    return {name: exported(name) for name in ("esm", "t5 1.1")}


@pytest.fixture(scope="module")
def esm(folders):
    return mlm_tpu.load_model(folders["esm"])


def oracle(source):
    return pytorch.load(source).requires_grad_(False), transformers.AutoTokenizer.from_pretrained(source)


def embedding(model, tokenizer, record):
    ids = torch.tensor([tokenizer(record).input_ids])
    if model.config.is_encoder_decoder:
        return model.encoder(ids).last_hidden_state[0, :-1].mean(0)
    return model.base_model(ids).last_hidden_state[0, 1:-1].mean(0)


def pseudo_log_likelihood(model, tokenizer, record):
    ids = torch.tensor(tokenizer(record).input_ids)
    places = torch.arange(1, len(ids) - 1)
    masked = torch.where(places[:, None] == torch.arange(len(ids)), tokenizer.mask_token_id, ids)
    return model(masked).logits.log_softmax(-1)[places - 1, places, ids[places]].sum().item()


@pytest.mark.parametrize("name", ["esm", "t5 1.1"])
def test_embeddings_are_pytorchs_in_the_order_given(folders, name):
    theirs = oracle(folders[name])
    expected = [embedding(*theirs, record).numpy() for record in RECORDS]
    assert_close(mlm_tpu.load_model(folders[name]).embed(RECORDS), expected, 1e-4)


@pytest.mark.parametrize("head", ["none", HeadSpec("tagging", ("O", "B-X"))], ids=["bare", "fine-tuned"])
def test_a_model_without_its_pretraining_head_embeds_but_neither_fills_nor_scores(exported, head):
    folder = exported("bert", head)
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder)(RECORDS[0]).input_ids])
    expected = transformers.AutoModel.from_pretrained(folder)(ids).last_hidden_state[:, 0].detach()
    ours = mlm_tpu.load_model(folder)
    assert_close(ours.embed(RECORDS[0], pooling="cls"), expected, 1e-4)
    for use in (ours.fill, ours.score):
        with pytest.raises(UserError, match=r"(bare backbone|fine-tuned for tagging).\nUse the pretrained model"):
            use("The [MASK] otter")


@pytest.mark.parametrize("layer", [0, -2, 2])
def test_the_vectors_of_each_token_are_pytorchs_hidden_states(folders, esm, layer):
    model, tokenizer = oracle(folders["esm"])
    records = ["A fox", RECORDS[0]]
    *ours, empty = esm.embed([*records, ""], pooling="none", layer=layer)
    for vectors, record in zip(ours, records, strict=True):
        states = model(torch.tensor([tokenizer(record).input_ids]), output_hidden_states=True).hidden_states
        assert_close(vectors, states[layer][0, 1:-1], 1e-4)
    assert empty.shape == (0, 32)


def test_an_option_that_the_model_cannot_follow_is_refused(folders, esm):
    for layer in (3, -4):
        with pytest.raises(UserError, match=f"no layer {layer}: the model has 2"):
            esm.embed("a", layer=layer)
    with pytest.raises(UserError, match="Use 'mean', 'cls' or 'none'"):
        esm.embed("a", pooling="max")
    with pytest.raises(UserError, match=r"no token such as \[CLS\]"):
        mlm_tpu.load_model(folders["t5 1.1"]).embed("a", pooling="cls")
    with pytest.raises(UserError, match="Give wild_type"):
        esm.score("a", offset=3)


def test_scores_are_pytorchs_and_many_lengths_compile_few_programs(folders, esm):
    theirs = oracle(folders["esm"])
    assert_close(esm.score(RECORDS), [pseudo_log_likelihood(*theirs, record) for record in RECORDS], 1e-5)
    with record_compilations(("",)) as compiled:
        esm.score(["x" * length for length in range(1, 23)])
    assert len(compiled) <= 4  # at most the lengths 8, 12, 16 and 24


def test_candidates_are_pytorchs_likeliest_however_the_mask_is_spelt(folders, esm):
    model, tokenizer = oracle(folders["esm"])
    ids = torch.tensor([tokenizer("The <mask> otter <mask> a fox.").input_ids])
    chances = model(ids).logits[ids == tokenizer.mask_token_id].softmax(-1)
    chances[:, tokenizer.all_special_ids] = 0
    for ours, values, tokens in zip(esm.fill("The [MASK] otter <mask> a fox.", 3), *chances.topk(3), strict=True):
        assert [one["text"] for one in ours] == [tokenizer.decode(token).strip() for token in tokens]
        assert [one["probability"] for one in ours] == pytest.approx(values.tolist(), rel=1e-3)


@pytest.mark.slow
def test_t5_fills_the_spans_that_pytorch_generates():
    model, tokenizer = oracle(on_hub("google-t5/t5-small"))
    text = "The <extra_id_0> walks in <extra_id_1> park"
    generated = tokenizer.decode(model.generate(torch.tensor([tokenizer(text).input_ids]), max_new_tokens=12)[0])
    expected = [part.partition(">")[2].strip() for part in generated.split("<extra_id_")[1:3]]
    ours = mlm_tpu.load_model("google-t5/t5-small").fill("The [MASK] walks in [MASK] park", 1)
    assert [candidates[0]["text"] for candidates in ours] == expected


@pytest.mark.slow
def test_esm2_embeds_and_scores_yeast_proteins_as_pytorch_does():
    proteins = [str(entry.seq) for entry in SeqIO.parse(shared_data("protein/yeast.fasta"), "fasta")]
    ours, theirs = mlm_tpu.load_model(on_hub("facebook/esm2_t6_8M_UR50D")), oracle("facebook/esm2_t6_8M_UR50D")
    some, short = [p for p in proteins if len(p) < 500][:6], [p for p in proteins if 30 < len(p) < 60][:2]
    assert_close(ours.embed(some), [embedding(*theirs, protein).numpy() for protein in some], 1e-4)
    assert_close(ours.score(short), [pseudo_log_likelihood(*theirs, protein) for protein in short], 1e-4)


def test_an_overlong_record_is_refused_until_the_user_chooses(esm):
    with pytest.raises(UserError, match=r"1 record.*62 tokens.*record 2, with 70.\n.*split"):
        esm.embed(["a", "x" * 70])
    head, tail = esm.embed(["x" * 62, "x" * 8])
    assert_close(esm.embed("x" * 70, overlong="truncate")[0], head, 1e-5)
    assert_close(esm.embed("x" * 70, overlong="split")[0], (62 * head + 8 * tail) / 70, 1e-5)
    [joined] = esm.embed("x" * 62 + "z" * 8, overlong="split", pooling="none")
    assert_close(joined, np.concatenate(esm.embed(["x" * 62, "z" * 8], pooling="none")), 1e-5)


def test_the_commands_keep_every_row_with_its_id(folders, esm, command, tmp_path):
    file = write_lines(tmp_path / "a.fasta", [">long one", "MKVLA" * 9, ">empty", ">short", "MK"])
    lines = [json.loads(line) for line in command("score", folders["esm"], file).out.splitlines()]
    assert [line["id"] for line in lines] == ["long", "empty", "short"]
    assert [line["score"] for line in lines[1:]] == [None, pytest.approx(esm.score("MK")[0])]
    table = write_lines(tmp_path / "a.csv", ["sequence", "MK", '""', "MK"])
    assert command("score", folders["esm"], table).out.splitlines()[1] == '{"id": "3", "score": null}'
    assert "embeddings of 3 row(s) are in" in command("embed", folders["esm"], file, "-o", tmp_path / "a.npz").err
    stored = np.load(tmp_path / "a.npz")
    assert stored["ids"].tolist() == ["long", "empty", "short"]
    np.testing.assert_allclose(stored["embeddings"], esm.embed(["MKVLA" * 9, "", "MK"]), atol=1e-5)
    assert "exists" in command("embed", folders["esm"], file, "-o", tmp_path / "a.npz", status=2).err
    assert "Write <mask> where" in command("fill", folders["esm"], "No mask.", status=2).err
    assert "needs a masked LM" in command("score", folders["t5 1.1"], file, status=2).err
    assert command("fill", folders["t5 1.1"], "The <mask> fox", "--top-k", 2).out.count("%  ") == 2
