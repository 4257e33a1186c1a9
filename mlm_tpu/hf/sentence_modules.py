"""The files with which Sentence Transformers gives an export's embeddings as `embed` does.

Its mean includes special tokens, and ours does not. Its stock module `WordWeights` closes that gap: `Pooling` then
takes a weighted mean, and we give the template's tokens the weight 0.
"""

from pathlib import Path
from typing import Any

from mlm_tpu import storage
from mlm_tpu.errors import UserError
from mlm_tpu.hf.export_options import SentencePooling
from mlm_tpu.hf.tokenizer_files import adds_prefix_space
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tokenization.tokenizer import Tokenizer

_PACKAGE = "sentence_transformers.models"  # Older releases know only this name, and newer ones still read it.
_LENGTH_WITHOUT_LIMIT = 4096  # for relative positions, as in `embed`


def require_same_embeddings(spec: ModelSpec, tokenizer: Tokenizer, pooling: SentencePooling) -> None:
    """Refuse a model for which Sentence Transformers cannot give the vectors of `embed`."""
    if spec.block:
        raise UserError(
            f"The model's layers are your own class, {spec.block.name}, which Sentence Transformers cannot load.\n"
            "Leave out --sentence-transformers. For embeddings, use `mlm-tpu embed` on the run."
        )
    if adds_prefix_space(tokenizer, spec):
        raise UserError(
            "This tagger's exported tokenizer puts a space before each text, so Sentence Transformers would not give "
            "the run's embeddings.\nLeave out --sentence-transformers, or export the model that it was fine-tuned from."
        )
    prefix, _ = tokenizer.template_ids
    if pooling == "cls" and not prefix:
        raise UserError("This model's tokenizer puts no token such as [CLS] before a text.\nSet --pooling to mean.")


def write_sentence_modules(folder: Path, spec: ModelSpec, tokenizer: Tokenizer, pooling: SentencePooling) -> None:
    configs = {"WordWeights": _word_weights(spec, tokenizer)} if pooling == "mean" else {}
    configs["Pooling"] = {
        "word_embedding_dimension": spec.width,
        "pooling_mode_cls_token": pooling == "cls",
        "pooling_mode_mean_tokens": pooling == "mean",
    }

    modules = [{"idx": 0, "name": "0", "path": "", "type": f"{_PACKAGE}.Transformer"}]
    for index, (class_name, config) in enumerate(configs.items(), 1):
        path = f"{index}_{class_name}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": f"{_PACKAGE}.{class_name}"})
        storage.write_json(folder / path / "config.json", config)
    storage.write_json(folder / "modules.json", modules)
    max_length = spec.max_length or _LENGTH_WITHOUT_LIMIT
    storage.write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_length, "do_lower_case": False})


def _word_weights(spec: ModelSpec, tokenizer: Tokenizer) -> dict[str, Any]:
    """Tokens are listed by id, since the module ignores case: a text's "<S>" would get the weight of "<s>"."""
    prefix, suffix = tokenizer.template_ids
    return {
        "vocab": [str(token_id) for token_id in range(spec.vocab_size)],
        "word_weights": {str(token_id): 0 for token_id in prefix + suffix},
        "unknown_word_weight": 1,
    }
