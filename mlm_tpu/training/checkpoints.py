"""Orbax checkpoints, one folder a step, written while training goes on."""

import logging
import traceback
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from mlm_tpu import console, storage
from mlm_tpu.distributed import cluster, memory
from mlm_tpu.errors import UserError, first_line, require_format
from mlm_tpu.models.network import Weights
from mlm_tpu.training.step import State

FORMAT = 1
T = TypeVar("T")


def _is_not_orbaxs_traceback(record: logging.LogRecord) -> bool:
    """A failed write is raised to us and explained. Orbax logs it too, and asyncio does for each other array."""
    frames = traceback.extract_tb(record.exc_info[2]) if record.exc_info else []
    return not any("orbax" in frame.filename for frame in frames)


logging.getLogger("absl").addFilter(_is_not_orbaxs_traceback)
logging.getLogger("asyncio").addFilter(_is_not_orbaxs_traceback)


class DamagedCheckpoint(UserError):
    pass


@dataclass
class Position:
    """What a run needs besides its arrays. The step is also the place in the data: it numbers the next batch."""

    step: int = 0
    tokens: int = 0
    skipped_steps: int = 0
    best: list[tuple[float, int]] = field(default_factory=list)  # the lowest validation losses, with their steps
    evaluations_since_best: int = 0

    @property
    def best_steps(self) -> list[int]:
        return [step for _, step in self.best]

    @property
    def best_step(self) -> int | None:
        return next(iter(self.best_steps), None)

    def note_validation(self, loss: float, keep: int) -> None:
        self.best = sorted([(loss, self.step), *((loss, step) for loss, step in self.best)])[:keep]
        self.evaluations_since_best = 0 if self.best_step == self.step else self.evaluations_since_best + 1


