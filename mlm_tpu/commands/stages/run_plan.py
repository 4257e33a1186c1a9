"""From a run's inputs to its plan: the task, the model's spec, the dataset, the batches and the number of steps."""

import math
from dataclasses import dataclass, replace

from mlm_tpu.batching.loader import Loader
from mlm_tpu.commands.stages.dataset import Dataset, prepare_dataset
from mlm_tpu.commands.stages.inputs import RunInputs
from mlm_tpu.commands.stages.loaders import make_loader
from mlm_tpu.commands.stages.model import new_model_spec
from mlm_tpu.commands.stages.task import make_task
from mlm_tpu.config.resolving import resolve_lr_schedule
from mlm_tpu.config.schema import Config, TrainConfig
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.runs.manifest import Manifest, versions_for
from mlm_tpu.tasks.rounding import as_fraction


@dataclass(frozen=True)
class RunPlan:
    """All that can be settled without a device."""

    inputs: RunInputs
    dataset: Dataset
    loader: Loader  # of the training split
    steps: int
    manifest: Manifest

    @property
    def config(self) -> Config:
        return self.manifest.config

    @property
    def spec(self) -> ModelSpec:
        return self.manifest.spec


def plan_run(inputs: RunInputs) -> RunPlan:
    """Plan a run. The token stores that are missing are written on the way."""
    config = inputs.config
    resumed = inputs.resumed
    versions = versions_for(resumed)

    task = make_task(config, inputs.tokenizer)
    spec = model_spec(inputs)
    dataset = prepare_dataset(config.data, inputs.sources, inputs.tokenizer, versions.token_store)
    loader = make_loader(inputs, task, dataset.train)
    steps = _count_steps(config.train, loader.planner.steps_per_epoch)
    config = resolve_lr_schedule(config, steps, resumed.config.optimizer if resumed else None)

    manifest = Manifest(versions, config, inputs.fingerprints, spec, loader.planner.buckets)
    return RunPlan(replace(inputs, config=config), dataset, loader, steps, manifest)


def model_spec(inputs: RunInputs) -> ModelSpec:
    if inputs.resumed:
        return inputs.resumed.spec
    init_from = inputs.pretrained.spec if inputs.pretrained else None
    return new_model_spec(inputs.config.model, init_from, inputs.tokenizer, inputs.config.batch.max_length)


def write_manifest_and_tokenizer(plan: RunPlan) -> None:
    """Store the manifest and the config in the run's folder, and a new run's tokenizer."""
    inputs = plan.inputs
    inputs.folder.write_manifest(plan.manifest)
    if not inputs.resumed:
        inputs.tokenizer.save(inputs.folder.tokenizer)


def _count_steps(settings: TrainConfig, steps_per_epoch: int) -> int:
    if settings.steps:
        return settings.steps
    assert settings.epochs, "the config is resolved"
    return max(math.ceil(as_fraction(settings.epochs) * steps_per_epoch), 1)
