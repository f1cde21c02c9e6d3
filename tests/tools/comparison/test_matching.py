import time
from collections import Counter
from itertools import product

import pytest

import engine
from engine.result.traced_records import Unfused
from engine.tools.comparison.compare import compare
from engine.tools.comparison.folding import fold_matches
from engine.traces.gemm_workload import workload_text
from tests.helpers import timed_alone
from tests.tools.comparison.made import only, outline, pair_of, recorded, step, variant

BERT, TORCH = "traces/bert.json", "tests/data/traces/torch.json.gz"
SQUARE, WIDE, TALL = (64, 64, 64), (64, 256, 64), (256, 64, 64)


def traced(name, time_us, shape=None, **fields):
    return step(name, time_us, shape, "traced", **fields)


def test_every_step_is_in_one_row_so_that_the_rows_add_up():
    results = [timed_alone(recorded(name)) for name in (BERT, "traces/mlp.json", "traces/bert-capture.sqlite", TORCH)]
    ends = [only(result, v.id) for result in results for v in (result.variants[0], *result.variants[4:])]
    for a, b in product(ends, ends):
        (pair,) = compare(a, b).pairs
        for source, sides in ((a, [m.a for m in pair.matches if m.a]), (b, [m.b for m in pair.matches if m.b])):
            (own,) = source.variants
            assert Counter(name for side in sides for name in side.steps) == Counter(s.name for s in own.steps)
            steps = own.options["training_steps"] if pair.phases else 1
            assert steps * sum(side.total_us for side in sides) == pytest.approx(own.steps_time_us)


def test_a_fused_step_matches_the_steps_it_replaces_and_not_its_namesake():
    bert = recorded(BERT)
    unfused, fused = only(bert, "cublas/none/fp16"), only(bert, "best/full/fp16")
    (pair,) = compare(unfused, fused).pairs
    replaced = ["layer3.attn.scores", "layer3.attn.softmax", "layer3.attn.context"]
    (match,) = [match for match in pair.matches if match.b.steps == ["layer3.attn.scores"]]
    assert (match.by, match.a.steps, match.a.kernels, match.b.kernels) == ("covers", replaced, 3, 1)
    assert match.a.time_us == pytest.approx(sum(s.in_pass_us for s in unfused.variants[0].steps if s.name in replaced))
    folded = fold_matches(pair.matches)
    assert [(each.name, len(each.matches)) for each in folded[:2]] == [("attn.scores", 12), ("mlp.up", 12)]
    before_us, after_us = (
        sum(s.in_pass_us for s in each.variants[0].steps if s.name.endswith(("scores", "softmax", "context")))
        for each in (unfused, fused)
    )
    assert folded[0].impact_us == pytest.approx(after_us - before_us)


def test_steps_fused_differently_on_both_sides_make_one_group():
    a = [step("l.out", 10, covers=["l.out", "l.add"]), step("l.norm", 4)]
    b = [step("l.out", 8), step("l.add", 5, covers=["l.add", "l.norm"]), step("l.quantise", 2)]
    pair = pair_of(a, b)
    assert outline(pair) == [("covers", ["l.out", "l.norm"], ["l.out", "l.add"]), ("only_b", None, ["l.quantise"])]
    assert [(m.per_call.verdict, m.impact_us) for m in pair.matches] == [("faster", -1), ("unknown", 2)]


def test_a_step_whose_shape_changed_still_matches_and_says_so():
    a = [step("head", 3000, (4096, 50257, 768), dtype="fp16"), step("l.norm", 4, bytes=100)]
    b = [step("head", 440, (4096, 50304, 768), dtype="bf16"), step("l.norm", 8, bytes=200)]
    assert [(match.by, match.notes) for match in pair_of(a, b).matches] == [
        ("name", ["shape 4096x50257x768 -> 4096x50304x768", "dtype fp16 -> bf16"]),
        ("name", ["another size"]),
    ]


def test_a_traced_gemm_matches_its_padded_form():
    pair = pair_of([traced("head.mm 8x1001x64", 30, (8, 1001, 64))], [traced("head.mm 8x1008x64", 9, (8, 1008, 64))])
    assert [(match.by, match.notes) for match in pair.matches] == [("name", ["shape 8x1001x64 -> 8x1008x64"])]


def test_a_row_put_above_unnamed_rows_does_not_shift_their_matches():
    a = [step("gemm0", 1, SQUARE), step("gemm1", 4, WIDE)]
    b = [step("gemm0", 5, TALL), step("gemm1", 1, SQUARE), step("gemm2", 4, WIDE)]
    assert outline(pair_of(a, b)) == [
        ("shape", ["gemm0"], ["gemm1"]),
        ("shape", ["gemm1"], ["gemm2"]),
        ("only_b", None, ["gemm0"]),
    ]
    assert outline(pair_of(a[:1], b[:1])) == [("name", ["gemm0"], ["gemm0"])]


