"""Links are fitted to logs of nccl-tests, which are written here for a machine whose times are a known formula."""

import json
import re

import numpy as np
import pytest

from benchmarks.simulator import kept_runs
from engine.graph.transfer import Transfer
from engine.simulate.catalogue import load_profile, profile_of, shipped
from engine.simulate.collectives import gpus_per_node, predict_transfer
from engine.tools.calibration.link_fit import Series, fit_curve, fit_links
from engine.tools.calibration.nccl_log import read_log
from tests.tools.messages import names

SIZES = [2**power for power in range(3, 31)]
H100 = "NVIDIA H100 80GB HBM3"
ALL_REDUCE = Series("all_reduce", "nccl", 8)
OPS = {"all_reduce": "all_reduce", "all_gather": "all_gather", "reduce_scatter": "reduce_scatter"}
OPS |= {"alltoall": "all_to_all", "sendrecv": "send"}


def true_us(size):
    return 30 + size / 40e3


def log(program="all_reduce", ranks=8, hosts=1, year=2025, checked=True, sizes=SIZES, gpu=H100):
    """Versions of 2025 name the test, and those of 2020 have no groups, and only the columns that the test needs."""
    share = {"all_reduce": 2 - 2 / ranks, "sendrecv": 1, "broadcast": 1}.get(program, 1 - 1 / ranks)
    redop = "sum" if program in ("all_reduce", "reduce_scatter", "sendrecv") else "none" if year > 2020 else ""
    has_root = year > 2020 or program == "broadcast"
    root = (0 if program == "broadcast" else -1) if has_root else ""
    wrong = "N/A" if not checked else "0" if year > 2020 else "2e-07"
    lines = [f"# Collective test starting: {program}_perf"] if year >= 2025 else []
    lines += ["# nThread 1 nGpus 1 minBytes 8", "#", "# Using devices"]
    for rank in range(ranks):
        group, host = "Group  0 " if year > 2020 else "", f"7node{rank * hosts // ranks}"
        lines.append(f"#  Rank {rank:2} {group}Pid    41 on {host:>10} device  {rank % 8} [0x1b] {gpu}")
    lines.append(f"#   size   count   type   redop   {'root' * has_root}" + "   time   algbw   busbw #wrong" * 2)
    for size in (0, *sizes):
        algbw = size / true_us(size) / 1e3
        figures = f"  {true_us(size):7.1f}  {algbw:6.2f}  {algbw * share:6.2f}"
        in_place = "N/A" if program in ("alltoall", "sendrecv") else wrong
        lines.append(
            f"{size:12}  {size // 4:12}  float  {redop:>6}  {root:>6}{figures} {wrong:>6}{figures} {in_place:>6}"
        )
    return "\n".join([*lines, "# Avg bus bandwidth    : 20", ""])


