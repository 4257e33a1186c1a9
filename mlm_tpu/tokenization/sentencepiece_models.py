"""Converting a SentencePiece model to a `tokenizers` pipeline that gives the same ids, which an export needs."""

import re
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from mlm_tpu.errors import UserError

_SPACE = "▁"
_SPECIAL_TOKEN_SPELLING = re.compile(r"<.+>|\[.+\]")
_Piece = sentencepiece_model_pb2.ModelProto.SentencePiece


def convert(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The pipeline and the `special_tokens_map` of a SentencePiece model file."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    trainer_spec = proto.trainer_spec
    if trainer_spec.treat_whitespace_as_suffix or trainer_spec.model_type == trainer_spec.WORD:
        raise UserError(
            f"tokenizer.source: {path} is a SentencePiece model with model_type=word or treat_whitespace_as_suffix, "
            "which is not supported.\n"
            "Use a unigram, bpe or char model that was trained without treat_whitespace_as_suffix."
        )

    is_unigram = trainer_spec.model_type == trainer_spec.UNIGRAM
    backend = tokenizers.Tokenizer(_unigram_model(proto) if is_unigram else _bpe_model(proto))
    backend.normalizer = _normalizer(proto.normalizer_spec)
    backend.decoder = _decoder(proto.normalizer_spec)

    # Encoding word by word is faster, and gives the same ids unless some piece spans a space.
    some_piece_spans_a_space = any(_SPACE in piece.piece[1:] for piece in proto.pieces)
    if not some_piece_spans_a_space:
        backend.pre_tokenizer = pre_tokenizers.Split(_SPACE, "merged_with_next")

    for piece in proto.pieces:
        if _is_special(piece):
            backend.add_special_tokens([piece.piece])
    return backend, _special_tokens_map(proto)


def _unigram_model(proto: Any) -> models.Model:
    scored_pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    return models.Unigram(scored_pieces, proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback)


def _bpe_model(proto: Any) -> models.Model:
    """The model for SentencePiece's BPE, and for its character model, which is BPE without merges."""
    if any(piece.type == _Piece.USER_DEFINED and not _is_special(piece) for piece in proto.pieces):
        raise UserError(
            "tokenizer.source: this SentencePiece BPE model has user-defined words, whose ids no export would keep.\n"
            "Use a Unigram model, or one whose user-defined symbols are all special tokens such as <mask>."
        )
    vocabulary = {piece.piece: token_id for token_id, piece in enumerate(proto.pieces)}
    return models.BPE(
        vocabulary,
        _bpe_merges(proto, vocabulary),
        unk_token=proto.pieces[proto.trainer_spec.unk_id].piece,
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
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


def _normalizer(normalizer_spec: Any) -> normalizers.Normalizer:
    steps: list[Any] = []
    if normalizer_spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(normalizer_spec.precompiled_charsmap))
    if normalizer_spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(" +"), " "))
        steps.append(normalizers.Replace(Regex(r"\A | \z"), ""))
    if normalizer_spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    steps.append(normalizers.Replace(" ", _SPACE))
    return normalizers.Sequence(steps)


def _decoder(normalizer_spec: Any) -> decoders.Decoder:
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if normalizer_spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)


def _is_special(piece: Any) -> bool:
    """Whether a piece is a special token: of type CONTROL or UNKNOWN, or user-defined and spelled like <mask>."""
    if piece.type == _Piece.USER_DEFINED:
        return _SPECIAL_TOKEN_SPELLING.fullmatch(piece.piece) is not None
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
