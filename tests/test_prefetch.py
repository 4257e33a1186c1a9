import threading
import time
from contextlib import closing
from itertools import count

import pytest

from mlm_tpu.prefetch import map_ahead

TIMEOUT_SECONDS = 10


def test_results_keep_their_order_when_a_later_call_finishes_first():
    second_finished = threading.Event()

    def square(number):
        if number == 0:
            assert second_finished.wait(TIMEOUT_SECONDS)
        if number == 2:  # Its worker has finished 1, since the other still waits in 0.
            second_finished.set()
        return number**2

    assert list(map_ahead(square, range(6), workers=2, ahead=2)) == [0, 1, 4, 9, 16, 25]


@pytest.mark.parametrize("length", [0, 2])
def test_fewer_items_than_the_lookahead_are_all_mapped(length):
    assert list(map_ahead(str, range(length), workers=2, ahead=4)) == ["0", "1"][:length]


@pytest.mark.parametrize("ahead", [0, 3])
def test_exactly_ahead_items_are_taken_beyond_the_awaited_one(ahead):
    taken = []

    def endless_items():
        for number in count():
            taken.append(number)
            yield number

    with closing(map_ahead(str, endless_items(), workers=2, ahead=ahead)) as results:
        for awaited in range(5):
            assert next(results) == str(awaited)
            assert taken[-1] == awaited + ahead


def test_an_error_reaches_the_consumer_in_place_of_its_result():
    results = map_ahead(int, ["1", "2", "three", "4"], workers=2, ahead=3)
    assert next(results) == 1
    assert next(results) == 2
    with pytest.raises(ValueError, match="three"):
        next(results)


def test_closing_cancels_the_pending_calls_without_waiting_for_the_running_one():
    running = threading.Event()
    release = threading.Event()
    worker_of = {}

    def block_after_the_first(number):
        worker_of[number] = threading.current_thread()
        if number > 0:
            running.set()
            release.wait(TIMEOUT_SECONDS)

    results = map_ahead(block_after_the_first, range(10), workers=1, ahead=4)
    next(results)
    assert running.wait(TIMEOUT_SECONDS)

    start = time.monotonic()
    results.close()
    assert time.monotonic() - start < TIMEOUT_SECONDS / 2

    release.set()
    worker_of[1].join(TIMEOUT_SECONDS)
    assert list(worker_of) == [0, 1]
