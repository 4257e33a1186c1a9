"""The fine-tuned heads and their exports, against Transformers' classes in PyTorch."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers as tokenizers_library
import torch
import transformers
import yaml
from flax import nnx
from huggingface_hub import ModelCard

from mlm_tpu.config.schema import ModelConfig
from mlm_tpu.hf.configs import to_hf_config
from mlm_tpu.hf.converting import from_hf, to_hf
from mlm_tpu.hf.pretrained import open_pretrained
from mlm_tpu.models import prng
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.heads.classifier import ClassifierHead
from mlm_tpu.models.layers import LayerFactory
from mlm_tpu.models.network import Network
from mlm_tpu.models.spec import HeadSpec, ModelSpec
from mlm_tpu.tasks.words import encode_words
from mlm_tpu.tokenization.loading import load_tokenizer
from mlm_tpu.training.step import make_gradient_fn
from tests.hf import heads
from tests.hf.heads import HEADS, TEXT_TO_TEXT, with_head
from tests.hf.models import export
from tests.support import assert_close, on_hub

ENCODERS = ["bert", "roberta", "modernbert", "megatron-bert", "esm"]
# The three heads that label a whole example differ only in their loss.
NETWORKS = [
    *((name, head, {}) for name in ENCODERS for head in ("classes", "tags")),
    ("modernbert", "regression", {"pooling": "mean"}),
    ("modernbert", "tags", {"pooling": "mean"}),
    ("roberta", "multi-label", {"model_type": "xlm-roberta", "tied": False}),
]
ONE_OF_EACH = [
    ("bert", "classes", {}),
    ("roberta", "multi-label", {}),
    ("modernbert", "regression", {"pooling": "mean"}),
    ("esm", "tags", {}),
]
TEXT = "The restless otter follows a comet."


def exported(name, head, tokenizers, folder, **spec_changes):
    network, weights, tokenizer = with_head(name, tokenizers, head=head, **spec_changes)
    return network, weights, tokenizer, export(folder / "hf", network.spec, weights, tokenizer)


@pytest.mark.parametrize(("name", "head_name", "changes"), NETWORKS)
def test_a_packed_example_has_the_logits_that_pytorch_gives_it_alone(name, head_name, changes, tokenizers, tmp_path):
    head = HEADS[head_name]
    network, weights, tokenizer, folder = exported(name, head, tokenizers, tmp_path, **changes)
    model = heads.load(folder, head)
    assert model.config.architectures == [type(model).__name__]
    assert model.num_parameters() - _contact_head_size(network.spec) == network.count_parameters()
    heads.assert_same_logits(network, weights, model, heads.packed_batch(tokenizer, head))

    again = open_pretrained(str(folder))
    assert again.spec == network.spec
    for weight, values in from_hf(network, again.read_tensor).items():
        rows = network.unpadded_shape(weight)[0]
        np.testing.assert_array_equal(values[:rows], weights[weight][:rows])


def _contact_head_size(spec):
    return spec.layers * spec.heads + 1 if spec.arch == "esm" else 0


@pytest.mark.slow
@pytest.mark.parametrize(("name", "head_name", "changes"), ONE_OF_EACH)
def test_loss_gradients_and_predictions_are_pytorchs(name, head_name, changes, tokenizers, tmp_path):
    head = HEADS[head_name]
    network, weights, tokenizer, folder = exported(name, head, tokenizers, tmp_path, **changes)
    model = heads.load(folder, head)
    batch = heads.packed_batch(tokenizer, head)
    is_target = batch["target_segment_ids"] > 0
    expected = sum(loss for _, loss in heads.one_by_one(model, head, batch)) / is_target.sum()
    expected.backward()

    one_microbatch = {key: array[None] for key, array in batch.items()}
    losses, gradients = jax.jit(make_gradient_fn(network))(weights, one_microbatch, prng.key(0))
    assert_close(losses["loss"], expected.item(), 1e-4)
    ours = to_hf(network, gradients)
    theirs = {key: weight.grad for key, weight in model.named_parameters() if weight.grad is not None}
    floor = 1e-3 * max(gradient.abs().max().item() for gradient in theirs.values())  # A key's bias has only rounding.
    for key, gradient in theirs.items():
        assert_close(ours[key], gradient, scale=max(gradient.abs().max().item(), floor), name=key)

    sums, predictions = jax.jit(lambda weights: network.objective.evaluate(network.model(weights), batch, 1))(weights)
    scores = network.objective.scores({key: float(value) for key, value in sums.items()})
    assert scores == {"loss": pytest.approx(expected.item(), rel=1e-4), "targets": is_target.sum()}
    logits = heads.their_logits(model, head, batch)
    wanted = {"multi-label": 1 / (1 + np.exp(-logits)), "regression": logits[:, 0]}.get(head_name, logits.argmax(-1))
    assert_close(np.asarray(predictions)[is_target], wanted)


class _Halving(Dropout):
    def __call__(self, x):
        return x / 2


class _GivenStates:
    def __init__(self, hidden):
        self._hidden = hidden

    def encode(self, batch, dropout):
        return self._hidden


@pytest.mark.parametrize("head_name", ["classes", "tags"])
@pytest.mark.parametrize("name", ENCODERS)
def test_a_heads_dropout_is_where_transformers_has_it(name, head_name, tokenizers):
    """Both sides halve their input where they would drop some of it."""
    head = HEADS[head_name]
    network, weights, tokenizer = with_head(name, tokenizers, head=head)
    model = _new_pytorch_model(network.spec, tokenizer).eval()
    model.load_state_dict({key: torch.tensor(array) for key, array in to_hf(network, weights).items()}, strict=False)
    for key, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout) and not key.startswith(f"{model.base_model_prefix}."):
            assert module.p == 0.25
            module.register_forward_hook(lambda _, __, output: output / 2)
    ids = torch.tensor([[5, 6, 7]])
    with torch.no_grad():
        hidden = model.base_model(ids).last_hidden_state.numpy()
        expected = model(ids).logits.reshape(-1, len(head.labels))[0]

    batch = {"target_positions": np.zeros((1, 1), np.int32)}
    assert_close(network.model(weights).head(_GivenStates(hidden), batch, _Halving())[0, 0], expected)


def _new_pytorch_model(spec, tokenizer):
    config = transformers.AutoConfig.for_model(**to_hf_config(spec, tokenizer, ModelConfig(dropout=0.25)))
    return heads.auto_class(spec.head).from_config(config)


@pytest.mark.parametrize("arch", ["bert", "modernbert"])
def test_a_new_head_has_the_scale_that_transformers_gives_it(arch, tokenizers):
    tokenizer = tokenizers[arch]
    spec = ModelSpec.from_config(ModelConfig(arch=arch, layers=2, width=64, heads=2, ffn=8), tokenizer.size, 0, 8)
    network = Network(replace(spec, head=HeadSpec("classification", tuple(map(str, range(64))))))
    head = ClassifierHead(LayerFactory(network.spec, network.compute, nnx.Rngs(prng.key(0))))
    new = {".".join(path): np.asarray(value[...]) for path, value in nnx.to_flat_state(nnx.state(head))}
    assert new.keys() == network.shapes.keys() - network.backbone_names

    torch.manual_seed(0)
    tensors = _new_pytorch_model(network.spec, tokenizer).state_dict()
    theirs = from_hf(network, lambda key, shape: tensors[key].numpy())
    for key, values in new.items():
        # ModernBERT cuts its normal distribution at two standard deviations, which takes 12% off.
        assert np.linalg.norm(values) == pytest.approx(np.linalg.norm(theirs[key]), rel=0.2), key


@pytest.mark.parametrize("head", [*HEADS.values(), HeadSpec("classification", ("toxic",), multi_label=True)])
def test_a_pipeline_gives_the_labels_by_name_with_the_right_kind_of_score(head, tokenizers, tmp_path):
    *_, tokenizer, folder = exported("bert", head, tokenizers, tmp_path)
    assert open_pretrained(str(folder)).spec.head == head
    with torch.no_grad():
        logits = heads.load(folder, head)(torch.tensor([tokenizer.backend.encode(TEXT).ids])).logits[0]
    pipeline_tag = yaml.safe_load((folder / "README.md").read_text().split("---")[1])["pipeline_tag"]
    pipeline = transformers.pipeline(pipeline_tag, str(folder), device="cpu")

    if head.task == "tagging":
        tags = [token["entity"] for token in pipeline(TEXT, ignore_labels=[])]
        assert tags == [head.labels[number] for number in logits[1:-1].argmax(-1)]
        return
    scores = logits if head.task == "regression" else logits.sigmoid() if head.multi_label else logits.softmax(-1)
    found = {answer["label"]: answer["score"] for answer in pipeline(TEXT, top_k=None)}
    assert found == pytest.approx(dict(zip(head.labels, scores.tolist(), strict=True)), abs=1e-5)


def test_a_fine_tuned_t5_keeps_its_prefix_and_generation_settings(tokenizers, tmp_path):
    loaded = {"task_specific_params": {"summarization": {"prefix": "summarize: "}}, "our_own_note": 1}
    network, *_, folder = exported("t5 1.1", TEXT_TO_TEXT, tokenizers, tmp_path, hf_config=loaded)
    model = heads.load(folder, TEXT_TO_TEXT)
    assert (model.config.prefix, model.config.our_own_note) == ("retell: ", 1)
    assert "task_specific_params" not in (folder / "config.json").read_text()
    assert (model.generation_config.max_new_tokens, model.generation_config.num_beams) == (7, 3)
    assert model.generate(torch.tensor([[5, 6, 1]]), min_new_tokens=7).shape == (1, 8)
    assert open_pretrained(str(folder)).spec == network.spec
    scores = network.objective.scores({"loss": 6, "correct": 1, "targets": 4})
    assert scores == {"loss": 1.5, "token_accuracy": 0.25, "targets": 4}


@pytest.mark.parametrize(
    ("name", "old_head", "new_head"),
    [("bert", HEADS["multi-label"], HEADS["tags"]), ("t5 1.0", TEXT_TO_TEXT, "pretraining")],
)
def test_an_export_says_nothing_of_the_head_that_the_model_was_loaded_with(
    name, old_head, new_head, tokenizers, tmp_path
):
    *_, old = exported(name, old_head, tokenizers, tmp_path / "old")
    loaded = open_pretrained(str(old)).spec.hf_config
    *_, changed = exported(name, new_head, tokenizers, tmp_path / "changed", hf_config=loaded)
    *_, fresh = exported(name, new_head, tokenizers, tmp_path / "fresh")
    assert json.loads((changed / "config.json").read_text()) == json.loads((fresh / "config.json").read_text())


def test_the_card_has_every_score_and_no_label_can_break_it(tokenizers, tmp_path):
    labels = ("a {b}", "```\n---\n# <script>", "é")
    network, weights, tokenizer = with_head("bert", tokenizers, head=HeadSpec("classification", labels))
    scores = {"loss": 0.5, "f1": 0.25, "targets": 1200, "mcc": None, "loss/private.txt": 1.0}
    folder = export(tmp_path / "hf", network.spec, weights, tokenizer, scores)
    lines = ModelCard.load(folder / "README.md").text.splitlines()
    rows = [line for line in lines if line.startswith("| ")][1:]
    assert rows == ["| loss | 0.5000 |", "| f1 | 0.2500 |"]
    assert [tuple(json.loads(line)) for line in lines if line.startswith("    ")] == [labels]


def _with_splitter(tokenizer):
    """As in newer byte-level tokenizers, a pattern of its own splits the text first."""
    backend = tokenizers_library.Tokenizer.from_str(tokenizer.backend.to_str())
    steps = tokenizers_library.pre_tokenizers
    split = steps.Split(tokenizers_library.Regex(r" ?\w+| ?[^\s\w]+"), "isolated")
    backend.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    return replace(tokenizer, backend=backend)


@pytest.mark.parametrize(("name", "splits"), [("roberta", False), ("modernbert", False), ("roberta", True)])
def test_a_byte_level_taggers_export_encodes_words_as_training_does(name, splits, tokenizers, tmp_path):
    network, weights, tokenizer = with_head(name, tokenizers, head=HEADS["tags"])
    tokenizer = _with_splitter(tokenizer) if splits else tokenizer
    folder = export(tmp_path / "hf", network.spec, weights, tokenizer)
    expected = encode_words(tokenizer, [TEXT.split()], 64).texts.input_ids.tolist()
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert theirs(TEXT.split(), is_split_into_words=True).input_ids == expected
    assert theirs(TEXT).input_ids == expected
    assert theirs(TEXT, return_offsets_mapping=True).offset_mapping[1][0] == 0
    assert encode_words(load_tokenizer(str(folder)), [TEXT.split()], 64).texts.input_ids.tolist() == expected


@pytest.mark.parametrize("name", ["bert", "roberta", "modernbert", "esm"])
def test_a_classifiers_export_encodes_a_pair_as_training_does(name, tokenizers, tmp_path):
    *_, tokenizer, folder = exported(name, HEADS["classes"], tokenizers, tmp_path)
    expected = tokenizer.backend.encode("a fox.", TEXT)
    found = transformers.AutoTokenizer.from_pretrained(folder)("a fox.", TEXT)
    assert found.input_ids == expected.ids
    assert found.get("token_type_ids") == (expected.type_ids if name == "bert" else None)


IN_TRANSFORMERS_4 = """
import json, sys
sys.modules["kernels"] = None  # They are built for a newer Hub client than Transformers 4 takes.
import transformers as t
assert t.__version__.startswith("4.")
text, exports = json.load(sys.stdin)
for folder, loader, task, options in exports:
    _, report = getattr(t, loader).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    answers = t.pipeline(task, folder, device="cpu")(text, **options)
    print(json.dumps(answers, default=lambda number: number.tolist()))
