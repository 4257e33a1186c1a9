"""Which weights a run takes from `model.init_from`, for each head that the two may have."""

from dataclasses import replace

import numpy as np
import pytest
import transformers

from mlm_tpu import UserError
from mlm_tpu.commands.stages.inputs import read_inputs
from mlm_tpu.commands.stages.model import new_model_spec
from mlm_tpu.commands.stages.weights import check_initial_weights, load_initial_weights
from mlm_tpu.hf.converting import to_hf
from mlm_tpu.models.network import Network
from mlm_tpu.models.spec import HeadSpec
from tests.hf import heads
from tests.hf.heads import HEADS, TEXT_TO_TEXT, with_head
from tests.hf.models import export
from tests.support import tiny

CLASSES = HEADS["classes"]
UNNAMED = HeadSpec("classification", ("LABEL_0", "LABEL_1", "LABEL_2"))


def inputs_and_spec(folder, corpus, head, *overrides):
    inputs = read_inputs(tiny(corpus, folder.parent / "run", f"model.init_from={folder}", *overrides))
    spec = new_model_spec(inputs.config.model, inputs.pretrained.spec, inputs.tokenizer, 64)
    assert spec.head == "pretraining"
    return inputs, replace(spec, head=head)


def saved(name, head, tokenizers, folder):
    """Our export. A bare backbone is cut from one by Transformers."""
    network, weights, tokenizer = with_head(name, tokenizers, head=CLASSES if head == "none" else head)
    export(folder, network.spec, weights, tokenizer)
    if head == "none":
        heads.load(folder, CLASSES).base_model.save_pretrained(folder)
    return weights


@pytest.mark.parametrize(
    ("name", "loaded", "wanted", "new_layers"),
    [
        ("bert", "pretraining", CLASSES, ["classifier", "pooler"]),
        ("bert", "none", CLASSES, ["classifier"]),
        ("bert", "none", "none", []),
        ("bert", CLASSES, CLASSES, []),
        ("bert", UNNAMED, CLASSES, ["classifier"]),
        ("bert", UNNAMED, HeadSpec("classification", ("a", "b")), ["classifier"]),
        ("bert", CLASSES, replace(CLASSES, labels=CLASSES.labels[::-1]), ["classifier"]),
        ("bert", CLASSES, replace(CLASSES, multi_label=True), ["classifier"]),
        ("bert", CLASSES, replace(CLASSES, task="tagging"), ["classifier"]),
        ("bert", HEADS["regression"], HeadSpec("regression", ("score",)), []),
        ("roberta", CLASSES, HEADS["regression"], ["classifier"]),
        ("esm", "none", HEADS["tags"], ["classifier"]),
        ("modernbert", "pretraining", HEADS["tags"], ["classifier"]),
        ("modernbert", "none", CLASSES, ["classifier", "head", "head_norm"]),
        ("t5 1.1", TEXT_TO_TEXT, "pretraining", []),
    ],
)
def test_a_run_takes_the_backbone_and_what_fits_of_the_head(
    name, loaded, wanted, new_layers, tokenizers, corpus, tmp_path, capsys
):
    original = saved(name, loaded, tokenizers, tmp_path / "given")
    inputs, spec = inputs_and_spec(tmp_path / "given", corpus, wanted)
    assert inputs.pretrained.spec.head == loaded
    check_initial_weights(inputs, spec)
    capsys.readouterr()
    weights = load_initial_weights(inputs, spec)

    network = Network(spec)
    assert weights.keys() == {key for key in network.shapes if key.partition(".")[0] not in new_layers}
    for key, values in weights.items():
        rows = network.unpadded_shape(key)[0]
        np.testing.assert_array_equal(values[:rows], original[key][:rows])
    said = "".join(capsys.readouterr())
    assert said.endswith(f": {', '.join(new_layers)}.\n") if new_layers else not said


@pytest.mark.parametrize(("loaded", "message"), [("none", "no head"), (HEADS["tags"], "a tagging head")])
@pytest.mark.parametrize("stage", [check_initial_weights, load_initial_weights])
def test_continued_pretraining_needs_the_pretraining_head(stage, loaded, message, tokenizers, corpus, tmp_path):
    saved("bert", loaded, tokenizers, tmp_path / "given")
    with pytest.raises(UserError, match=f"has {message}, but masked_lm needs its pretraining head"):
        stage(*inputs_and_spec(tmp_path / "given", corpus, "pretraining"))


def test_a_backbone_that_lacks_a_weight_is_refused_under_a_new_head(tokenizers, corpus, tmp_path):
    folder = tmp_path / "given"
    saved("bert", "none", tokenizers, folder)
    transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=2).save_pretrained(folder)
    with pytest.raises(UserError, match=r"has no weight named bert\.encoder\.layer\.1"):
        check_initial_weights(*inputs_and_spec(folder, corpus, CLASSES))


def test_a_classifier_is_kept_when_the_vocabulary_is_resized(tokenizers, corpus, tmp_path):
    original = saved("bert", CLASSES, tokenizers, tmp_path / "given")
    tokenizers["modernbert"].save(tmp_path / "other")
    overrides = (f"tokenizer.source={tmp_path / 'other'}", "model.resize_vocab=true")
    inputs, spec = inputs_and_spec(tmp_path / "given", corpus, CLASSES, *overrides)
    tensors = to_hf(Network(spec), load_initial_weights(inputs, spec))
    assert len(tensors["bert.embeddings.word_embeddings.weight"]) == tokenizers["modernbert"].size
    np.testing.assert_array_equal(tensors["classifier.weight"], original["classifier.kernel"].T)


def test_an_unnamed_classifier_is_kept_once_the_user_names_its_outputs(tokenizers, corpus, tmp_path):
    saved("bert", UNNAMED, tokenizers, tmp_path / "given")
    inputs, spec = inputs_and_spec(
        tmp_path / "given", corpus, CLASSES, "objective={name: classification, labels: [a, b, c]}"
    )
    assert "classifier.kernel" in load_initial_weights(inputs, spec)
