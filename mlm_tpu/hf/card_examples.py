"""The usage example of a model card, as Python source."""

from mlm_tpu.architectures import TaskName
from mlm_tpu.hf.export_options import ExportOptions
from mlm_tpu.models.spec import HeadSpec, ModelSpec
from mlm_tpu.tasks.ul2 import MODE_TOKENS
from mlm_tpu.tokenization.tokenizer import Tokenizer

_THIS_FOLDER = "path/to/this/folder"
_AUTO_CLASSES: dict[TaskName, str] = {
    "masked_lm": "AutoModelForMaskedLM",
    "span_corruption": "AutoModelForSeq2SeqLM",
    "replaced_token_detection": "AutoModelForPreTraining",
    "classification": "AutoModelForSequenceClassification",
    "regression": "AutoModelForSequenceClassification",
    "tagging": "AutoModelForTokenClassification",
    "text_to_text": "AutoModelForSeq2SeqLM",
}


def transformers_example(
    spec: ModelSpec, tokenizer: Tokenizer, options: ExportOptions, *, is_ul2: bool, subfolder: str | None
) -> str:
    assert spec.task, "a bare backbone is never exported"
    location = f'"{options.repository or _THIS_FOLDER}"'
    if options.repository and subfolder:
        location += f', subfolder="{subfolder}"'
    dtype = "" if options.dtype == "float32" else f', dtype="{options.dtype}"'  # Transformers 4 ignores config.json's.
    auto_class = _AUTO_CLASSES[spec.task]
    uses_pipeline = spec.task != "replaced_token_detection" and not spec.traits.has_decoder
    lines = [
        f"from transformers import {auto_class}, AutoTokenizer{', pipeline' if uses_pipeline else ''}",
        "",
        f"tokenizer = AutoTokenizer.from_pretrained({location})",
        f"model = {auto_class}.from_pretrained({location}{dtype})",
        "",
        *(_generation(spec, tokenizer, is_ul2=is_ul2) if spec.traits.has_decoder else _prediction(spec, tokenizer)),
    ]
    return "\n".join(lines)


def sentence_transformers_example(tokenizer: Tokenizer, options: ExportOptions) -> str:
    lines = [
        "from sentence_transformers import SentenceTransformer",
        "",
        f'model = SentenceTransformer("{options.repository or _THIS_FOLDER}")',
        f'embeddings = model.encode(["{_sample(tokenizer)}", "{_other_sample(tokenizer)}"])',
        "print(model.similarity(embeddings, embeddings))",
    ]
    return "\n".join(lines)


def own_block_example(tokenizer: Tokenizer) -> str:
    lines = [
        "import mlm_tpu",
        "",
        'model = mlm_tpu.load_model("path/to/the/run")',
        f'print(model.embed(["{_sample(tokenizer)}"]))',
    ]
    return "\n".join(lines)


def _prediction(spec: ModelSpec, tokenizer: Tokenizer) -> list[str]:
    text = f'"{_sample(tokenizer)}"'
    if spec.task == "replaced_token_detection":
        return [f'inputs = tokenizer({text}, return_tensors="pt")', "print(model(**inputs).logits > 0)"]
    if spec.task == "masked_lm":
        masked = _sample(tokenizer, mask="{tokenizer.mask_token}")
        return ['fill = pipeline("fill-mask", model=model, tokenizer=tokenizer)', f'print(fill(f"{masked}"))']
    if spec.task == "tagging":
        aggregation = "" if tokenizer.residues or spec.arch == "esm" else ', aggregation_strategy="first"'
        return [
            f'tag = pipeline("token-classification", model=model, tokenizer=tokenizer{aggregation})',
            f"print(tag({text}))",
        ]
    if isinstance(spec.head, HeadSpec) and spec.head.takes_pairs:
        text = f'{{"text": {text}, "text_pair": "{_other_sample(tokenizer)}"}}'
    return [
        'predict = pipeline("text-classification", model=model, tokenizer=tokenizer)',
        f"print(predict({text}, top_k=None))",
    ]


def _generation(spec: ModelSpec, tokenizer: Tokenizer, *, is_ul2: bool) -> list[str]:
    # In Transformers 5, the cache has only as many layers as the encoder.
    cache = ", use_cache=False" if spec.decoder_layers > spec.layers else ""
    if isinstance(spec.head, HeadSpec):
        prefix = "model.config.prefix + " if spec.head.source_prefix else ""
        return [
            f'inputs = tokenizer({prefix}"{_sample(tokenizer)}", return_tensors="pt")',
            f"print(tokenizer.decode(model.generate(**inputs{cache})[0], skip_special_tokens=True))",
        ]
    mode = f"{MODE_TOKENS[0]} " if is_ul2 else ""
    return [
        f'inputs = tokenizer("{mode}{_sample(tokenizer, mask="<extra_id_0>")}", return_tensors="pt")',
        f"print(tokenizer.decode(model.generate(**inputs, max_new_tokens=16{cache})[0]))",
    ]


def _sample(tokenizer: Tokenizer, mask: str | None = None) -> str:
    """A sentence, or a sequence for a model of proteins or DNA. `mask` replaces one word or residue."""
    if tokenizer.residues:  # These letters are amino acids as well as bases.
        return f"GATT{mask or 'A'}CAGT"
    return f"Paris is the {mask or 'capital'} of France."


def _other_sample(tokenizer: Tokenizer) -> str:
    return "CATGGTACA" if tokenizer.residues else "The Seine flows through Paris."
