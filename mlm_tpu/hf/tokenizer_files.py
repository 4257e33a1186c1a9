"""Writing an export's tokenizer, for `AutoTokenizer` and for named classes such as `BertTokenizer`.

A named class ignores most of tokenizer.json. It rebuilds the pipeline from tokenizer_config.json, with its own default
for any setting that is missing. The slow classes of Transformers 4, and ESM's, also need the vocabulary's own files.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers, processors

from mlm_tpu import storage
from mlm_tpu.config.schema import Config
from mlm_tpu.hf.private_fields import without_private_fields, without_training_files
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tokenization.masks import with_typed_masks
from mlm_tpu.tokenization.tokenizer import GENERIC_CLASS, Tokenizer


def write_tokenizer(folder: Path, tokenizer: Tokenizer, spec: ModelSpec, config: Config) -> None:
    if adds_prefix_space(tokenizer, spec):
        tokenizer = _with_prefix_space(tokenizer)
    tokenizer = with_typed_masks(tokenizer)
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    settings = tokenizer.generic_config() | _original_settings(tokenizer) | _added_token_settings(tokenizer)
    settings["model_max_length"] = _max_length(tokenizer, spec, config)
    settings["model_input_names"] = [
        "input_ids",
        *(["token_type_ids"] if spec.token_types > 1 else []),
        "attention_mask",
    ]

    if settings["tokenizer_class"] == "EsmTokenizer" and settings.get("sep_token") == settings.get("eos_token"):
        settings.pop("sep_token", None)  # The loader added it.

    model = tokenizer.definition["model"]
    if model["type"] == "WordPiece":
        settings |= _adapt_to_bert_class(backend)
    if _is_byte_level_bpe(tokenizer):
        _write_vocab_json(folder, model)
        if _suits_roberta_class(tokenizer, spec, config):
            settings |= _adapt_to_roberta_class(backend)
    elif tokenizer.origin.sentencepiece_name:
        sentencepiece_model = without_training_files(tokenizer.origin.sentencepiece_model)
        storage.write_bytes(folder / tokenizer.origin.sentencepiece_name, sentencepiece_model)
    elif model["type"] in ("WordPiece", "WordLevel") or (model["type"] == "BPE" and not model["merges"]):
        _write_vocab_txt(folder, model["vocab"])

    storage.write_text(folder / "tokenizer.json", backend.to_str())
    storage.write_json(folder / "tokenizer_config.json", settings)


def adds_prefix_space(tokenizer: Tokenizer, spec: ModelSpec) -> bool:
    """Whether the export puts a space before each text, as tagging does in training."""
    return spec.task == "tagging" and tokenizer.is_byte_level


def with_exported_template(tokenizer: Tokenizer, spec: ModelSpec, config: Config) -> Tokenizer:
    """A run's tokenizer, with the special tokens that its export puts around a pair."""
    if not _suits_roberta_class(tokenizer, spec, config):
        return tokenizer
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    _adapt_to_roberta_class(backend)
    return replace(tokenizer, backend=backend)


