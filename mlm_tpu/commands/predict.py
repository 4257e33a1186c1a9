"""Loading a model to use it. `predict_files.py` runs it on a file."""

import os

import jax
import numpy as np
from jax.sharding import Mesh

from mlm_tpu.cache import Cache
from mlm_tpu.commands.stages.model_source import open_model, open_model_tokenizer
from mlm_tpu.distributed import devices
from mlm_tpu.distributed.mesh import Placement
from mlm_tpu.errors import UserError
from mlm_tpu.hf.converting import from_hf
from mlm_tpu.inference.model import LoadedModel
from mlm_tpu.inference.runner import Runner
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.runs.side_files import read_summary
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.training.checkpoints import Checkpoints


def load_model(model: str | os.PathLike[str]) -> LoadedModel:
    """From a run (its exported step once it has ended, else its latest), RUN@STEP, a Hugging Face folder or the Hub."""
    return LoadedModel(*load_on_local_devices(os.fspath(model)))


def load_on_local_devices(source: str) -> tuple[Runner, Weights, Tokenizer]:
    """Each device has all the weights, and a share of each batch's rows."""
    devices.set_up_platform("auto")
    devices.enable_compilation_cache(Cache.at(None).programs)
    pretrained = open_model(_with_exported_step(source), "MODEL")
    tokenizer = open_model_tokenizer(source, "MODEL")
    if tokenizer.size > pretrained.spec.vocab_size:
        raise UserError("The model has fewer embedding rows than its tokenizer has tokens.\nSave it with its own.")
    weights = from_hf(Network(pretrained.spec), pretrained.read_tensor)
    placement = Placement(Mesh(np.array(jax.local_devices()).reshape(-1, 1, 1), ("data", "fsdp", "tensor")))
    return Runner(pretrained.spec, placement), jax.device_put(weights, placement.replicated), tokenizer


def _with_exported_step(source: str) -> str:
    """RUN@STEP for an exported run that has lost its summary: its last checkpoint knows the step too."""
    run = RunFolder(source)
    manifest = run.read_manifest() if run.hf.exists() else None
    if not manifest or read_summary(run):
        return source
    checkpoints = Checkpoints(run.checkpoints)
    steps = checkpoints.steps()
    if not steps:
        return source
    return f"{run.path}@{checkpoints.progress(steps[-1]).step_to_export(manifest.config.train)}"
