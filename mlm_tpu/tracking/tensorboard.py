"""TensorBoard's event files.

tensorboardX gives the messages, but its writer is not used: a full disk ends that writer's thread, and training then
waits on its queue for ever.
"""

import struct
import sys
import time
from pathlib import Path
from typing import Any


class Events:
    """A new file in `folder`. It tells TensorBoard to forget what earlier files hold of the steps after `step`."""

    def __init__(self, folder: Path, step: int) -> None:
        self._library = _tensorboardx()
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{step}"
        folder.mkdir(parents=True, exist_ok=True)
        self._append(file_version="brain.Event:2")
        self._append(step=step + 1, session_log={"status": "START"})

    def record(self, step: int, scalars: dict[str, float]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._append(step=step, summary={"value": values})

    def _append(self, **fields: Any) -> None:
        """One TFRecord: a length and a message, each followed by its checksum."""
        message = self._library.proto.event_pb2.Event(wall_time=time.time(), **fields).SerializeToString()
        with self._path.open("ab") as stream:
            for part in (struct.pack("<Q", len(message)), message):
                stream.write(part + struct.pack("<I", self._library.record_writer.masked_crc32c(part)))


def _tensorboardx() -> Any:
    """Where PyTorch is installed, as in Colab, tensorboardX would take seconds to import it for an annotation."""
    modules: dict[str, Any] = sys.modules
    is_hidden = modules.setdefault("torch", None) is None
    try:
        import tensorboardX.proto.event_pb2
        import tensorboardX.record_writer
    finally:
        if is_hidden:
            del modules["torch"]
    return tensorboardX