"""


@pytest.mark.slow
def test_the_pipelines_of_transformers_4_answer_as_those_of_5(tokenizers, tmp_path):
    older = Path(sys.prefix) / "transformers4"
    if not older.exists():
        pytest.skip("needs Transformers 4, which `make test` installs")
    exports = []
    expected = []
    for number, (name, head_name, changes) in enumerate([*ONE_OF_EACH, ("modernbert", "tags", {})]):
        head = HEADS[head_name]
        *_, folder = exported(name, head, tokenizers, tmp_path / str(number), **changes)
        is_tagger = head.task == "tagging"
        task = "token-classification" if is_tagger else "text-classification"
        options = {"ignore_labels": []} if is_tagger else {"top_k": None}
        exports.append([str(folder), heads.auto_class(head).__name__, task, options])
        answers = transformers.pipeline(task, str(folder), device="cpu")(TEXT, **options)
        expected.append([answer | {"score": pytest.approx(answer["score"], abs=1e-4)} for answer in answers])

    *_, tokenizer, folder = exported("t5 1.0", TEXT_TO_TEXT, tokenizers, tmp_path / "t5")
    # That pipeline has a length and a number of beams of its own, which overrule the model's.
    options = {"return_tensors": True, "max_new_tokens": 7, "num_beams": 3}
    exports.append([str(folder), "AutoModelForSeq2SeqLM", "text2text-generation", options])
    ids = torch.tensor([tokenizer.backend.encode(TEXT_TO_TEXT.source_prefix + TEXT).ids])
    generated = heads.load(folder, TEXT_TO_TEXT).generate(ids)[0].tolist()
    expected.append([{"generated_token_ids": generated}])

    done = subprocess.run(
        [sys.executable, "-c", IN_TRANSFORMERS_4],
        input=json.dumps([TEXT, exports]),
        env=os.environ | {"PYTHONPATH": str(older)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert list(map(json.loads, done.stdout.splitlines())) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "first_labels"),
    [
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "regression", ("LABEL_0",)),
        ("dslim/bert-base-NER", "tagging", ("O", "B-MISC")),
    ],
)
def test_a_published_fine_tuned_model_gives_pytorchs_logits(name, task, first_labels):
    loaded = open_pretrained(on_hub(name))
    head = loaded.spec.head
    assert (head.task, head.labels[:2]) == (task, first_labels)
    network = Network(loaded.spec)
    weights = from_hf(network, loaded.read_tensor)
    tokenizer = load_tokenizer(name)
    batch = heads.packed_batch(tokenizer, head)
    original = heads.auto_class(head).from_pretrained(name).eval()
    heads.assert_same_logits(network, weights, original, batch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_a_published_bare_backbone_gives_pytorchs_states(name):
    loaded = open_pretrained(on_hub(name))
    network = Network(loaded.spec)
    assert loaded.spec.head == "none"
    assert network.backbone_names == network.shapes.keys()
    ids = np.array([load_tokenizer(name).backend.encode(TEXT).ids])
    batch = {"input_ids": ids, "segment_ids": np.ones_like(ids), "positions": np.arange(ids.size)[None]}
    encode = jax.jit(lambda weights: network.model(weights).backbone.encode(batch, Dropout()))
    expected = transformers.AutoModel.from_pretrained(name)(torch.tensor(ids)).last_hidden_state.detach()
    assert_close(encode(from_hf(network, loaded.read_tensor)), expected)