@pytest.fixture
def read(tmp_path):
    def written(text, name="run.log", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_log(tmp_path / name)

    return written


def test_a_curve_passes_by_outliers_and_goes_on_at_the_bandwidth():
    times = {size: true_us(size) * (3 if size in (8, 4096) else 1) for size in SIZES}
    curve = fit_curve(ALL_REDUCE, times)
    sizes = [8, 4096, 3 * 10**6, 10**8, 10**11]
    assert list(map(curve.time_us, sizes)) == pytest.approx(list(map(true_us, sizes)), rel=0.04)


def test_the_score_is_of_sizes_that_the_fit_did_not_see():
    """A fit that is scored on its own sizes would miss by less than the noise, whose mean is 8%."""
    noise = np.random.default_rng(0)
    measured = {
        ALL_REDUCE._replace(ranks=ranks): {size: true_us(size) * noise.lognormal(0, 0.1) for size in SIZES}
        for ranks in range(2, 10)
    }
    fit, score = fit_links(measured, "nccl-tests", None)
    assert score.count == 8 * 26 and 0.08 < score.mean < 0.12 and 0.85 <= score.covered <= 0.95
    assert (fit.low, fit.high) == pytest.approx((0.83, 1.2), abs=0.05)


@pytest.mark.parametrize("ranks", [2, 8, 128])
@pytest.mark.parametrize("year", [2020, 2023, 2025])
def test_each_test_in_a_file_is_told_with_or_without_its_name(read, year, ranks):
    tests, notices = read("".join(log(program, ranks, year=year) for program in OPS))
    assert [test.series.op for test in tests] == list(OPS.values()) and not notices
    assert [test.series.ranks for test in tests] == [ranks] * 4 + [2] and {test.gpu for test in tests} == {H100}
    assert all(test.times == [(size, round(true_us(size), 1)) for size in SIZES] for test in tests)


def test_a_name_settles_what_the_figures_cannot(read):
    text = log("alltoall", year=2023, checked=False)
    assert read(text, "All-To-All.txt")[0][0].series.op == "all_to_all"
    assert read(f"$ ./build/all_gather_perf -g 8\n{text}")[0][0].series.op == "all_gather"
    assert read(f"{text}# Collective test concluded: alltoall_perf_mpi\n")[0][0].series.op == "all_to_all"


@pytest.mark.parametrize(
    ("pattern", "replacement", "encoding"),
    [
        ("\n", "\r\n", "utf-16"),
        ("(?m)^", "[1,0]<stdout>:", "utf-8"),
        ("(?m)^", " 0: ", "utf-8"),
        ("(?m)^", "2026-03-01T10:00:00.123Z ", "utf-8"),
        (" +", "\t", "utf-8-sig"),
        ("\n", "\nother:41:52 [3] NCCL INFO Channel 00 : 3[3] -> 4[4] via P2P\n", "utf-8"),
        (" -1 ", " -17node0:41:41 [0] NCCL INFO AllReduce: opCount 0\n ", "utf-8"),
    ],
)
def test_a_log_reads_the_same_as_people_save_it(read, pattern, replacement, encoding):
    assert read(re.sub(pattern, replacement, log(hosts=2)), encoding=encoding) == read(log(hosts=2))


def test_a_cut_row_and_another_test_are_left_out_aloud(read):
    text = log("broadcast", year=2020) + log()
    (test,), notices = read(text[: text.rindex("1073741824") + 48])
    assert test.times[-1][0] == 2**29 and len(notices) == 2 and "test 1" in notices[0] and "cut" in notices[1]


def test_logs_give_a_gpus_profile_the_users_curves(cli, tmp_path):
    (tmp_path / "slurm-7.out").write_text(log())
    (tmp_path / "pod.log").write_text(log("all_gather", ranks=8, hosts=2))
    status, out, err = cli("calibrate", "--from", "slurm-7.out", "--name", "node", "--credit", "Ours")
    assert (
        status == 0
        and "collectives" in out
        and "cuBLAS" not in out
        and "profile h100" in err
        and "--device node" in err
    )
    assert "Kept all_reduce" in cli("calibrate", "--from", "pod.log", "--gpu", "node", "--name", "pod")[2]
    node, pod = load_profile("node"), load_profile("pod")
    assert node.fits == shipped("h100").fits and (gpus_per_node(node), gpus_per_node(pod)) == (8, 4)
    for profile, op in ((node, "all_reduce"), (pod, "all_gather")):
        found = predict_transfer(profile, Transfer(op, 10**7, 8))
        assert found.time_us == pytest.approx(280, rel=0.02) and found.outside is None
    assert len(pod.links.fit.curves) == 2
    listed = {row["name"]: row for row in json.loads(cli("devices", "--format", "json")[1])["profiles"]}
    assert listed["node"]["collectives_error"] < 0.02 and listed["node"]["links_credit"] == "Ours"
    assert listed["t4"]["collectives_error"] is None


def test_a_measured_run_uses_the_links_of_a_gpu_that_was_fitted_to_a_table(cli, tmp_path):
    (tmp_path / "a.log").write_text(log(gpu=shipped("a100").gpu))
    assert cli("calibrate", "--from", "a.log")[0] == 0 and profile_of(shipped("a100").gpu)[0].name == "my-a100"


def test_kernels_and_links_are_fitted_together_and_neither_loses_the_other(cli, tmp_path):
    whole = kept_runs("h100")[0]
    steps = [s for s in whole.steps if (s.family, s.work.backend, s.work.dtype) == ("linear", "cublas", "bf16")]
    whole.model_copy(update={"steps": steps}).save(tmp_path / "kept")
    (tmp_path / "a.log").write_text(log())
    status, out, _ = cli("calibrate", "--from", "a.log", "--from", "kept")
    first = load_profile("my-h100")
    assert status == 0 and "collectives" in out and "cuBLAS GEMMs" in out and first.links.fit.source == "nccl-tests"
    assert "keeps the links" in cli("calibrate", "--from", "kept")[2] and load_profile("my-h100").links == first.links
    status, _, err = cli("calibrate", "--from", "a.log", "--gpu", "h100")
    assert status == 2 and names(err, "my-h100 replaced --name") and load_profile("my-h100").fits == first.fits


def test_a_log_of_another_gpu_is_warned_about(cli, tmp_path):
    (tmp_path / "a.log").write_text(log())
    status, _, err = cli("calibrate", "--from", "a.log", "--gpu", "l4")
    assert status == 0 and f"Warning: a log is of {H100}" in err


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "table nccl-tests .csv"),
        (log(sizes=[]), "times cut"),
        (log(sizes=[2**25]), "sizes -b"),
        (log(sizes=SIZES[:10]), "sizes 4,096 -e"),
        (log(ranks=1), "one GPU MPI=1"),
        (log("broadcast"), "broadcast_perf all_reduce_perf"),
        (log("alltoall", year=2023, checked=False), "all_gather_perf alltoall_perf line"),
        (log(gpu="Tesla V100-SXM2-16GB"), "V100 --gpu"),
        (log().replace(" time ", " cputime "), "host's -C"),
        (re.sub(".*Rank.*\n", "", log()), "Rank lines"),
        (re.sub(".*Rank  [2-7].*\n", "", log()), "2 ranks Rank"),
    ],
    ids=lambda value: value if len(value) < 50 else "log",
)
def test_a_bad_log_is_explained_and_writes_nothing(cli, tmp_path, text, named):
    (tmp_path / "run.log").write_text(text)
    status, _, err = cli("calibrate", "--from", "run.log")
    assert status == 2 and names(err, f"run.log {named}")
    assert [file.name for file in tmp_path.rglob("*")] == ["run.log"]


def test_a_test_that_got_wrong_values_is_warned_about(read):
    assert not read(log())[1] and not read(log(year=2020))[1]
    (test,), (notice,) = read(log().replace("      0\n", "     52\n", 1))
    assert test.times and "got wrong values" in notice