def test_against_a_trace_a_shape_takes_its_bias_along_and_is_compared_for_one_call():
    ours = [each for n in "01" for each in (step(f"l{n}.out", 10, SQUARE), step(f"l{n}.out.bias", 2))]
    ours += [step("l1.act", 3, ops=["relu"]), step("l1.qkv", 20, (64, 192, 64))]
    pair = pair_of(ours, [traced("f.addmm 64x64x64", 20, SQUARE, ops=["gemm", "bias"], count=80)])
    match, relu, packed = pair.matches
    assert (match.by, match.a.steps) == ("shape", ["l0.out", "l0.out.bias", "l1.out", "l1.out.bias"])
    assert (match.a.calls, match.a.time_us, match.b.calls, match.b.total_us) == (2, 12, 80, 1600)
    assert (match.per_call.verdict, match.impact_us, match.notes) == ("slower", 16, ["other counts"])
    assert (relu.by, packed.by) == ("only_a", "only_a")
    assert "three calls of 64x64x64" in packed.notes[0]
    assert (pair.matched.a_us, pair.matched.b_us, pair.a.matched_share) == (24, 40, 24 / 47)
    assert (pair.total.verdict, pair.total.change_us) == ("unknown", None)


@pytest.mark.parametrize(
    ("gelus", "steps", "notes"), [(1, ["f.mm", "f.gelu"], []), (2, ["f.mm"], ["only A has gelu"])], ids=str
)
def test_a_traces_activation_joins_its_gemm_only_if_all_its_calls_follow_it(gelus, steps, notes):
    theirs = variant(
        traced("f.mm", 10, WIDE),
        traced("f.gelu", 3, ops=["gelu"], count=gelus),
        unfused=[Unfused(after="f.mm", step="f.gelu", count=1, total_us=3)],
    )
    match = pair_of([step("l.up", 11, WIDE, ops=["gemm", "gelu"])], theirs).matches[0]
    assert (match.b.steps, match.notes) == (steps, notes)


def test_equal_gemms_are_told_apart_by_their_epilogues():
    ours = [step("one", 1, WIDE), step("two", 1, WIDE), step("two.bias", 1)]
    theirs = [traced("f.addmm", 2, WIDE, ops=["gemm", "bias"]), traced("f.mm", 1, WIDE)]
    assert outline(pair_of(ours, theirs)) == [("shape", ["one"], ["f.mm"]), ("shape", ["two", "two.bias"], ["f.addmm"])]


def test_numbered_steps_of_a_trace_pair_in_turn_or_else_as_one():
    a = [traced("f.add", 1), traced("f.add~2", 9)]
    assert outline(pair_of(a, a)) == [("name", ["f.add"], ["f.add"]), ("name", ["f.add~2"], ["f.add~2"])]
    (match,) = pair_of(a, [traced("f.add", 5, count=2)]).matches
    assert (match.a.time_us, match.b.time_us, match.per_call.verdict) == (5, 5, "same")


def test_a_trace_matches_the_unfused_run_of_its_own_gemms(tmp_path):
    trace, path = recorded(TORCH), tmp_path / "gemms.yaml"
    path.write_text(workload_text(trace, path)[0])
    run = engine.profile(path, device="h100", backend="cublaslt", fusion="none", error=False)
    (pair,) = compare(trace, run).pairs
    matched = [match for match in pair.matches if match.a and match.b]
    assert [match.b.ops for match in pair.matches if match.by == "only_b"] == [["quantise"]]
    assert sum(len(match.a.steps) for match in matched) == sum(bool(s.gemm) for s in trace.variants[0].steps)
    for match in matched:
        assert (match.a.gemm, match.a.dtype, match.a.ops) == (match.b.gemm, match.b.dtype, match.b.ops)
        assert match.a.calls == match.b.calls


def test_one_slow_layer_is_not_folded_away():
    a = [step(f"layer{n}.up", 10, WIDE) for n in range(4)]
    b = [step(f"layer{n}.up", 20 if n == 2 else 10, WIDE) for n in range(4)]
    assert [(each.name, each.impact_us) for each in fold_matches(pair_of(a, b).matches)] == [
        ("layer2.up", 10),
        ("up", 0),
    ]


def test_time_grows_in_proportion_to_the_steps():
    def seconds(count):
        ours = [step(f"gemm{n}", 1, (n % (count // 2) + 1, 8, 8)) for n in range(count)]
        shifted = [step(f"gemm{n}", 1, (n % 7 + 2, 8, 8)) for n in range(count)]
        times = []
        for _ in range(2):
            start = time.process_time()
            fold_matches(pair_of(ours, shifted).matches)
            times.append(time.process_time() - start)
        return min(times)

    assert seconds(4000) < 50 * seconds(250)
