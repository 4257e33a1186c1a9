"""What a run's scores depend on besides its model. Two runs' scores are comparable only where all of it agrees."""

from mlm_tpu.cache import digest
from mlm_tpu.config.sources import SPLITS
from mlm_tpu.models.spec import HeadSpec
from mlm_tpu.runs.manifest import Manifest
from mlm_tpu.tasks.metrics import ALL_METRICS
from mlm_tpu.tracking.compared_run import Conditions, ScoreKey

# The keys that decide the targets and the loss, besides the mask rate.
_OBJECTIVE_KEYS = (
    "objective.name",
    "objective.mask_replace_prob",
    "objective.random_replace_prob",
    "objective.whole_word",
    "objective.span_masking",
    "objective.mean_noise_span_length",
    "objective.discriminator_weight",
    "model.generator_size",  # A stronger generator sets ELECTRA's discriminator a harder task.
)
_LENGTH_KEYS = ("batch.max_length", "batch.max_target_length")


def conditions_by_score(
    keys: list[ScoreKey], phase: Manifest | None, tokenizer: str | None
) -> dict[ScoreKey, Conditions]:
    """`phase` is that of the scored step, and `tokenizer` a fingerprint. Either is None if its file is damaged."""
    return {key: _conditions(key, phase, tokenizer) if phase else {"settings": None} for key in keys}


def _conditions(key: ScoreKey, phase: Manifest, tokenizer: str | None) -> Conditions:
    config = phase.config
    if key.split not in SPLITS:
        entries = [entry.model_dump(mode="json") for entry in config.evaluations if entry.name == key.split]
        return {"entries in evaluations": digest(entries) if entries else None}

    data_name = "training data" if key.split == "train" else f"{key.split} data"
    conditions: Conditions = {"objectives": _objective(phase, key.split), data_name: _data(phase, key.split)}
    if config.objective.is_fine_tuning and key.name in (*ALL_METRICS, "mse"):
        return conditions  # These score whole examples or words, however those were tokenized.

    values = config.flat()
    conditions["tokenizers"] = tokenizer
    conditions["sequence lengths"] = digest([values[name] for name in _LENGTH_KEYS])
    if not config.objective.is_fine_tuning:
        objective = config.objective if key.split == "train" else config.objective.for_evaluation()
        conditions["mask rates"] = str(objective.rate)
    return conditions


def _objective(phase: Manifest, split: str) -> str:
    values = phase.config.flat()
    labels = sorted(phase.spec.head.labels) if isinstance(phase.spec.head, HeadSpec) else []
    hooks = ("collate", "extra_loss") if split == "train" else ("collate",)  # Only training has the extra loss.
    return digest([[values[key] for key in _OBJECTIVE_KEYS], labels, [phase.fingerprints.get(hook) for hook in hooks]])


def _data(phase: Manifest, split: str) -> str:
    """By content, so files may have moved. A split without files of its own is taken from those of data.train."""
    data = phase.config.data
    if split == "train":
        weights = [source.weight for source in data.sources("train")]
        return digest([phase.fingerprints.get("train"), weights, data.temperature])
    if split in phase.fingerprints:
        return phase.fingerprints[split]
    holdout = [data.holdout, data.holdout_by] if split == "validation" else []
    return digest([phase.fingerprints.get("train"), holdout])