class Checkpoints:
    """Keeps the last `keep` steps and the best ones. An older step goes only once a newer one is whole."""

    def __init__(self, folder: storage.Location, keep: int | None = None) -> None:
        self.folder, self._keep = folder, keep
        self._writer: ocp.AsyncCheckpointer | None = None
        self._saving: Future[None] | None = None

    def steps(self) -> list[int]:
        """On a disk, Orbax gives a folder its step's name once it is whole. In a bucket it adds a mark."""
        numbered = [path for path in storage.children(self.folder) if path.name.isdecimal()]
        whole = [path for path in numbered if not storage.is_remote(path) or (path / "commit_success.txt").exists()]
        return sorted(int(path.name) for path in whole)

    def save(self, state: State, position: Position) -> None:
        self.wait()
        arrays = {"weights": state.weights, "optimizer": _by_name(state.moments)}
        about = {"format": FORMAT, **asdict(position), "checksums": _numbers(_device_checksums(arrays))}
        items = {name: ocp.args.StandardSave(tree) for name, tree in arrays.items()}
        self._writer = self._writer or ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        with self._writing(position.step):
            composite = ocp.args.Composite(**items, position=ocp.args.JsonSave(about))
            self._writer.save(str(self.folder / str(position.step)), args=composite, force=True)
        self._saving = ThreadPoolExecutor(1).submit(self._finish, self._writer, position.step, position.best_steps)

    def wait(self) -> None:
        if self._saving:
            self._saving.result()

    def raise_if_failed(self) -> None:
        if self._saving and self._saving.done():
            self.wait()

    def position(self, step: int) -> Position:
        return Position(**{k: v for k, v in self._about(step).items() if k not in ("format", "checksums")})

    def latest_position(self) -> Position:
        return self._newest_sound(self.position)[0] if self.steps() else Position()

    def resume(self, like: State) -> tuple[State, Position]:
        """The newest checkpoint that is sound. Damaged ones after it are renamed, so that their steps can be saved."""
        (state, position), damaged = self._newest_sound(lambda step: self._state(step, like))

        def set_aside() -> None:
            for step, error in damaged.items():
                aside = self.folder / f"{step}.damaged-{uuid.uuid4().hex[:4]}"
                storage.move(self.folder / str(step), aside)
                console.warn(f"{first_line(error)} It is now {aside.name}; carrying on from step {position.step:,}.")

        cluster.on_leader(set_aside)
        return state, position

    def weights(self, step: int, like: Weights) -> Weights:
        """On all hosts at once. `like` gives shapes, and shardings that need not be those that were saved."""
        return self._on_devices(step, {"weights": like})["weights"]

    def weights_on_host(self, step: int, shapes: Weights) -> Weights:
        like = {"weights": {name: np.empty(shape.shape, shape.dtype) for name, shape in shapes.items()}}
        arrays = self._read(step, like)
        self._verify(step, _checksums(arrays))
        return arrays["weights"]

    def _state(self, step: int, like: State) -> tuple[State, Position]:
        wanted = _by_name(like.moments)
        arrays, position = self._on_devices(step, {"weights": like.weights, "optimizer": wanted}), self.position(step)
        moments = jax.tree.unflatten(jax.tree.structure(like.moments), [arrays["optimizer"][name] for name in wanted])
        counters = (jax.device_put(np.int32(n), like.step.sharding) for n in (step, position.skipped_steps, 0))
        return State(arrays["weights"], moments, *counters), position

    def _newest_sound(self, read: Callable[[int], T]) -> tuple[T, dict[int, DamagedCheckpoint]]:
        damaged: dict[int, DamagedCheckpoint] = {}
        for step in reversed(self.steps()):
            try:
                return read(step), damaged
            except DamagedCheckpoint as error:
                damaged[step] = error
        raise UserError(
            f"{first_line(damaged[max(damaged)])} No earlier one can be read.\n"
            "Restore it from a copy, or pass --restart to begin again."
        )

    def _on_devices(self, step: int, like: dict[str, Any]) -> dict[str, Any]:
        arrays: dict[str, Any] = {}

        def read() -> str | None:
            try:
                arrays.update(self._read(step, like))
            except DamagedCheckpoint as error:
                return str(error)
            return None

        # Each host reads other parts, so one alone may meet the damage.
        if problem := next(filter(None, cluster.gather(read)), None):
            raise DamagedCheckpoint(problem)
        self._verify(step, _device_checksums(arrays))
        return arrays

    def _read(self, step: int, like: dict[str, Any]) -> dict[str, Any]:
        # The handler, not a checkpointer: it does not wait for other hosts, so one host can export alone.
        handler, folder = ocp.StandardCheckpointHandler(), epath.Path(str(self.folder / str(step)))
        with self._reading(step):
            return {k: handler.restore(folder / k, args=ocp.args.StandardRestore(tree)) for k, tree in like.items()}

    def _about(self, step: int) -> dict[str, Any]:
        with self._reading(step):
            about = storage.read_json(self.folder / str(step) / "position" / "metadata")
        require_format(about.get("format"), FORMAT, self.folder / str(step))
        return about

    def _verify(self, step: int, checksums: dict[str, Any]) -> None:
        """Orbax notices a missing or short file, but not a changed byte."""
        stored = self._about(step)["checksums"]
        with self._reading(step):
            for item, found in _numbers(checksums).items():
                if wrong := [name for name in found if found[name] != stored[item][name]]:
                    raise ValueError(f"{wrong[0]} is not what was saved")

    def _finish(self, writer: ocp.AsyncCheckpointer, step: int, best: list[int]) -> None:
        with self._writing(step):
            writer.wait_until_finished()
        if cluster.is_leader():
            for old in self.steps()[: -self._keep] if self._keep else ():
                if old not in best:
                    storage.remove(self.folder / str(old))
            self._remove_drafts()

    def _remove_drafts(self) -> None:
        for path in storage.children(self.folder):
            if path.name.endswith(".orbax-checkpoint-tmp"):
                storage.remove(path)

    @contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them.
            if memory.ran_out(error):
                raise
            raise DamagedCheckpoint(
                f"The checkpoint {self.folder / str(step)} is damaged ({first_line(error)[:150]}).\n"
                "Move it out of that folder, and the one before it is used."
            ) from None

    @contextmanager
    def _writing(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, jax.errors.JaxRuntimeError):
                raise
            with suppress(OSError):
                self._remove_drafts()
            raise UserError(
                f"The checkpoint of step {step:,} could not be written to {self.folder}: {first_line(error)}\n"
                "Earlier ones are intact. Free some space, or mend the access, and run the same command."
            ) from None


def _checksums(arrays: Any) -> Any:
    """The sum of each array's bits, which is the same however the array is divided among devices."""
    return jax.tree.map(lambda array: array.view(np.uint32).sum(dtype=np.uint32), arrays)


_device_checksums = jax.jit(_checksums)


def _numbers(tree: Any) -> Any:
    return jax.tree.map(int, jax.device_get(tree))


def _by_name(moments: Any) -> dict[str, Any]:
    """Leaves under names such as "head.kernel.mu", so that a checkpoint does not depend on how optax nests them."""
    leaves = jax.tree.leaves_with_path(moments)
    return {jax.tree_util.keystr((path[0], path[-1]), simple=True, separator="."): leaf for path, leaf in leaves}
