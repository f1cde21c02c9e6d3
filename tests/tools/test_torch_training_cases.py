"""The calibration's cases of PyTorch's training."""

import time
from itertools import islice

import pytest

from engine.plan.steps import Step
from engine.simulate.classify import kinds_of
from engine.simulate.kinds import TRAINING_KINDS
from engine.simulate.work import Table, work_of

torch = pytest.importorskip("torch")

from engine.tools.calibration.torch_timer import TorchTimer  # noqa: E402
from engine.tools.calibration.torch_training_cases import affordable_training_calls, training_programs  # noqa: E402


@pytest.fixture(scope="module")
def calls():
    return [op for program in islice(training_programs("0"), 10) for op in affordable_training_calls(program)]


def test_the_cases_are_of_every_kind_of_training_and_of_no_other(calls):
    assert set(kinds_of(Table.of([work_of(Step((op,), op.backend)) for op in calls]))) == set(TRAINING_KINDS)


def test_the_smallest_call_of_each_operator_runs_on_the_timers_operands(calls, monkeypatch):
    monkeypatch.setattr("engine.tools.calibration.torch_timer._POOL_BYTES", 1 << 22)
    by_size = sorted(calls, key=lambda op: -op.flops - 50 * sum(each.base.size for each in (*op.inputs, *op.results)))
    smallest, timer = {op.target: op for op in by_size}, TorchTimer("cpu")
    del smallest["_grouped_mm.default"]  # which takes minutes on the CPU
    assert len(smallest) > 25
    for op in smallest.values():
        if op.dtype.bits == 32 or "norm" not in op.target:  # the CPU keeps a norm's statistics in its input's dtype
            assert timer.prepared(op).host_us > 0


def test_the_hosts_time_leaves_out_the_profilers(calls, monkeypatch):
    monkeypatch.setattr("engine.tools.calibration.torch_timer._POOL_BYTES", 1 << 22)
    timer = TorchTimer("cpu")
    call = timer.prepared(min(calls, key=lambda op: sum(each.base.size for each in (*op.inputs, *op.results))))
    function, marks = call.function, []

    def slow_profiler(work):
        call.function = lambda **arguments: time.sleep(0.1) or function(**arguments)
        work(lambda: marks.append([]))
        call.function = function
        return marks

    monkeypatch.setattr("engine.tools.calibration.torch_timer.activities", slow_profiler)
    (found,) = timer.times([call])
    assert marks and 0 < found.host_us < 1e5
