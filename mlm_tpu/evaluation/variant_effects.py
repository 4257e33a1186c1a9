"""Variant effects, as in ProteinGym: Spearman's correlation of the measurements with the masked marginals."""

from dataclasses import dataclass
from typing import Self

from mlm_tpu import console
from mlm_tpu.config.evaluations import Evaluation
from mlm_tpu.evaluation.examples import parse_numbers, read_examples, require_different_labels, sample
from mlm_tpu.evaluation.model import EvaluatedModel
from mlm_tpu.inference.variants import (
    Variant,
    VariantScorer,
    mutated_positions,
    parse_variants,
    read_wild_type,
    require_known_residues,
    require_residue_model,
)
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tasks.metrics import number_scores
from mlm_tpu.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class VariantEffects:
    wild_type: str
    variants: list[Variant]
    labels: list[float]

    @classmethod
    def load(cls, settings: Evaluation, spec: ModelSpec, tokenizer: Tokenizer) -> Self:
        assert settings.wild_type, "the config is valid"
        wild_type = read_wild_type(settings.wild_type, "wild_type")
        require_residue_model(spec, tokenizer, wild_type)

        examples = read_examples(settings)
        texts = [example.text for example in examples]
        variants = parse_variants(texts, wild_type, lambda index: examples[index].where, settings.offset or 0)
        require_known_residues(variants, tokenizer)
        labels = sample(parse_numbers(examples), settings.max_records)
        require_different_labels(labels, "scored")
        # Without their places, since hosts compare what they have loaded, and may keep a file at different paths.
        variants = [variant._replace(where="") for variant in sample(variants, settings.max_records)]
        return cls(wild_type, variants, labels)

    def score(self, model: EvaluatedModel) -> float | None:
        scorer = VariantScorer(model.runner, model.weights, model.tokenizer, self.wild_type)
        with console.progress_bar("Scoring variants", len(mutated_positions(self.variants))) as bar:
            scores = scorer(self.variants, bar)
        return number_scores(self.labels, scores)["spearman"]
