from types import SimpleNamespace

import pytest

from mlm_tpu.batching.packing import Bucket
from mlm_tpu.training import speed
from mlm_tpu.training.feeding import DeviceBatch


def test_the_metrics_count_real_tokens_and_leave_pauses_out(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def loading():
        for _ in range(2):
            clock.now += 1
            yield DeviceBatch(Bucket(100, 8, 4), {}, tokens=300)

    meter = speed.Speedometer(lambda bucket: 1000, peak_flops=1500)
    for _ in meter.watch(loading()):
        clock.now += 4
        with meter.paused():
            clock.now += 50
    assert meter.read() == pytest.approx({"tokens_per_second": 60, "data_wait": 0.2, "mfu": 0.4})
