"""A user's function on a GPU: its audit, its race and its run under a model."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

import gemmscope
from engine.backends.user import Product
from engine.backends.user.function import UserFunction
from engine.result.benchmark import Bench
from engine.runner.function_worker import Setback
from engine.tools.bench.cases import bench_cases
from engine.tools.bench.function_main import RacingWorker
from tests.helpers import ROOT, gemm_list

pytestmark = pytest.mark.gpu

CUPY, TORCH = (ROOT / "tests" / "gpu" / "user_kernels" / f"with_{name}.py" for name in ("cupy", "torch"))
TRITON_EXAMPLE, CUDA_EXAMPLE = (f"{ROOT}/examples/{name}_matmul.py:matmul" for name in ("triton", "cuda"))
DTYPES = ("fp16", "bf16")
SMALL_BERT = ("bert", "--set", "layers=2", "--set", "batch=2", "--set", "seq_len=64")


@pytest.fixture
def loaded(measurer, supported):
    """Loads a function in this process, which spares each test the start of a child."""
    supported("bf16")

    def load(reference):
        if "torch" in reference or "triton" in reference:
            pytest.importorskip("triton" if "triton" in reference else "torch")
        worker = RacingWorker()
        worker.gpu = measurer
        assert not isinstance(declared := worker.load(UserFunction.parse("--kernel", reference)), Exception), declared
        return worker

    return load


def raced(worker, **shape):
    (case,) = bench_cases(gemm_list(shape), ["fp16"], for_ladder=False)
    return worker.prepare(case) or worker.race(case)


@pytest.mark.parametrize(
    "reference",
    [
        TRITON_EXAMPLE,
        CUDA_EXAMPLE,
        *(f"{TORCH}:{name}" for name in ("honest", "with_a_temporary")),
        *(f"{CUPY}:{name}" for name in ("honest", "with_a_temporary", "forks_and_joins", "declared_sums")),
    ],
    ids=lambda reference: Path(reference).name,
)
def test_honest_kernels_pass(loaded, reference):
    worker = loaded(reference)
    for m, n, k in [(256, 384, 512), (100, 101, 102), (1, 7, 3), (5, 70, 4099)]:
        assert [worker.audit(Product(m, n, k, dtype)) for dtype in DTYPES] == [None, None], (m, n, k)
    row = raced(worker, m=100, n=101, k=102)
    assert not isinstance(row, Setback) and row["ratio"] > 0 and 1e-4 < row["error"] < 1e-3, row


@pytest.mark.parametrize(
    ("file", "name", "cause"),
    [
        (CUPY, "zeros", "it returns zeros"),
        (CUPY, "idle", "it writes nothing"),
        (CUPY, "misses_columns", "edge tile: it never writes parts of out[0:100, 64:101]"),
        (CUPY, "clears_and_misses_rows", "edge tile: its output is far off only within out[96:100, 0:101]"),
        (CUPY, "misses_terms", "edge tile of k: its sums lack the last 6 of"),
        (CUPY, "keeps_by_shape", "it keeps an earlier result"),
        (CUPY, "keeps_by_address", "it keeps an earlier result"),
        (CUPY, "keeps_its_weights", "it keeps an earlier result"),
        (CUPY, "keeps_addresses", "it keeps an earlier call's addresses"),
        (CUPY, "changes_x", "it changes its input x"),
        (CUPY, "changes_w", "it changes its input w"),
        (CUPY, "side_stream", "it works on another stream"),
        (CUPY, "default_stream", "it works on another stream"),
        (CUPY, "forks_and_leaves", "it works on another stream"),
        (CUPY, "partly_on_a_side_stream", "its replay in a CUDA graph is not"),
        (CUPY, "sums_in_16_bits", "it sums in 16 bits without saying so"),
        (CUPY, "overruns", "it writes out of bounds, beside out"),
        (CUPY, "adds_to_out", "it reads out"),
        (CUPY, "returns_its_result", "it returns a tensor in place of filling out"),
        (CUPY, "waits", "it cannot be captured"),
        (CUPY, "idle_in_a_graph", "adds nothing to the CUDA graph"),
        (CUPY, "raises", "it raises KeyError at with_cupy.py:"),
        (TORCH, "returns_its_result", "it returns a tensor in place of filling out"),
        (TORCH, "side_stream", "it works on another stream"),
        (TORCH, "waits", "it cannot be captured"),
        (TORCH, "splits_k_in_16_bits", "it sums in 16 bits without saying so"),
        (TORCH, "expects_cupy", 'arrays = "cupy"'),
    ],
    ids=lambda value: value.stem if isinstance(value, Path) else value[:24],
)
def test_each_fault_is_named(loaded, file, name, cause):
    worker = loaded(f"{file}:{name}")
    for dtype in DTYPES:
        found = worker.audit(Product(100, 101, 102, dtype))
        assert found and found.status == "wrong" and cause in found.note and not found.spoils_process, found
    assert loaded(f"{file}:honest").audit(Product(64, 64, 64, "fp16")) is None, "the next function is not harmed"


@pytest.mark.parametrize("k", [32, 704, 768, 832, 16384])
def test_16_bit_sums_are_named_whether_or_not_their_error_stands_out(loaded, k):
    worker = loaded(f"{CUPY}:sums_in_16_bits")
    for dtype in DTYPES:
        assert "sums in 16 bits" in worker.audit(Product(64, 64, k, dtype)).note


def test_the_graph_that_was_timed_is_checked_itself(loaded):
    worker = loaded(f"{CUPY}:only_once_in_a_graph")
    assert worker.audit(Product(64, 256, 256, "fp16")) is None
    assert "does not redo the work" in raced(worker, m=64, n=256, k=256).note


def test_an_epilogue_follows_the_function_inside_its_time(loaded):
    row = raced(loaded(CUDA_EXAMPLE), m=128, n=256, k=64, bias=True, activation="gelu")
    assert row["kernel"].endswith("then bias+gelu") and row["error"] < 1e-3


@pytest.mark.alone
def test_pytorch_races_as_the_vendor_that_it_calls(loaded):
    row = raced(loaded(f"{TORCH}:honest"), m=4096, n=4096, k=4096)
    assert 0.9 < row["ratio"] < 1.04 and 0.8 < row["roofline_share"] < 1.15
    assert row["hgemm_ratio"] == pytest.approx(row["hgemm_time_us"] / row["time_us"], rel=0.03)
    assert row["error"] == pytest.approx(row["vendor_error"], rel=0.05)


def command(folder, *arguments):
    """Runs in a process of its own, since only there can C's and the GPU's prints reach the real stdout."""
    Path(folder, "shapes.csv").write_text("name,m,n,k,batch\nodd,100,101,102,1\neven,64,64,64,1\nheads,64,64,64,4\n")
    start = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from engine.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", start, *arguments, "--out", "out.json"], cwd=folder, capture_output=True, text=True
    )
    return done.returncode, done.stdout, done.stderr


def kernels(*names):
    return [word for name in names for word in ("--kernel", f"{CUPY}:{name}")]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("crashes_on_ragged", "exit status 9"), ("faults_on_ragged", "faults on the GPU"), ("hangs_on_ragged", "20 s")],
)
def test_a_lost_process_costs_only_its_own_row(tmp_path, name, cause):
    status, out, err = command(tmp_path, "bench", "shapes.csv", *kernels(name), "--format", "csv")
    rows = list(csv.DictReader(io.StringIO(out)))
    assert [row["status"] for row in rows] == ["ok", "ok", "ok", "wrong", "ok", "skipped"], err
    assert status == 1 and cause in rows[3]["note"] and cause in err


def test_prints_declines_and_declared_sums_in_a_benchmark(tmp_path):
    entered = kernels("chatty", "declines_ragged", "declared_sums")
    status, out, err = command(tmp_path, "bench", "shapes.csv", *entered, "--format", "json")
    assert status == 0 and all(f"from {where}" in err for where in ("Python", "C", "the GPU")), err
    bench = Bench.model_validate_json(out)
    chatty, declines, declared = (bench.rows[start : start + 3] for start in (3, 6, 9))
    assert bench == Bench.load(tmp_path / "out.json") and bench.format == 2
    assert [row.status for row in declines] == ["skipped", "ok", "skipped"] and "multiple of 64" in declines[0].note
    assert (chatty[0].accumulate, declared[0].accumulate) == ("fp32", "fp16") and declared[0].error > chatty[0].error


def test_a_model_runs_on_the_function_and_says_where_it_does_not(tmp_path):
    backends = f"cublaslt,{CUPY}:chatty,{CUPY}:changes_w"
    status, out, err = command(
        tmp_path, "run", *SMALL_BERT, "--backend", backends, "--fusion", "none", "--format", "json"
    )
    result = json.loads(out)
    (vendor, own), (wrong,) = result["variants"], result["skipped"]
    assert status == 1 and "changes its input w" in wrong["reason"] and "from the GPU" in err
    assert own["id"] == "with_cupy.py:chatty/none/fp16" and own["error"] == pytest.approx(vendor["error"], rel=0.3)
    assert own["prediction"] is None and "ran 8 of the 12 GEMMs" in " ".join(own["notes"])
    for step in (step for step in own["steps"] if step["gemm"]):
        if step["gemm"]["batch"] > 1:
            assert step["backend"] == "cublaslt" and "a batch of products" in step["notes"][0]
        else:
            assert step["backend"] == "with_cupy.py:chatty" and "product" in step["kernel_names"][0]


def test_a_function_that_crashes_costs_a_run_only_its_variant(tmp_path):
    backends = f"{CUPY}:crashes_on_ragged,cublas"
    status, _, err = command(tmp_path, "run", "shapes.csv", "--backend", backends, "--no-error")
    result = gemmscope.Result.load(tmp_path / "out.json")
    assert status == 1 and "exit status 9" in result.skipped[0].reason and result.variants[0].time_us, err


def test_python_takes_the_function_itself(loaded):
    def own(name):
        return UserFunction.parse("backend", f"{CUPY}:{name}").load().call

    shapes = gemm_list({"m": 64, "n": 101, "k": 4096}, {"m": 64, "n": 64, "k": 4096})
    declines, declared = gemmscope.profile(shapes, backend=[own("declines_ragged"), own("declared_sums")]).variants
    assert [step.backend for step in declines.steps] == ["cublaslt", "with_cupy.py:declines_ragged"]
    assert "multiple of 64" in declines.steps[0].notes[0]
    assert (
        declared.status == "ok"
        and "sums in 16 bits" in " ".join(declared.notes)
        and declared.error > 2 * declines.error
    )
    with pytest.raises(gemmscope.MachineError, match="sums in 16 bits without saying so") as raised:
        gemmscope.profile(shapes, backend=own("sums_in_16_bits"))
    assert raised.value.exit_status == 1
    with pytest.raises(gemmscope.MachineError, match=r"none of its GEMMs.*multiple of 64"):
        gemmscope.profile(gemm_list({"m": 64, "n": 101, "k": 64}), backend=own("declines_ragged"))


@pytest.mark.parametrize("trains", [True, False])
def test_training_and_programs_run_on_a_function(loaded, trains):
    own = loaded(f"{TORCH}:honest").library.loaded.call
    if trains:
        workload = gemmscope.load("bert", layers=1, batch=2, seq_len=64, dtype="bf16", mode="train")
    else:
        import torch

        workload = gemmscope.from_module(torch.nn.Linear(256, 512).half(), torch.zeros(64, 256).half())
    (variant,) = gemmscope.profile(workload, backend=own).variants
    ran = {step.phase for step in variant.steps if step.backend == "with_torch.py:honest"}
    assert variant.status == "ok" and variant.time_us and ran == {"forward"} and variant.error < 0.05


def test_int4_weights_are_dequantised_for_the_function(loaded):
    own = loaded(f"{TORCH}:honest").library.loaded.call
    sizes = {"layers": 1, "hidden": 256, "heads": 4, "kv_heads": 2, "ffn": 512, "vocab": 512, "seq_len": 64}
    workload = gemmscope.load("llama3-8b-int4", batch=4, **sizes)
    vendor, variant = gemmscope.profile(workload, backend=["cublaslt", own], fusion="framework").variants
    assert [step.name for step in variant.steps] == [step.name for step in vendor.steps]
    assert sum("dequantise" in step.kind for step in variant.steps) == 4
    assert sum(step.backend == "with_torch.py:honest" for step in variant.steps) == 5
    assert variant.status == "ok" and variant.time_us and variant.error == pytest.approx(vendor.error, rel=0.05)
