"""Saving and restoring Orbax checkpoints: one folder per step, written while training goes on.

Orbax's CheckpointManager is not used. It would wait for all hosts where one alone exports, and would delete a copied
checkpoint as unfinished.
"""

import json
import logging
import traceback
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp

from mlm_tpu import console, storage, storage_errors
from mlm_tpu.distributed import cluster
from mlm_tpu.errors import Interrupted, UserError, first_line
from mlm_tpu.models.network import Weights
from mlm_tpu.storage_errors import StorageUnavailable
from mlm_tpu.training import checkpoint_format
from mlm_tpu.training.checkpoint_errors import DamagedCheckpoint, damaged, read_with_retries
from mlm_tpu.training.checkpoint_format import METADATA_ITEM, Items
from mlm_tpu.training.checkpoint_steps import COMMIT_MARK, complete_steps, is_complete
from mlm_tpu.training.orbax_path import LiteralPath
from mlm_tpu.training.state import TrainProgress, TrainState

T = TypeVar("T")


def _is_not_orbax_traceback(record: logging.LogRecord) -> bool:
    """A failed write is raised to us and explained. Orbax logs it too, and asyncio does for each other array."""
    frames = traceback.extract_tb(record.exc_info[2]) if record.exc_info else []
    return not any("orbax" in frame.filename for frame in frames)


logging.getLogger("absl").addFilter(_is_not_orbax_traceback)
logging.getLogger("asyncio").addFilter(_is_not_orbax_traceback)


