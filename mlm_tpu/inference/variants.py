"""Variant effects by masked marginals (Meier et al. 2021), with one forward pass for each mutated position.

A substitution scores log p(mutant) - log p(wild type), where the model sees the wild type with that position masked.
A variant with several substitutions scores their sum.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from mlm_tpu import console
from mlm_tpu.config.sources import ReadingOptions, Source
from mlm_tpu.errors import UserError
from mlm_tpu.inference.masked_lm import require_masked_lm
from mlm_tpu.inference.queries import Query
from mlm_tpu.inference.runner import Runner
from mlm_tpu.models.network import Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.outputs import Outputs
from mlm_tpu.readers.sources import list_source
from mlm_tpu.tokenization.tokenizer import Tokenizer

_SUBSTITUTION = re.compile(r"([A-Z])([0-9]{1,9})([A-Z])")
_MIN_AGREEMENT = 0.9  # the share of the sites that an offset must explain to be offered
_MIN_SITES = 5  # Some offset explains fewer by chance, even if they are typos.
_MAX_QUOTED_CHARACTERS = 60


class Substitution(NamedTuple):
    wild: str
    position: int  # from 1
    mutant: str


class Variant(NamedTuple):
    substitutions: tuple[Substitution, ...]  # with their positions in the wild type, after any offset
    where: str  # its file and line, for a message


def read_wild_type(path: str, key: str) -> str:
    """The sequence of a FASTA file's only entry. `key` is what errors call the setting."""
    files = list_source(Source(path=path), key, Outputs()).files
    corpus = Corpus(key, files, ReadingOptions(format="fasta"))
    records = list(islice(corpus.raw_records(files, ReadContext(corpus.options)), 2))
    if len(records) > 1:
        raise UserError(f"{key}: {path} has several FASTA entries.\nGive a file with the wild type alone.")
    if not records or not records[0].text:
        raise UserError(f"{key}: {path} has no FASTA sequence.\nWrite a line such as >name, and the residues below it.")
    return records[0].text


def parse_variants(texts: Sequence[str], wild_type: str, where: Callable[[int], str], offset: int = 0) -> list[Variant]:
    """Variants such as H24C and H24C:A40G. `where` gives the place of a text, by its index.

    `offset` is subtracted from each position: it is 23 if the variants call the wild type's first residue 24.
    """
    as_written = [_parse(text, where(index)) for index, text in enumerate(texts)]
    for variant in as_written:
        for substitution in variant.substitutions:
            problem = _disagreement(substitution, wild_type, offset)
            if problem:
                raise UserError(f"{variant.where}: {problem}.\n{_remedy(as_written, wild_type, offset)}")
    return [_shifted(variant, offset) for variant in as_written]


def mutated_positions(variants: Iterable[Variant]) -> set[int]:
    return {substitution.position for variant in variants for substitution in variant.substitutions}


def require_residue_model(spec: ModelSpec, tokenizer: Tokenizer, wild_type: str) -> None:
    """Refuse a model that cannot score this wild type's variants."""
    require_masked_lm(spec, tokenizer, "Scoring variants", "Use a pretrained encoder, such as ESM-2.")
    if not tokenizer.residues:
        raise UserError(
            "Variant scores need one token for each residue, and this model's tokenizer has other tokens.\n"
            "Use a model such as ESM-2, or one trained with tokenizer.kind=protein or dna."
        )
    for position, residue in enumerate(wild_type, 1):
        if residue not in tokenizer.residues:
            raise UserError(f"The wild type has {residue!r} at position {position:,}, {_no_token(tokenizer)}")


def require_known_residues(variants: Iterable[Variant], tokenizer: Tokenizer) -> None:
    for variant in variants:
        for substitution in variant.substitutions:
            if substitution.mutant not in tokenizer.residues:
                raise UserError(f"{variant.where}: the variant has {substitution.mutant!r}, {_no_token(tokenizer)}")


