"""The tracker that reports to Weights & Biases. Its own variables, such as WANDB_PROJECT and WANDB_MODE, set it up."""

import importlib.util
import os
import uuid
from collections.abc import Mapping
from typing import Any

from mlm_tpu import storage
from mlm_tpu.errors import UserError
from mlm_tpu.storage import Location

_DEFAULT_PROJECT = "mlm-tpu"
_LOGIN_SECONDS = 60  # On a terminal W&B asks for a key, and nobody may be there.
_FINISH_SECONDS = 120  # By default it waits for ever for a server that is down.


def require_wandb() -> None:
    if importlib.util.find_spec("wandb") is None:
        raise UserError(
            'train.report_to has wandb, which is not installed.\nInstall the extra, with pip install ".[wandb]".'
        )


class WandbTracker:
    """`id_file` keeps the W&B run's id, so that a resumed run continues it.

    If the caller has begun a W&B run, as the agent of a sweep does, the metrics go to that one, and it is left open.
    """

    def __init__(self, id_file: Location, name: str, config: Mapping[str, Any]) -> None:
        import wandb

        self._is_own_run = wandb.run is None
        self._run = wandb.run or wandb.init(
            id=_run_id(id_file),
            resume="allow",
            reinit="create_new",
            project=os.environ.get("WANDB_PROJECT", _DEFAULT_PROJECT),
            name=os.environ.get("WANDB_NAME", name),
            settings=wandb.Settings(console="off", login_timeout=_LOGIN_SECONDS, finish_timeout=_FINISH_SECONDS),
        )
        self._run.config.update(dict(config), allow_val_change=True)
        self._splits: set[str] = set()

    def log(self, step: int, split: str, metrics: Mapping[str, float | None]) -> None:
        # W&B drops a line whose own step goes back, as it does after a resume. So ours is a metric, and the x axis.
        if split not in self._splits:
            self._run.define_metric(f"{split}/*", step_metric="step")
            self._splits.add(split)
        values = {f"{split}/{name}": value for name, value in metrics.items() if value is not None}
        self._run.log({"step": step, **values})

    def flush(self) -> None:
        """W&B's own process uploads in the background."""

    def close(self) -> None:
        if self._is_own_run:
            self._run.finish()


def _run_id(id_file: Location) -> str:
    if not id_file.exists():
        storage.write_json(id_file, {"id": os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:16]})
    return str(storage.read_json(id_file)["id"])
