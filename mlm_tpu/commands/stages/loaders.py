"""The stage that plans a split's batches."""

from mlm_tpu.batching.building import build_loader
from mlm_tpu.batching.collate import CollateHook
from mlm_tpu.batching.loader import Loader
from mlm_tpu.commands.stages.dataset import Split, prepare_split
from mlm_tpu.commands.stages.inputs import RunInputs
from mlm_tpu.commands.stages.stores import Stores
from mlm_tpu.commands.stages.task import make_task
from mlm_tpu.runs.manifest import versions_for
from mlm_tpu.tasks.task import Task

_EVALUATION_SEED = 0  # Not the run's, so that runs with different seeds are scored on the same masks.


def make_loader(inputs: RunInputs, task: Task, split: Split, *, unpacked: bool = False) -> Loader:
    """`unpacked` gives one example per row, where the config would pack several."""
    settings = inputs.config.batch
    is_training = split.name == "train"
    buckets = inputs.resumed.buckets if inputs.resumed and is_training else None
    if settings.packing == "segments" and unpacked:
        settings = settings.model_copy(update={"packing": "none"})
        buckets = None
    elif settings.packing == "segments" and not is_training:
        # Packed rows are full either way, and one bucket is one program to compile.
        settings = settings.model_copy(update={"buckets": (settings.max_length,)})

    return build_loader(
        split.sources,
        task,
        settings,
        overlong=split.overlong,
        seed=inputs.config.seed if is_training else _EVALUATION_SEED,
        batch_order=versions_for(inputs.resumed).batch_order,
        is_training=is_training,
        mixing=split.mixing,
        buckets=buckets,
        collate=CollateHook(inputs.collate_hook, inputs.tokenizer) if inputs.collate_hook else None,
    )


def load_split(inputs: RunInputs, name: str, *, unpacked: bool = False) -> tuple[Split, Loader]:
    """One split and its loader, for a command that needs no other."""
    task = make_task(inputs.config, inputs.tokenizer)
    split = prepare_split(Stores(inputs), name)
    return split, make_loader(inputs, task, split, unpacked=unpacked)
