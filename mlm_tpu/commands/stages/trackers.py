"""The stage that opens a run's trackers. Every host prints. Only the first writes files, reports and calls back."""

from collections.abc import Sequence
from functools import partial

from mlm_tpu.commands.stages.run_plan import RunPlan
from mlm_tpu.config.keys import stored_values
from mlm_tpu.config.schema import nest
from mlm_tpu.distributed import cluster
from mlm_tpu.errors import UserError
from mlm_tpu.tracking.callbacks import Callback, CallbackTracker
from mlm_tpu.tracking.jsonl import JsonlTracker
from mlm_tpu.tracking.printing import PrintingTracker
from mlm_tpu.tracking.tensorboard import TensorBoardTracker
from mlm_tpu.tracking.tracker import CompositeTracker, OptionalTracker, Tracker
from mlm_tpu.tracking.wandb import WandbTracker


class RunTrackers(CompositeTracker):
    def __init__(self, plan: RunPlan, resumed_step: int, callbacks: Sequence[Callback]) -> None:
        def phase_at(step: int) -> str | None:
            return plan.phase_at(step).inputs.phase_name

        self._callbacks = CallbackTracker(callbacks, phase_at)
        self._has_callbacks = cluster.on_leader(lambda: bool(callbacks))
        printing = PrintingTracker(plan.last_step)
        if not cluster.is_leader():
            super().__init__([printing])
            return
        jsonl = JsonlTracker(plan.inputs.folder.metrics, resumed_step, phase_at)
        super().__init__([jsonl, *_optional_trackers(plan, resumed_step), printing, self._callbacks])

    def wants_to_stop(self) -> bool:
        """Whether a callback has asked to. All hosts must call it together."""
        return self._has_callbacks and cluster.on_leader(lambda: self._callbacks.wants_to_stop)

    def raise_if_callback_failed(self) -> None:
        """Its own exception on the first host, and a `UserError` on the others. All must call it together."""
        error = self._callbacks.error
        if self._has_callbacks and cluster.on_leader(lambda: error is not None):
            raise error or UserError("A callback failed, and the step is saved.\nSee the first host's log.")


def _optional_trackers(plan: RunPlan, resumed_step: int) -> list[Tracker]:
    folder = plan.inputs.folder
    config = plan.inputs.config
    trackers: list[Tracker] = []
    if "tensorboard" in config.train.report_to:
        trackers.append(OptionalTracker("TensorBoard", partial(TensorBoardTracker, folder.tensorboard, resumed_step)))
    if "wandb" in config.train.report_to:
        settings = nest(stored_values(config))
        trackers.append(OptionalTracker("W&B", partial(WandbTracker, folder.wandb_id, folder.path.name, settings)))
    return trackers
