"""A SentencePiece model as a `tokenizers` pipeline, which is what an export needs."""

import re
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2 as proto
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from mlm_tpu.errors import UserError

_SPACE = "▁"
_CONTROL = re.compile(r"<.+>|\[.+\]")
_Piece = proto.ModelProto.SentencePiece


def convert(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The pipeline, and the roles that the model names."""
    model = proto.ModelProto.FromString(path.read_bytes())
    trained, rules = model.trainer_spec, model.normalizer_spec
    if trained.treat_whitespace_as_suffix or trained.model_type == trained.WORD:
        raise UserError(f"tokenizer.source: {path} is a kind of SentencePiece model that is not read.\nTrain another.")
    backend = tokenizers.Tokenizer(_model(model))

    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(" +"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    steps += [normalizers.Prepend(_SPACE)] * rules.add_dummy_prefix
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    # Words are encoded one by one, which is faster, unless some piece reaches across a space.
    if not any(_SPACE in piece.piece[1:] for piece in model.pieces):
        backend.pre_tokenizer = pre_tokenizers.Split(_SPACE, "merged_with_next")
    undo = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(undo + [decoders.Strip(" ", left=1)] * rules.add_dummy_prefix)

    for piece in model.pieces:
        is_own = piece.type == _Piece.USER_DEFINED and _CONTROL.fullmatch(piece.piece)
        if is_own or piece.type in (_Piece.CONTROL, _Piece.UNKNOWN):
            backend.add_special_tokens([piece.piece])
    ids = {"unk": trained.unk_id, "bos": trained.bos_id, "eos": trained.eos_id, "pad": trained.pad_id}
    ids |= {"cls": trained.bos_id, "sep": trained.eos_id}
    return backend, {f"{role}_token": model.pieces[index].piece for role, index in ids.items() if index >= 0}


def _model(model: Any) -> models.Model:
    trained, pieces = model.trainer_spec, model.pieces
    if trained.model_type == trained.UNIGRAM:
        return models.Unigram([(p.piece, p.score) for p in pieces], trained.unk_id, trained.byte_fallback)
    ids = {piece.piece: index for index, piece in enumerate(pieces)}
    # It merges whichever neighbours make the piece with the best score.
    learnt = sorted((piece for piece in pieces if piece.type == _Piece.NORMAL), key=lambda piece: -piece.score)
    halves = ((piece.piece[:cut], piece.piece[cut:]) for piece in learnt for cut in range(1, len(piece.piece)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    if any(piece.type == _Piece.USER_DEFINED and not _CONTROL.fullmatch(piece.piece) for piece in pieces):
        raise UserError(
            "tokenizer.source: this SentencePiece BPE model has user-defined words, whose ids no export would keep.\n"
            "Use a Unigram model, or one whose user-defined symbols are all control tokens such as <mask>."
        )
    unknown = pieces[trained.unk_id].piece
    return models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trained.byte_fallback)
