"""Training steps compare phase by phase, whether they are predicted or traced."""

import pytest

import gemmscope
from engine.plan.ranges import step_range, variant_range
from tests.cli.test_screens import screen
from tests.helpers import plan_of
from tests.traces.made import RECORDED, TorchTrace
from tests.training.results import TINY, phase_us, step, usual

PHASES = {"aten::relu": 10, "autograd::engine::evaluate_function: ReluBackward0": 25}


def trace_of(folder, steps, micro_batches):
    trace, now = TorchTrace(), 0
    for _ in range(steps):
        for name, time_us in micro_batches * list(PHASES.items()):
            trace.op(name, now, now + 2).kernel("elementwise", now + 1, now + 3, time_us)
            now += 100
        trace.range("Optimizer.step#AdamW.step", now, now + 2).kernel("multi_tensor_apply", now + 1, now + 3, 7)
        now += 100
    return trace.imported(folder)


def test_a_trace_is_divided_by_its_training_steps(tmp_path, cli):
    traced, predicted = trace_of(tmp_path, steps=3, micro_batches=2), usual(step(**TINY))
    (pair,) = gemmscope.compare(traced, predicted).pairs
    assert {phase: each.a_us for phase, each in pair.phases.items()} == {"forward": 20, "backward": 50, "optimizer": 7}
    assert all(
        each.b_us == pytest.approx(phase_us(predicted.variants[0], phase)) for phase, each in pair.phases.items()
    )
    assert (pair.total.a_us, pair.reason) == (77, None)
    traced.save("a.json")
    predicted.save("b.json")
    assert "A, traced B, predicted" in screen(*cli("compare", "a.json", "b.json")[1:])
    assert "Phases of one training step" in cli("compare", "a.json", "b.json", "--details")[1]


def test_a_recorded_trace_has_the_steps_of_its_script():
    assert gemmscope.import_trace(RECORDED / "torch.json.gz").variants[0].options["training_steps"] == 2


def test_a_trace_whose_steps_were_not_counted_says_so(tmp_path):
    traced = trace_of(tmp_path, steps=3, micro_batches=1)
    del traced.variants[0].options["training_steps"]
    (pair,) = gemmscope.compare(traced, usual(step(**TINY))).pairs
    assert not pair.phases and "import it again" in pair.reason


def test_recomputation_slows_only_the_backward_pass():
    (pair,) = gemmscope.compare(usual(step(vocab=1024)), usual(step(vocab=1024, recompute="full"))).pairs
    assert [pair.phases[phase].verdict for phase in ("backward", "optimizer")] == ["slower", "same"]
    assert pair.phases["forward"].verdict != "slower"


def test_a_forward_pass_has_no_phases():
    assert not gemmscope.compare(usual(step(**TINY, mode="forward")), usual(step(**TINY))).pairs[0].phases


def test_a_capture_takes_its_phases_from_our_ranges(tmp_path):
    plan = plan_of(step(**TINY))
    trace = TorchTrace().range(variant_range(plan), 0, 10 * len(plan.steps) + 10)
    for place, each in enumerate(plan.steps, 1):
        trace.range(step_range(each), 10 * place, 10 * place + 2).kernel("kernel", 10 * place + 1, 10 * place + 3, 1)
    (variant,) = trace.imported(tmp_path).variants
    assert {each.name: each.phase for each in variant.steps} == {each.name: each.ops[0].phase for each in plan.steps}


def test_each_match_has_its_phase():
    a, b = usual(step(**TINY)), usual(step(**TINY | {"batch": 4}))
    table = gemmscope.compare(a, b).to_frame()
    assert dict(zip(table["a_steps"], table["phase"], strict=True)) == {s.name: s.phase for s in a.variants[0].steps}
    assert set(table["phase"]) == {"forward", "backward", "optimizer"}
