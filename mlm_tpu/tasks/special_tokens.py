"""The special tokens that a task needs of its tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass

from mlm_tpu.errors import UserError
from mlm_tpu.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class TokenizerNeeds:
    """What is added to a tokenizer that lacks it: to a trained one always, and to a loaded one on request."""

    special_tokens_map: Mapping[str, str]
    sentinels: int = 0
    eos_template: bool = False  # whether a text ends in EOS and has nothing before it


def require_special_token(tokenizer: Tokenizer, key: str, *, needed_by: str) -> int:
    """The id of a special token such as "mask_token"."""
    token_id = tokenizer.special_token_id(key)
    if token_id is None:
        raise UserError(
            f"The tokenizer has no {key.replace('_', ' ')}, which {needed_by} needs.\n"
            "Set tokenizer.add_missing=true to add it, or remove tokenizer.source to train one."
        )
    return token_id
