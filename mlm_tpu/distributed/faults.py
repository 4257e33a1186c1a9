"""XLA's run-time errors, put in terms of what the user can do."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from mlm_tpu.distributed import memory
from mlm_tpu.errors import Interrupted, UserError, first_line

_SIGNS_OF_A_LOST_HOST = ("Gloo", "UNAVAILABLE", "DEADLINE_EXCEEDED", "heartbeat")


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if memory.is_out_of_memory(error):
            raise UserError(f"A device ran out of memory: {first_line(error)}\n{memory.REMEDY}") from None
        if jax.distributed.is_initialized() and any(sign in str(error) for sign in _SIGNS_OF_A_LOST_HOST):
            raise Interrupted(f"Another host has stopped answering ({first_line(error)}).") from None
        raise
