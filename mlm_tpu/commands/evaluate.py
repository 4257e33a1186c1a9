"""`evaluate`: a run's latest checkpoint, or `model.init_from`, on a whole split."""

from typing import Any

import jax

from mlm_tpu.commands import hosts
from mlm_tpu.commands.job import Job
from mlm_tpu.config.schema import Config
from mlm_tpu.distributed import cluster, devices, faults
from mlm_tpu.errors import UserError
from mlm_tpu.runs.folder import Run
from mlm_tpu.training.checkpoints import Checkpoints
from mlm_tpu.training.trainer import Setup


@faults.explained()
def evaluate(config: Config, split: str) -> dict[str, Any]:
    hosts.start(config)
    run = Run(config.output_dir)
    checkpoints = Checkpoints(run.checkpoints)
    step = cluster.on_leader(lambda: max(checkpoints.steps(), default=0))
    if not step and not config.model.init_from:
        raise UserError(f"{run.folder} holds no checkpoint to evaluate.\nTrain first, or set model.init_from.")
    job = Job(config, run.manifest() if step else None)
    # Other data, masks or batch sizes are fair questions to put to a checkpoint. Another model is a mistake.
    if differences := job.model_differences():
        raise UserError(f"output_dir {run.folder} holds another model: {differences[0]}.\nChoose another output_dir.")
    if 0 < job.spec.max_length < config.batch.max_length:
        raise UserError(f"The run's model has positions for {job.spec.max_length} tokens.\nLower batch.max_length.")

    devices.keep_programs(job.data.cache.programs)
    loader, setup = job.loader(split), Setup(job.spec, job.config, jax.devices())
    if step:
        weights = checkpoints.weights(step, setup.weight_shapes)
    else:
        weights = setup.placement.put_weights(job.loaded_weights())
    return {
        "split": split,
        "step": step,
        **setup.evaluation(split, loader, job.data.source_names(split)).run(weights).figures(),
    }