def _with_prefix_space(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that puts a space before a text, and before each word of a list, as tagging does in training."""
    definition = json.loads(tokenizer.backend.to_str())
    if definition["pre_tokenizer"]["type"] == "ByteLevel":
        definition["pre_tokenizer"]["add_prefix_space"] = True
    else:  # After another splitter, that flag would put a space before every piece.
        strip = {"type": "Strip", "strip_left": True, "strip_right": False}
        steps = [definition["normalizer"], strip, {"type": "Prepend", "prepend": " "}]
        definition["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}

    post_processor = definition["post_processor"] or {}
    for step in post_processor.get("processors", [post_processor]):
        if "add_prefix_space" in step:  # Otherwise it trims the first letter from the first token's offsets.
            step["add_prefix_space"] = True
    return replace(tokenizer, backend=tokenizers.Tokenizer.from_str(json.dumps(definition)))


def _original_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    """Those of its source, but for the ones that the tokenizer now decides, and for paths and secrets."""
    decided = {*tokenizer.special_tokens_map, *tokenizer.generic_config().keys() & {"add_prefix_space"}}
    settings = without_private_fields(tokenizer.origin.settings)
    return {key: value for key, value in settings.items() if key not in decided}


def _added_token_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    added_tokens = {
        str(token["id"]): {name: value for name, value in token.items() if name != "id"}
        for token in tokenizer.definition["added_tokens"]
    }
    settings: dict[str, Any] = {"added_tokens_decoder": added_tokens}

    # T5's classes add 100 sentinels unless they are told how many there are. mT5's are ordinary pieces.
    registered = {token["content"] for token in added_tokens.values()}
    sentinels = [token for token in map(tokenizer.backend.id_to_token, tokenizer.sentinels) if token in registered]
    if sentinels:
        others = tokenizer.origin.settings.get("additional_special_tokens", [])
        settings["additional_special_tokens"] = list(dict.fromkeys([*others, *sentinels]))
        settings["extra_ids"] = len(sentinels)
    return settings


def _max_length(tokenizer: Tokenizer, spec: ModelSpec, config: Config) -> int:
    """Where `truncation=True` cuts: as for the loaded model, unless it has since been trained on longer rows."""
    original = tokenizer.origin.settings.get("model_max_length")
    if not config.model.init_from or not original:
        return spec.max_length or config.batch.max_length
    length = max(int(original), config.batch.max_length)
    return min(length, spec.max_length) if spec.max_length else length


def _adapt_to_bert_class(backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """The settings from which `BertTokenizer` rebuilds this normalizer."""
    normalizer = backend.normalizer
    if normalizer is None or isinstance(normalizer, normalizers.Lowercase):
        # The same thing, in the one form that Transformers 4's BertTokenizerFast can read.
        normalizer = normalizers.BertNormalizer(
            clean_text=False, handle_chinese_chars=False, strip_accents=False, lowercase=normalizer is not None
        )
        backend.normalizer = normalizer
    if isinstance(normalizer, normalizers.BertNormalizer):
        return {
            "do_lower_case": normalizer.lowercase,
            "strip_accents": normalizer.strip_accents,
            "tokenize_chinese_chars": normalizer.handle_chinese_chars,
        }
    return {
        "do_lower_case": "A" not in normalizer.normalize_str("A"),
        "strip_accents": "e" in normalizer.normalize_str("é") and "\u0301" not in normalizer.normalize_str("é"),
        "tokenize_chinese_chars": " 中 " in normalizer.normalize_str("a中b"),
    }


def _is_byte_level_bpe(tokenizer: Tokenizer) -> bool:
    definition = tokenizer.definition
    return definition["model"]["type"] == "BPE" and '"ByteLevel"' in json.dumps(definition["pre_tokenizer"])


def _suits_roberta_class(tokenizer: Tokenizer, spec: ModelSpec, config: Config) -> bool:
    """Whether `RobertaTokenizer` rebuilds this byte-level pipeline as it is.

    Then the export names that class, since Transformers 5's generic one ignores `add_prefix_space=True`.
    """
    settings = tokenizer.generic_config() | _original_settings(tokenizer)
    if settings["tokenizer_class"] != GENERIC_CLASS or not _is_byte_level_bpe(tokenizer):
        return False
    definition = tokenizer.definition
    model_options = ("unk_token", "continuing_subword_prefix", "end_of_word_suffix", "dropout", "ignore_merges")
    is_plain = (
        definition["normalizer"] is None
        and definition["pre_tokenizer"].get("use_regex")
        and not any(definition["model"].get(option) for option in model_options)
    )
    tokens = tokenizer.special_tokens_map
    has_its_tokens = (tokens.get("cls_token"), tokens.get("sep_token")) == ("<s>", "</s>") and "unk_token" in tokens
    # A template that the user gave is kept. Training never saw a pair, so ours can give way to RoBERTa's.
    is_roberta_template = isinstance(tokenizer.backend.post_processor, processors.RobertaProcessing)
    is_trained_here = not config.tokenizer.source and not config.model.init_from
    has_its_template = is_roberta_template or (is_trained_here and spec.token_types <= 1)
    return bool(is_plain and has_its_tokens and has_its_template and "mask_token" in tokens and "pad_token" in tokens)


def _adapt_to_roberta_class(backend: tokenizers.Tokenizer) -> dict[str, Any]:
    if not isinstance(backend.post_processor, processors.RobertaProcessing):
        vocabulary = backend.get_vocab()
        sep = ("</s>", vocabulary["</s>"])
        cls = ("<s>", vocabulary["<s>"])
        adds_space = backend.pre_tokenizer.add_prefix_space
        backend.post_processor = processors.RobertaProcessing(sep, cls, add_prefix_space=adds_space)
    return {"tokenizer_class": "RobertaTokenizer"}


def _write_vocab_txt(folder: Path, vocabulary: dict[str, int]) -> None:
    tokens = {token_id: token for token, token_id in vocabulary.items()}
    # A line's number is its id, so one must stand in for a gap, and for a token that no line can hold.
    lines = []
    for token_id in range(max(tokens) + 1):
        token = tokens.get(token_id, "")
        lines.append(token if token.strip() and token.splitlines() == [token] else f"[blank{token_id}]")
    storage.write_text(folder / "vocab.txt", "".join(f"{line}\n" for line in lines))


def _write_vocab_json(folder: Path, model: dict[str, Any]) -> None:
    storage.write_json(folder / "vocab.json", model["vocab"])
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    storage.write_text(folder / "merges.txt", f"#version: 0.2\n{merges}")