class VariantScorer:
    """Scores variants of one wild type. Each position's forward pass is kept for later calls."""

    def __init__(self, runner: Runner, weights: Weights, tokenizer: Tokenizer, wild_type: str) -> None:
        require_residue_model(runner.spec, tokenizer, wild_type)
        self._runner = runner
        self._weights = weights
        self._tokenizer = tokenizer
        self._wild_ids = [tokenizer.vocabulary[residue] for residue in wild_type]
        self._log_probabilities: dict[int, np.ndarray] = {}  # [vocab_size], by position

    def __call__(self, variants: Sequence[Variant], bar: console.ProgressBar | None = None) -> np.ndarray:
        """[variants]: above 0 where the model prefers the variant to the wild type. `bar` counts forward passes."""
        require_known_residues(variants, self._tokenizer)
        positions = sorted(mutated_positions(variants) - self._log_probabilities.keys())
        predictions = self._runner.log_probabilities(self._weights, map(self._masked_query, positions))
        for position, log_probabilities in zip(positions, predictions, strict=True):
            self._log_probabilities[position] = log_probabilities
            if bar:
                bar.done += 1
        return np.array([sum(map(self._log_ratio, variant.substitutions)) for variant in variants])

    def _log_ratio(self, substitution: Substitution) -> float:
        log_probabilities = self._log_probabilities[substitution.position]
        vocabulary = self._tokenizer.vocabulary
        mutant = log_probabilities[vocabulary[substitution.mutant]]
        wild = log_probabilities[vocabulary[substitution.wild]]
        return float(mutant - wild)

    def _masked_query(self, position: int) -> Query:
        """A wild type that the model cannot take whole is cut to a window, with the position as near its middle."""
        prefix, suffix = self._tokenizer.template_ids
        length = len(self._wild_ids)
        window = min(length, self._runner.spec.max_length - len(prefix) - len(suffix))
        index = position - 1
        start = min(max(index - window // 2, 0), length - window)
        ids = self._wild_ids[start : start + window]
        ids[index - start] = self._tokenizer.vocabulary[self._tokenizer.special_tokens_map["mask_token"]]
        return Query(prefix + ids + suffix, masked_position=len(prefix) + index - start)


def _parse(text: str, where: str) -> Variant:
    shown = console.printable(text[:_MAX_QUOTED_CHARACTERS])
    substitutions: dict[int, Substitution] = {}
    for part in text.upper().split(":"):
        match = _SUBSTITUTION.fullmatch(part.strip())
        if not match:
            raise UserError(
                f"{where}: '{shown}' is not a variant.\n"
                "Write substitutions as H24C or H24C:A40G, and check the column. Insertions, deletions and stops "
                "cannot be scored."
            )
        position = int(match[2])
        if position in substitutions:
            raise UserError(f"{where}: '{shown}' names position {position} twice.\nKeep one substitution for it.")
        substitutions[position] = Substitution(match[1], position, match[3])
    return Variant(tuple(substitutions.values()), where)


def _shifted(variant: Variant, offset: int) -> Variant:
    substitutions = (item._replace(position=item.position - offset) for item in variant.substitutions)
    return Variant(tuple(substitutions), variant.where)


def _disagreement(substitution: Substitution, wild_type: str, offset: int) -> str | None:
    name = "".join(map(str, substitution))
    if offset:
        name += f", with the offset of {offset},"
    position = substitution.position - offset
    if not 1 <= position <= len(wild_type):
        return f"{name} lies outside the wild type, whose positions are 1 to {len(wild_type)}"
    found = wild_type[position - 1]
    if found != substitution.wild:
        return f"{name} disagrees with the wild type, which has {found} at position {position}"
    return None


def _remedy(variants: list[Variant], wild_type: str, offset: int) -> str:
    sites = {(item.wild, item.position) for variant in variants for item in variant.substitutions}
    agreeing = _agreeing_sites(sites, wild_type)
    likely = max(agreeing, key=lambda other: (agreeing[other], -abs(other - offset), other), default=offset)
    share = f"{agreeing[likely]:,} of the {len(sites):,} mutated site(s)"
    if agreeing[likely] < _MIN_AGREEMENT * len(sites):
        return "Check that the variants belong to this wild type: no offset makes them agree with it."
    if len(sites) < _MIN_SITES:
        return "Correct the variant, or set offset (--offset) if its positions are not counted from the first residue."
    if likely == offset:
        return f"Correct or remove the variant: {share} agree."
    return f"Set offset (--offset) to {likely}, which is subtracted from each position: then {share} agree."


def _agreeing_sites(sites: set[tuple[str, int]], wild_type: str) -> Counter[int]:
    """For each offset, how many of the sites then have their residue in the wild type."""
    positions_of = defaultdict(list)
    for position, residue in enumerate(wild_type, 1):
        positions_of[residue].append(position)
    return Counter(written - position for residue, written in sites for position in positions_of[residue])


def _no_token(tokenizer: Tokenizer) -> str:
    return f"for which the tokenizer has no token.\nUse only its residues: {tokenizer.residues}."
