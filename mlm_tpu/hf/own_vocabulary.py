"""Checking that a tokenizer's ids mean to a loaded model what they meant when it was trained."""

import re
from collections.abc import Callable

from mlm_tpu import console
from mlm_tpu.errors import UserError, first_line
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.storage_errors import StorageUnavailable
from mlm_tpu.tokenization.tokenizer import Tokenizer

_SPARE_TOKEN = re.compile(r"\[unused\d+\]|<unused_?\d+>|<null_\d+>|madeupword\d+")  # kept free for new words
_PROBE_WORDS = 200
_REMEDY = "Use the model's own tokenizer, or set model.resize_vocab=true to match the tokens by name."


def require_own_vocabulary(
    init_from: str, spec: ModelSpec, tokenizer: Tokenizer, open_own: Callable[[str], Tokenizer]
) -> None:
    """Refuse a tokenizer that gives a trained row to another token. Rows that the model never used are free."""
    if tokenizer.origin.source == init_from:
        return
    mask_id = tokenizer.special_token_id("mask_token")
    if spec.token_dropout_id not in (None, mask_id):
        raise UserError(
            f"model.init_from masks with id {spec.token_dropout_id}, but the tokenizer with {mask_id}.\n{_REMEDY}"
        )
    try:
        own = open_own(init_from)
    except (UserError, StorageUnavailable) as error:
        console.warn(
            "tokenizer.source cannot be checked against the model's own tokenizer. Unless the model was trained with "
            f"it, every token gets another's embedding. {first_line(error)}"
        )
        return

    _require_same_ids(own, tokenizer)
    word = _word_split_otherwise(own, tokenizer)
    if word:
        console.warn(
            f"tokenizer.source has the ids of model.init_from's tokenizer, but splits text otherwise, such as {word!r}."
            " Check its casing and its other settings, or remove tokenizer.source."
        )


def _require_same_ids(own: Tokenizer, tokenizer: Tokenizer) -> None:
    own_tokens = {token_id: token for token, token_id in own.vocabulary.items()}
    changed = []
    for token, token_id in tokenizer.vocabulary.items():
        own_token = own_tokens.get(token_id)
        if token == own_token or not token.strip():
            continue
        is_row_free = own_token is None or _SPARE_TOKEN.fullmatch(own_token)
        if token in own.vocabulary or not is_row_free:
            changed.append((token_id, token))
    if not changed:
        return
    token_id, token = min(changed)
    meaning = repr(own_tokens[token_id]) if token_id in own_tokens else "unused"
    raise UserError(
        f"tokenizer.source is not the vocabulary of model.init_from: {len(changed):,} ids stand for other tokens. "
        f"Id {token_id} is {token!r} to the tokenizer, but {meaning} to the model.\n{_REMEDY}"
    )


def _word_split_otherwise(own: Tokenizer, tokenizer: Tokenizer) -> str | None:
    """One of the model's own words, as it is or with a capital, for which the two give other ids."""
    token_ids = range(0, own.size, own.size // _PROBE_WORDS + 1)
    texts = (own.decode([token_id]).strip() for token_id in token_ids if own.is_text_token[token_id])
    words = [text for text in texts if text.isalpha()]
    words += [word.capitalize() for word in words]
    for word, own_ids, ids in zip(words, own.encode(words), tokenizer.encode(words), strict=True):
        if own_ids != ids:
            return word
    return None
