import csv
import io
import json
import re
from pathlib import Path

import pytest

import engine
from engine.tools.comparison.compare import compare
from tests.tools.comparison.made import ROOT, only, recorded, result, step, variant
from tests.tools.messages import names

MLP = ROOT / "traces/mlp.json"
WRONG = step("x", None, status="wrong")


def timed(time_us, id="v"):
    return variant(step("x", time_us), id=id)


def skipped(id):
    return [{"id": id, "reason": "out of memory"}]


@pytest.fixture
def compared(cli):
    def run(a, b, *options, ids=("", "")):
        a.save("a.json")
        b.save("b.json")
        return cli("compare", f"a.json{ids[0]}", f"b.json{ids[1]}", *options)

    return run


def paired(out):
    return [(pair["a"]["id"], pair["b"]["id"]) for pair in json.loads(out)["pairs"]]


@pytest.mark.parametrize(
    ("a", "b", "ids", "pairs", "unpaired"),
    [
        ("xyz", "zwx", ("", ""), ["xx", "zz"], ["y of A", "w of B"]),
        ("x", "y", ("", ""), ["xy"], []),
        ("x", "yz", ("", ""), ["xy", "xz"], []),
        ("xy", "y", ("", ""), ["yy"], ["x of A"]),
        ("xy", "xy", ("", "#y"), ["yy"], []),
        ("xy", "xy", ("#x", "#y"), ["xy"], []),
    ],
)
def test_variants_pair(compared, a, b, ids, pairs, unpaired):
    a, b = (result(*(timed(1, id) for id in side)) for side in (a, b))
    status, out, err = compared(a, b, "--format", "json", ids=ids)
    assert (status, paired(out), re.findall(r"\w of [AB]", err)) == (0, list(map(tuple, pairs)), unpaired)


def test_a_variant_is_set_against_the_others_of_its_file(cli):
    _, out, _ = cli("compare", f"{MLP}#cublas/none/fp16", MLP, "--format", "json")
    assert paired(out) == [("cublas/none/fp16", each.id) for each in recorded("traces/mlp.json").variants[1:]]


@pytest.mark.parametrize(
    ("b", "named"),
    [
        (result(timed(1, "p"), timed(1, "q")), "(v, w) (p, q) FILE#ID"),
        (result(timed(1, "p"), skipped=skipped("v")), "B skipped v memory"),
        (result(), "B variant ran"),
    ],
)
def test_when_nothing_pairs_the_error_says_why(compared, b, named):
    status, out, err = compared(result(timed(1), timed(1, "w")), b, "--fail-over", "5%")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert names(err, named)


@pytest.mark.parametrize(
    ("b", "limit", "status", "named"),
    [
        (result(timed(106)), "5%", 1, "error: v 100.0 106.0 measured +6.0%"),
        (result(timed(106)), "5%", 1, "error: x (+6.0 us)"),
        (result(timed(104)), "5%", 0, "Passed"),
        (result(timed(50)), "0", 0, "Passed"),
        (result(timed(101.5)), "0.5 %", 0, "warning: v 0.5% noise"),
        (result(variant(step("x", 110), time_us=101)), "5%", 0, "warning: x (+10.0 us)"),
        (result(variant(step("x", 50), step("y", 50))), "5%", 0, "warning: 50% B's"),
        (result(variant(step("x", 100), status="overflow")), "5%", 0, "warning: B overflows"),
        (result(variant(WRONG)), "5%", 1, "error: v B's wrong"),
        (result(timed(100), variant(WRONG, id="new")), "5%", 1, "error: new: wrong"),
        (result(variant(step("y", 100))), "5%", 1, "error: v matches"),
        (result(variant(step("f.add", 1, source="traced"))), "5%", 1, "error: v totals"),
    ],
)
def test_the_gate(compared, b, limit, status, named):
    code, out, err = compared(result(timed(100)), b, "--fail-over", limit, "--format", "json")
    assert (code, json.loads(out)["gate"]["passed"]) == (status, status == 0)
    assert names(err, named)
    assert compared(result(timed(100)), b)[0] == 0


@pytest.mark.parametrize(("lost", "named"), [([], "B lacks"), (skipped("w"), "B skipped memory")])
def test_the_gate_fails_a_variant_that_b_lost_unless_the_user_chose_another(compared, lost, named):
    a, b = result(timed(1), timed(1, "w")), result(timed(1), skipped=lost)
    status, _, err = compared(a, b, "--fail-over", "5%")
    assert status == 1
    assert names(err.splitlines()[-1], f"error: w {named}")
    assert compared(a, b, "--fail-over", "5%", ids=("", "#v"))[0] == 0


def test_the_gate_is_not_passed_by_dropping_work_or_by_a_stand_in(compared):
    a = result(variant(step("x", 10), step("y", 90)))
    status, _, err = compared(a, result(variant(step("x", 50))), "--fail-over", "5%")
    assert (status, names(err, "error: x (+40.0 us)")) == (1, True)
    several, other = result(timed(1), timed(1, "w")), result(timed(1, "p"))
    assert compared(several, other, "--fail-over", "5%")[0] == 2
    assert compared(several, other, "--fail-over", "5%", ids=("", "#p"))[0] == 0


