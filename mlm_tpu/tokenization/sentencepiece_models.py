"""SentencePiece models. That library encodes the corpus, and an export gets a pipeline that is converted from it."""

import re
from collections.abc import Collection
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from mlm_tpu.errors import UserError

_SPACE = "▁"
# Any other user-defined symbol stands for text, even one such as <url>.
_SPECIAL_SYMBOL = re.compile(r"<(mask|pad|cls|sep|bos|eos|/?s|extra_id_\d+)>|\[(MASK|PAD|CLS|SEP|UNK)\]")
_Piece = sentencepiece_model_pb2.ModelProto.SentencePiece


def plain_text_processor(model: bytes, special_ids: Collection[int]) -> Any:
    """A `SentencePieceProcessor` that gives no special token for a text that spells one."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(model)
    for token_id, piece in enumerate(proto.pieces):
        if token_id in special_ids and piece.type in (_Piece.NORMAL, _Piece.USER_DEFINED):
            piece.type = _Piece.CONTROL
    return sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())


def convert(model: bytes) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The pipeline and the `special_tokens_map` of a SentencePiece model."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(model)
    trainer_spec = proto.trainer_spec
    if trainer_spec.treat_whitespace_as_suffix or trainer_spec.model_type == trainer_spec.WORD:
        raise UserError(
            "it is a SentencePiece model with model_type=word or treat_whitespace_as_suffix, whose ids no export "
            "would keep.\nUse a unigram, bpe or char model that was trained without treat_whitespace_as_suffix."
        )

    symbols = [piece.piece for piece in proto.pieces if piece.type == _Piece.USER_DEFINED and not _is_special(piece)]
    is_unigram = trainer_spec.model_type == trainer_spec.UNIGRAM
    backend = tokenizers.Tokenizer(_unigram_model(proto) if is_unigram else _bpe_model(proto, bool(symbols)))
    # SentencePiece keeps a user-defined symbol from its normalizer. In a pipeline, only an added token is.
    added_symbols = _changed_by_normalizer(symbols, proto.normalizer_spec)
    backend.normalizer = _normalizer(proto.normalizer_spec, keep_last_space=bool(added_symbols))
    backend.pre_tokenizer = _pre_tokenizer(proto, [] if is_unigram else symbols)
    backend.decoder = _decoder(proto.normalizer_spec)
    backend.add_special_tokens([piece.piece for piece in proto.pieces if _is_special(piece)])
    backend.add_tokens([tokenizers.AddedToken(symbol, normalized=False) for symbol in added_symbols])
    return backend, _special_tokens_map(proto)


def _unigram_model(proto: Any) -> models.Model:
    scored_pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    return models.Unigram(scored_pieces, proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback)


def _bpe_model(proto: Any, has_symbols: bool) -> models.Model:
    """The model for SentencePiece's BPE, and for its character model, which is BPE without merges."""
    vocabulary = {piece.piece: token_id for token_id, piece in enumerate(proto.pieces)}
    return models.BPE(
        vocabulary,
        _bpe_merges(proto, vocabulary),
        unk_token=proto.pieces[proto.trainer_spec.unk_id].piece,
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
        ignore_merges=has_symbols,  # No merge makes a user-defined symbol, so it is looked up whole.
    )


def _bpe_merges(proto: Any, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """Every pair of pieces that makes a learned piece, the best score first.

    SentencePiece stores no merges: it joins whichever neighbours make the piece with the best score.
    """
    learned = [piece for piece in proto.pieces if piece.type == _Piece.NORMAL]
    learned.sort(key=lambda piece: -piece.score)
    merges = []
    for piece in learned:
        text = piece.piece
        for cut in range(1, len(text)):
            left = text[:cut]
            right = text[cut:]
            if left in vocabulary and right in vocabulary:
                merges.append((left, right))
    return merges


def _changed_by_normalizer(symbols: list[str], normalizer_spec: Any) -> list[str]:
    if not normalizer_spec.precompiled_charsmap:
        return []
    normalize = normalizers.Precompiled(normalizer_spec.precompiled_charsmap).normalize_str
    return [symbol for symbol in symbols if _SPACE not in symbol and normalize(symbol) != symbol]


def _normalizer(normalizer_spec: Any, *, keep_last_space: bool) -> normalizers.Normalizer:
    """It runs on each stretch between added tokens, so it cannot tell their neighbours from the ends of the text."""
    steps: list[Any] = []
    if normalizer_spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(normalizer_spec.precompiled_charsmap))
    if normalizer_spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(" +"), " "))
        if not normalizer_spec.add_dummy_prefix:  # Otherwise a leading space stands in for the prefix.
            steps.append(normalizers.Replace(Regex(r"\A "), ""))
        if not keep_last_space:
            steps.append(normalizers.Replace(Regex(r" \z"), ""))
    elif normalizer_spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
    return normalizers.Sequence(steps)


def _pre_tokenizer(proto: Any, isolated_symbols: list[str]) -> pre_tokenizers.PreTokenizer:
    # Encoding word by word is faster, and gives the same ids unless some piece spans a space.
    some_piece_spans_a_space = any(_SPACE in piece.piece[1:] for piece in proto.pieces)
    prepend_scheme = "first" if proto.normalizer_spec.add_dummy_prefix else "never"
    steps: list[Any] = [pre_tokenizers.Metaspace(_SPACE, prepend_scheme, split=not some_piece_spans_a_space)]
    if isolated_symbols:
        longest_first = sorted(isolated_symbols, key=len, reverse=True)
        steps.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, longest_first))), "isolated"))
    return pre_tokenizers.Sequence(steps)


def _decoder(normalizer_spec: Any) -> decoders.Decoder:
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if normalizer_spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)


def _is_special(piece: Any) -> bool:
    """Whether a piece is a special token: of type CONTROL or UNKNOWN, or user-defined and one such as <mask>."""
    if piece.type == _Piece.USER_DEFINED:
        return _SPECIAL_SYMBOL.fullmatch(piece.piece) is not None
    return piece.type in (_Piece.CONTROL, _Piece.UNKNOWN)


def _special_tokens_map(proto: Any) -> dict[str, str]:
    trainer_spec = proto.trainer_spec
    ids = {
        "unk_token": trainer_spec.unk_id,
        "bos_token": trainer_spec.bos_id,
        "eos_token": trainer_spec.eos_id,
        "pad_token": trainer_spec.pad_id,
        "cls_token": trainer_spec.bos_id,
        "sep_token": trainer_spec.eos_id,
    }
    # SentencePiece disables a special token with the id -1.
    return {key: proto.pieces[token_id].piece for key, token_id in ids.items() if token_id >= 0}
