"""Whether a config may resume the run in its folder. Each key's rule stands on its field, in `config/schema.py`.

`commands/stages/inputs.py` asks this before anything is written, and compares the tokenizers too. `Checkpoints.resume`
then restores the state, and the step alone says where the data goes on.
"""

import json

from mlm_tpu import console
from mlm_tpu.config.keys import is_per_phase, on_resume
from mlm_tpu.config.marks import OnResume
from mlm_tpu.config.schema import Config
from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.errors import UserError
from mlm_tpu.readers.model_code import ModelCode
from mlm_tpu.runs.folder import CHOOSE_ANOTHER_FOLDER, RunFolder
from mlm_tpu.runs.manifest import Manifest

# By the name of a fingerprint. The test split's may change.
_CONTENT_CHANGES = {
    "train": "data.train holds other records than it did",
    "validation": "data.validation holds other records than it did",
    "collate": "objective.collate has other code than it had",
    "extra_loss": "objective.extra_loss has other code than it had",
}


def run_changes(earlier: Manifest, config: Config, fingerprints: dict[str, str]) -> list[str]:
    """What makes this config and its data another run than the earlier one."""
    changes = list(_changed_keys(earlier.config, config, OnResume.DEFINES_RUN, OnResume.DEFINES_MODEL).values())
    changes += _block_changes(earlier, config)
    for name, change in _CONTENT_CHANGES.items():
        if earlier.fingerprints.get(name) != fingerprints.get(name):
            changes.append(change)
    if _CONTENT_CHANGES["train"] in changes:
        changes += _changed_reading_options(earlier.config, config)
    if _mixture_weights(earlier.config) != _mixture_weights(config):
        changes.append(f"the weights of data.train were {_mixture_weights(earlier.config)}")
    return changes


def with_stored_separators(earlier: Manifest, config: Config) -> Config:
    """The first release stripped the spaces of an override. The same command still resumes a run that it began."""
    for key in ("data.join", "data.delimiter"):
        stored = earlier.config.flat()[key]
        given = config.flat()[key]
        if given and given != stored and (given.strip() or None) == stored:
            console.warn(
                f"The run keeps {key}={json.dumps(stored)}, as it began. A new run would take {json.dumps(given)}."
            )
            config = config.replace({key: stored})
    return config


def model_changes(earlier: Manifest, config: Config) -> list[str]:
    """What makes this config's model another than the earlier one."""
    return [*_changed_keys(earlier.config, config, OnResume.DEFINES_MODEL).values(), *_block_changes(earlier, config)]


def branch_changes(parent: Manifest, config: Config) -> list[str]:
    """What this config changes that a branch must keep: the model, and what the optimizer's state is of."""
    changes = _changed_keys(parent.config, config, OnResume.DEFINES_MODEL, OnResume.DEFINES_RUN)
    may_change = ("seed", "train.branch_from", "train.best_metric")
    kept = [change for key, change in changes.items() if not is_per_phase(key) and key not in may_change]
    return kept + _block_changes(parent, config)


def recipe_changes(earlier: Config, config: Config) -> dict[str, str]:
    """By key: what a branch or a phase changes that bears on the losses."""
    changes = _changed_keys(earlier, config, *(set(OnResume) - {OnResume.MAY_CHANGE}))
    return {key: change for key, change in changes.items() if is_per_phase(key) or key == "seed"}


def check_resume(
    folder: RunFolder, earlier: Manifest, config: Config, *, step: int, last_step: int, has_steps_left: bool
) -> None:
    """Refuse a config that the run at `step` cannot go on with, and warn of the changes that it can."""
    changes = list(_changed_keys(earlier.config, config, OnResume.CHANGES_WITH_WARNING).values())
    problem = None
    if not step and folder.hf.exists():
        problem = "holds a finished model, but no checkpoint to resume from"
    elif step > last_step:
        problem = f"holds a run at step {step:,}, past the {last_step:,} steps that this config asks for"
    elif changes and not has_steps_left:
        problem = f"holds another run, which has ended: {changes[0]}"
    if problem:
        raise UserError(f"output_dir {folder.path} {problem}.\n{CHOOSE_ANOTHER_FOLDER}")
    for change in changes:
        console.warn(f"From step {step + 1:,} on, the optimizer differs: {change}.")


def _changed_keys(earlier: Config, config: Config, *rules: OnResume) -> dict[str, str]:
    """Each key that has one of these rules and another value, with the change in words."""
    earlier_values = earlier.flat()
    return {
        key: f"{key} was {json.dumps(earlier_values[key])}, and is now {json.dumps(value)}"
        for key, value in config.flat().items()
        if on_resume(key) in rules and earlier_values[key] != value
    }


def _block_changes(earlier: Manifest, config: Config) -> list[str]:
    """Blocks are compared by their code and their arguments. That of `model.init_from` need not be named."""
    block = earlier.spec.block
    if not config.model.block:
        return [f"model.block was {block.name}, and is now null"] if block and earlier.config.model.block else []
    wanted = ModelCode.from_config("model.block", config.model.block, config.model.block_args)
    if block is None or block.name != wanted.name:
        return [f"model.block was {block.name if block else 'null'}, and is now {wanted.name}"]
    if block.arguments != wanted.arguments:
        return [f"model.block_args was {json.dumps(block.arguments)}, and is now {json.dumps(wanted.arguments)}"]
    if block != wanted:
        has_copy = block.may_run and block.reference != wanted.reference
        remedy = f" (for the run's copy, set model.block={block.reference})" if has_copy else ""
        return [f"model.block has other code than it had{remedy}"]
    return []


def _changed_reading_options(earlier: Config, config: Config) -> list[str]:
    changes = _changed_keys(earlier, config, OnResume.COMPARED_BY_CONTENT)
    return [change for key, change in changes.items() if key.removeprefix("data.") in ReadingOptions.model_fields]


def _mixture_weights(config: Config) -> list[float | None]:
    return [source.weight for source in config.data.sources("train")]
