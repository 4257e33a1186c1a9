"""A tokenizer, and what the objectives need to know about its ids."""

import json
import re
import string
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from mlm_tpu import storage
from mlm_tpu.cache import digest
from mlm_tpu.errors import UserError
from mlm_tpu.tokenization import residues, word_cache

SPECIAL_TOKEN_KEYS = ("pad_token", "unk_token", "bos_token", "eos_token", "cls_token", "sep_token", "mask_token")
_LONGEST_PIECE = 1 << 20  # The library takes some hundred bytes a character, so a longer record is encoded in pieces.
_LAST_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    special_tokens_map: dict[str, str]  # such as "mask_token": "[MASK]"

    @classmethod
    def open(cls, folder: storage.Location) -> "Tokenizer":
        """What `save` wrote."""
        settings = storage.read_json(folder / "tokenizer_config.json")
        backend = tokenizers.Tokenizer.from_str(json.dumps(storage.read_json(folder / "tokenizer.json")))
        return cls(backend, {role: settings[role] for role in SPECIAL_TOKEN_KEYS if role in settings})

    def save(self, folder: storage.Location, **settings: Any) -> None:
        # A model's own tokenizer class would rebuild the pipeline its way; this one runs tokenizer.json as it is.
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            **self.special_tokens_map,
            **settings,
        }
        storage.write_text(folder / "tokenizer.json", self.backend.to_str())
        storage.write_json(folder / "tokenizer_config.json", settings)

    def special_token_id(self, role: str) -> int | None:
        return self.backend.token_to_id(self.special_tokens_map[role]) if role in self.special_tokens_map else None

    def encode(self, records: list[str]) -> list[list[int]]:
        """The ids of each record's text. None is a control token, whatever the text spells."""
        return [item.ids for item in self._text_only.encode_batch_fast(records, add_special_tokens=False)]

    def encode_flat(self, records: list[str]) -> tuple[NDArray[np.integer], NDArray[np.int64]]:
        """The same ids as one array of the smallest type, and how many each record has."""
        dtype = np.uint16 if self.size <= 1 << 16 else np.int32
        if self._ids_by_letter is not None and all(map(str.isascii, records)):
            each = [self._ids_by_letter[np.frombuffer(record.encode(), np.uint8)] for record in records]
            each = [ids[ids >= 0].astype(dtype) for ids in each]
        elif any(len(record) > _LONGEST_PIECE for record in records):
            each = [np.concatenate([np.array(self.encode([p])[0], dtype) for p in _pieces(r)]) for r in records]
        elif self._by_word and records:
            return self._by_word(records, dtype)
        else:
            lists = self.encode(records)
            return np.fromiter(chain.from_iterable(lists), dtype), np.array([*map(len, lists)], np.int64)
        return np.concatenate([np.empty(0, dtype), *each]), np.array([*map(len, each)], np.int64)

    def with_special_tokens(self, roles: dict[str, str], sentinels: int = 0) -> "Tokenizer":
        """A copy that has these roles filled and so many sentinels. No id changes, since new tokens come last."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        blanks = [f"<extra_id_{number}>" for number in reversed(range(len(self.sentinels), sentinels))]
        roles = {role: token for role, token in roles.items() if self.special_token_id(role) is None}
        # A blank stands where a word and the space before it stood, so it takes that space with it.
        for token in [*roles.values(), *blanks]:
            is_blank = token in blanks or token == roles.get("mask_token")
            backend.add_special_tokens([tokenizers.AddedToken(token, lstrip=is_blank, normalized=False)])
        return Tokenizer(backend, self.special_tokens_map | roles)

    def with_eos_template(self) -> "Tokenizer":
        eos, eos_id = self.special_tokens_map["eos_token"], self.special_token_id("eos_token")
        if self.template_ids == ([], [eos_id]):
            return self
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        template = tokenizers.processors.TemplateProcessing(f"$A {eos}", f"$A {eos} $B {eos}", [(eos, eos_id)])
        backend.post_processor = template
        return Tokenizer(backend, self.special_tokens_map)

    def for_transformers(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        return PreTrainedTokenizerFast(tokenizer_object=backend, **self.special_tokens_map)

    def decode(self, ids: Any) -> str:
        return self.backend.decode([int(token) for token in ids], skip_special_tokens=False)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.backend.get_vocab(with_added_tokens=True)

    @cached_property
    def size(self) -> int:
        """The embedding rows that it needs. Ids may have gaps, so this is not always the number of tokens."""
        return max(self.vocabulary.values()) + 1

    @cached_property
    def fingerprint(self) -> str:
        parts = ("added_tokens", "normalizer", "pre_tokenizer", "model")
        return digest([self._definition[part] for part in parts])

    @cached_property
    def template_ids(self) -> tuple[list[int], list[int]]:
        """The ids that it puts before and after a text, such as [CLS] and [SEP]."""
        probe = self.backend.encode("a", add_special_tokens=False)
        probe.pad(1)  # In case this vocabulary drops the letter.
        probe.truncate(1)
        framed = self.backend.post_process(probe)
        text = framed.sequence_ids.index(0) if len(framed) > 1 else 0
        return framed.ids[:text], framed.ids[text + 1 :]

    @cached_property
    def sentinels(self) -> list[int]:
        found = []
        for number in count():
            # mT5 spells them with a leading space.
            token = self.vocabulary.get(f"<extra_id_{number}>", self.vocabulary.get(f"▁<extra_id_{number}>"))
            if token is None:
                break
            found.append(token)
        return found

    @cached_property
    def special_ids(self) -> set[int]:
        added = {token["id"] for token in self._definition["added_tokens"] if token["special"]}
        named = {self.vocabulary[token] for token in self.special_tokens_map.values() if token in self.vocabulary}
        return added | named | {*self.sentinels, *self.template_ids[0], *self.template_ids[1]}

    @cached_property
    def is_text_token(self) -> NDArray[np.bool_]:
        """[size]: whether an id stands for text."""
        ordinary = np.zeros(self.size, bool)
        ordinary[list(self.vocabulary.values())] = True
        ordinary[list(self.special_ids)] = False
        return ordinary

    @cached_property
    def residues(self) -> str:
        """Its capital letters, if it is a tokenizer for sequences: one that has hardly any other token."""
        tokens = [token for token, index in self.vocabulary.items() if self.is_text_token[index]]
        letters = "".join(sorted(token for token in tokens if len(token) == 1 and token in string.ascii_uppercase))
        return letters if len(letters) >= max(4, len(tokens) - 4) else ""

    def word_starts(self) -> NDArray[np.bool_]:
        """[size]: whether an id begins a word."""
        continues = self._definition["model"].get("continuing_subword_prefix")
        pipeline = json.dumps([self._definition[part] for part in ("normalizer", "pre_tokenizer")], ensure_ascii=False)
        # Byte-level vocabularies spell space, tab and line feed with letters of their own.
        spaces = ("Ġ", "ĉ", "Ċ", " ") if "ByteLevel" in pipeline else ("▁",) if "▁" in pipeline else None
        if not continues and not spaces:
            raise UserError("objective.whole_word is set, but this tokenizer does not mark words.\nRemove the key.")
        starts = np.zeros(self.size, bool)
        for token, index in self.vocabulary.items():
            starts[index] = not token.startswith(continues) if continues else token.startswith(spaces or ())
        return starts

    @cached_property
    def _by_word(self) -> word_cache.WordEncoder | None:
        return word_cache.WordEncoder(self.encode) if word_cache.stand_alone(self._definition) else None

    @cached_property
    def _ids_by_letter(self) -> NDArray[np.int32] | None:
        """For our own sequence tokenizers, a table does what their pipeline does, a hundred times as fast."""
        if not self.residues or not residues.is_ours(self._definition):
            return None
        return np.array([ids[0] if ids else -1 for ids in self.encode([chr(code) for code in range(128)])], np.int32)

    @cached_property
    def _definition(self) -> dict[str, Any]:
        return json.loads(self.backend.to_str())

    @cached_property
    def _text_only(self) -> tokenizers.Tokenizer:
        """A copy whose control tokens have names that no text holds.

        `encode_special_tokens` is not enough: a Unigram model has `</s>` among its own pieces, and still emits it.
        """
        definition = json.loads(self.backend.to_str())
        hidden = {
            token: f"{self.fingerprint}x{index}x"
            for token, index in self.vocabulary.items()
            if index in self.special_ids
        }
        for token in definition["added_tokens"]:
            token["content"] = hidden.get(token["content"], token["content"])
        model = definition["model"]
        if model["type"] == "Unigram":
            model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
        else:
            model["vocab"] = {hidden.get(token, token): index for token, index in model["vocab"].items()}
            model["unk_token"] = hidden.get(model["unk_token"], model["unk_token"])
        if model["type"] == "BPE":
            prefix = model["continuing_subword_prefix"] or ""
            model["merges"] = [
                [a, b] for a, b in model["merges"] if hidden.keys().isdisjoint((a, b, a + b.removeprefix(prefix)))
            ]
            model["dropout"] = None
        return tokenizers.Tokenizer.from_str(json.dumps(definition | {"post_processor": None}))


def _pieces(record: str) -> Iterator[str]:
    """Cut before a space where there is one, which leaves the ids as they are."""
    start = 0
    while len(record) - start > _LONGEST_PIECE:
        found = _LAST_SPACE.match(record, start, start + _LONGEST_PIECE)
        end = found.end() if found else start + _LONGEST_PIECE
        yield record[start:end]
        start = end
    yield record[start:]