class Checkpoints:
    """Keeps the last `keep_latest` steps, the best ones, and those for which `is_kept_for_good` holds.

    An older step goes only once a newer one is complete.
    """

    def __init__(
        self,
        folder: storage.Location,
        keep_latest: int | None = None,
        is_kept_for_good: Callable[[int], bool] = lambda step: False,
    ) -> None:
        self.folder = folder
        self._keep_latest = keep_latest
        self.is_kept_for_good = is_kept_for_good
        self._checkpointer: ocp.AsyncCheckpointer | None = None
        self._pending_save: Future[None] | None = None

    def steps(self) -> list[int]:
        return complete_steps(self.folder)

    # Saving

    def save(self, state: TrainState, progress: TrainProgress) -> None:
        """Returns once the arrays are copied off the devices."""
        self._wait()
        items = checkpoint_format.state_to_items(state)
        metadata = checkpoint_format.to_metadata(progress, checkpoint_format.device_checksums(items))
        arguments: dict[str, Any] = {name: ocp.args.StandardSave(arrays) for name, arrays in items.items()}
        arguments[METADATA_ITEM] = ocp.args.JsonSave(metadata)
        self._checkpointer = self._checkpointer or ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        with self._explain_write_errors(progress.step):
            folder = LiteralPath.of(self._path(progress.step))
            self._checkpointer.save(folder, args=ocp.args.Composite(**arguments), force=True)
        self._pending_save = ThreadPoolExecutor(1).submit(self._finish_save, self._checkpointer, progress)

    def remove_unfinished_saves(self) -> None:
        """Only while no save is under way. On a disk they have a draft's name, and in a bucket they lack their mark."""
        for path in storage.children(self.folder):
            is_unmarked_step = path.name.isdecimal() and not is_complete(path)
            if is_unmarked_step or path.name.endswith(".orbax-checkpoint-tmp"):
                storage.remove(path)

    def raise_if_save_failed(self) -> None:
        if self._pending_save and self._pending_save.done():
            self._wait()

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Wait for the last save when the block ends."""
        try:
            yield
        except (UserError, OSError, StorageUnavailable):
            self._wait()  # The last good one may still be on its way, or be what filled the disk.
            raise
        with console.progress_bar("Finishing the checkpoint"):
            self._wait()

    def _wait(self) -> None:
        if self._pending_save:
            self._pending_save.result()

    def _finish_save(self, checkpointer: ocp.AsyncCheckpointer, progress: TrainProgress) -> None:
        with self._explain_write_errors(progress.step):
            checkpointer.wait_until_finished()
        if not cluster.is_leader():
            return
        try:
            self._remove_old_steps(progress.best_steps)
            self.remove_unfinished_saves()
        except StorageUnavailable as error:
            console.warn(f"Old checkpoints stay until the next save. {first_line(error)}")

    def _remove_old_steps(self, best_steps: list[int]) -> None:
        policies = ocp.checkpoint_managers
        policy = policies.AnyPreservationPolicy([policies.LatestN(self._keep_latest), policies.CustomSteps(best_steps)])
        # These policies read nothing of a checkpoint but its step.
        checkpoints: list[Any] = [SimpleNamespace(step=step) for step in self.steps()]
        are_kept = policy.should_preserve(checkpoints, context=policies.PreservationContext())
        for checkpoint, is_kept in zip(checkpoints, are_kept, strict=True):
            if not is_kept and not self.is_kept_for_good(checkpoint.step):
                # The mark goes first. Files go one by one, and what a failure leaves must not count as complete.
                storage.remove(self._path(checkpoint.step) / COMMIT_MARK)
                storage.remove(self._path(checkpoint.step))

    @contextmanager
    def _explain_write_errors(self, step: int) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, Interrupted):
            raise
        except Exception as error:
            explanation = storage_errors.diagnose(error, self._path(step))
            if explanation:
                raise explanation from None
            if not storage.is_remote(self.folder):  # to free the disk
                with suppress(OSError):
                    self.remove_unfinished_saves()
            raise UserError(
                f"The checkpoint of step {step:,} could not be written to {self.folder}: {first_line(error)}\n"
                "Earlier ones are intact. Free some space, or fix the permissions, and run the same command."
            ) from None

    # Restoring

    def progress(self, step: int, *, all_hosts: bool = False) -> TrainProgress:
        return checkpoint_format.progress_from_metadata(self._metadata(step, all_hosts=all_hosts))

    def latest_progress(self) -> TrainProgress:
        """All hosts must call it together."""
        if not cluster.on_leader(self.steps):
            return TrainProgress()
        progress, _ = self._newest_sound(lambda step: self.progress(step, all_hosts=True))
        return progress

    def resume(self, like: TrainState) -> tuple[TrainState, TrainProgress]:
        """Restore the newest checkpoint that is sound. Damaged ones after it are renamed, to make way for their steps.

        `like` gives the shapes, and shardings that need not be those that were saved.
        """
        (state, progress), errors = self._newest_sound(lambda step: self.restore(step, like))

        def set_damaged_aside() -> None:
            for step, error in errors.items():
                aside = self.folder / f"{step}.damaged-{uuid.uuid4().hex[:4]}"
                storage.move(self._path(step), aside)
                console.warn(f"{first_line(error)} It is now {aside.name}; resuming from step {progress.step:,}.")

        cluster.on_leader(set_damaged_aside)
        return state, progress

    def restore(self, step: int, like: TrainState) -> tuple[TrainState, TrainProgress]:
        """This step or none. All hosts must call it together."""
        metadata = self._metadata(step, all_hosts=True)
        items = self._restore(step, checkpoint_format.state_to_items(like), metadata, all_hosts=True)
        progress = checkpoint_format.progress_from_metadata(metadata)
        return checkpoint_format.state_from_items(items, progress, like), progress

    def weights(self, step: int, like: Weights) -> Weights:
        """A step's weights on the devices. All hosts must call it together."""
        metadata = self._metadata(step, all_hosts=True)
        return self._restore(step, {"weights": like}, metadata, all_hosts=True)["weights"]

    def weights_on_host(self, step: int, shapes: Weights) -> Weights:
        """A step's weights in this host's memory. No other host takes part."""
        like = {name: np.empty(shape.shape, shape.dtype) for name, shape in shapes.items()}
        metadata = self._metadata(step, all_hosts=False)
        return self._restore(step, {"weights": like}, metadata, all_hosts=False)["weights"]

    def _newest_sound(self, read: Callable[[int], T]) -> tuple[T, dict[int, DamagedCheckpoint]]:
        """What `read` gives for the newest step that is not damaged, and the errors of the steps after it."""
        errors: dict[int, DamagedCheckpoint] = {}
        for step in reversed(cluster.on_leader(self.steps)):
            try:
                return read(step), errors
            except DamagedCheckpoint as error:
                errors[step] = error
        raise UserError(
            f"{first_line(errors[max(errors)])} No earlier one can be read.\n"
            "Restore it from a copy, or pass --restart to begin again."
        )

    def _metadata(self, step: int, *, all_hosts: bool) -> dict[str, Any]:
        path = self._path(step)

        def read() -> dict[str, Any]:
            metadata = json.loads((path / METADATA_ITEM / "metadata").read_bytes())
            checkpoint_format.verify_metadata(metadata, step, path)
            return metadata

        return read_with_retries(path, read, all_hosts=all_hosts)

    def _restore(self, step: int, like: Items, metadata: dict[str, Any], *, all_hosts: bool) -> Items:
        """Onto the devices if all hosts take part, and else into this host's memory."""
        path = self._path(step)
        differing = sorted(like["weights"].keys() ^ metadata["checksums"]["weights"].keys())
        if differing and "digest" in metadata:  # The digest vouches for the names, so this is no damage.
            raise UserError(
                f"The checkpoint {path} and the model differ in their weights, such as {differing[0]}.\n"
                "If the model has a model.block, make it build the weights that it was trained with."
            )
        handler = ocp.StandardCheckpointHandler()  # Unlike a checkpointer, it does not wait for other hosts.
        folders = {item: LiteralPath.of(path / item) for item in like}

        def add_missing_indexes() -> None:
            """The first release wrote the arrays without their index if output_dir had a [bracket] in it."""
            for folder in folders.values():
                is_writer = not all_hosts or cluster.is_leader()
                if is_writer and not (folder / "manifest.ocdbt").exists():
                    handler.finalize(folder)

        def read() -> Items:
            return {item: handler.restore(folders[item], args=ocp.args.StandardRestore(like[item])) for item in like}

        read_with_retries(path, add_missing_indexes, all_hosts=all_hosts)
        items = read_with_retries(path, read, all_hosts=all_hosts)

        # Orbax notices a missing or short file, but not a changed byte.
        checksums = checkpoint_format.device_checksums(items) if all_hosts else checkpoint_format.host_checksums(items)
        for item, by_name in checksums.items():
            for name, checksum in by_name.items():
                if checksum != metadata["checksums"][item].get(name):
                    raise damaged(path, f"{name} is not what was saved")
        return items

    def _path(self, step: int) -> storage.Location:
        return self.folder / str(step)