@pytest.mark.parametrize(
    ("limit", "named"),
    [
        ("5", "--fail-over (5) 5%"),
        ("0.05", "--fail-over (0.05) 5% 0.05%"),
        *((bad, "--fail-over percentage") for bad in ("-5%", "nan%", "", "5%%")),
    ],
)
def test_an_unclear_limit_is_refused(cli, limit, named):
    status, out, err = cli("compare", MLP, MLP, f"--fail-over={limit}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert names(err, named)


def test_a_count_beyond_any_float_is_bad_input(compared):
    huge = timed(1)
    huge.steps[0].count = 10**400
    status, _, err = compared(result(timed(1)), result(huge))
    assert (status, "steps.0.count" in err) == (2, True)


def test_out_saves_the_json_but_never_over_an_input(compared):
    a, b = result(timed(1)), result(timed(2))
    _, out, _ = compared(a, b, "--format", "json", "--out", "c.json")
    saved = json.loads(Path("c.json").read_text())
    assert saved == json.loads(out)
    assert (saved["type"], saved["format"], saved["pairs"][0]["total"]["relative"]) == ("comparison", 1, 1)
    assert compared(a, b, "--out", "./b.json", ids=("", "#v"))[0] == 2
    assert engine.Result.load("b.json") == b


def test_names_stay_text_and_what_is_unknown_stays_empty(compared):
    name = "=1+1[red]\x1b[2J"
    a, b = result(variant(step(name, 4), step("x", 1), step("gone", 1))), result(variant(step(name, 3), WRONG))
    first, wrong, gone = csv.DictReader(io.StringIO(compared(a, b, "--format", "csv")[1]))
    assert (first["a_steps"], first["change_us"], first["verdict"], first["b_source"]) == (
        f"'{name}", "-1.0", "faster", "measured",
    )  # fmt: skip
    assert (wrong["b_time_us"], wrong["impact_us"], wrong["verdict"]) == ("", "", "unknown")
    assert (gone["by"], gone["b_total_us"]) == ("only_a", "")
    _, out, err = compared(b, a)
    assert ("=1+1[red] [2J" in out, "WRONG" in out, "\x1b" in out + err) == (True, True, False)


def test_the_table_shows_time_kernels_error_and_memory(cli):
    bert = ROOT / "traces/bert.json"
    _, out, _ = cli("compare", f"{bert}#cublas/none/fp16", f"{bert}#best/full/fp16", "--details")
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert "attn.scores fused 3:1 faster 12 88.0 us 17.0 us -80.7% -852 us 3 -> 1 3.6e-04 -> 3.2e-04" in rows
    assert "faster 2.86 ms 1.33 ms -53.3% 0.9% 192 -> 60 2.0e-03 -> 1.6e-03 330.2 MiB -> 228.2 MiB" in " ".join(rows)


def test_a_lower_clock_is_told(compared):
    a = only(recorded("traces/mlp.json"), "best/full/fp16")
    b = a.model_copy(deep=True)
    b.variants[0].clocks = b.variants[0].clocks.model_copy(update={"sm_mhz": 1950})
    assert "sm_mhz 1980 -> 1950" in compared(a, b, "--details")[1]


def test_differences_of_machine_and_workload_are_told_in_any_format(compared):
    a = only(recorded("traces/mlp.json"), "best/full/fp16")
    b = a.model_copy(deep=True)
    b.environment |= {"cublas": "13.2.0", "power_limit_w": 350.0, "created": "later", "driver": None}
    b.workload["batch"] = 7
    for style, stream in (("table", 1), ("csv", 2)):
        told = compared(a, b, "--format", style)[stream]
        assert sorted(re.findall(r"(?m)(?:: |; )(\w+) (\S+) -> (\S+)(?=;|\.$)", told)) == [
            ("batch", str(a.workload["batch"]), "7"),
            ("cublas", "13.1.0", "13.2.0"),
            ("power_limit_w", "700.0", "350.0"),
        ]


def test_a_prediction_differs_by_the_gpu_of_its_profile():
    comparison = compare(recorded("traces/mlp.json"), engine.profile("mlp", device="h200", error=False))
    (gpu,) = [each for each in comparison.differences if each.field == "gpu"]
    assert ("H100" in gpu.a, "H200" in gpu.b) == (True, True)
    assert ("source", "measured", "predicted") in [(d.field, d.a, d.b) for d in comparison.pairs[0].differences]


def test_lists_of_other_rows_differ():
    a, b = (result(timed(1), workload={"kind": "gemm", "gemms": [{"m": m}]}) for m in (1, 2))
    assert [(each.field, each.b) for each in compare(a, b).differences] == [("gemms", "another list of 1")]
    assert compare(a, a).differences == []
