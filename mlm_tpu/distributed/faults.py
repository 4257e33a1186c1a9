"""XLA's run-time errors, put in terms of what the user can do."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from mlm_tpu.distributed import memory
from mlm_tpu.errors import Interrupted, UserError, first_line

_LOST_PEER = ("Gloo", "UNAVAILABLE", "DEADLINE_EXCEEDED", "heartbeat")


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if memory.ran_out(error):
            raise UserError(f"A device ran out of memory: {first_line(error)}\n{memory.REMEDY}") from None
        if jax.distributed.is_initialized() and any(sign in str(error) for sign in _LOST_PEER):
            raise Interrupted(f"Another host has stopped answering ({first_line(error)}).") from None
        raise
