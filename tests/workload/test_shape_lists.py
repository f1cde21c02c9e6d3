"""cuBLASLt logs, TunableOp files and SCALE-Sim's lists. The files in tests/data were recorded on an H100."""

import json
import os
import tracemalloc
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import engine
from engine.workload import call_tally, formats, sources
from engine.workload.loading import read
from tests.helpers import ROOT, gemm_list
from tests.workload.messages import names

DATA = ROOT / "tests" / "data"
PLAIN = {"m": 32, "n": 48, "k": 16, "dtype": "fp16"}
FP8 = {"types": ("R_8F_E4M3", "R_8F_E4M3", "R_16BF")}
TUNED = "GemmTunableOp_Half_TN,tn_48_32_16_ld_16_16_48,Default,0.01\n"
SCALED = "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,tn_48_32_16"


def call(
    a="rows=16 cols=48 ld=16",
    b="rows=16 cols=32 ld=16",
    d="rows=48 cols=32 ld=48",
    types=("R_16F",) * 3,
    compute="COMPUTE_32F",
    ops="transa=OP_T",
    more="",
    beta="0",
):
    return (
        f"[2026-01-02 03:04:05][cublasLt][7][Trace][cublasLtMatmul] A=0X10 Adesc=[type={types[0]} {a}] "
        f"B=0X20 Bdesc=[type={types[1]} {b}] C=0X30 Cdesc=[type={types[2]} {d}] D=0X30 Ddesc=[type={types[2]} {d}] "
        f"computeDesc=[computeType={compute} scaleType=R_32F {ops} {more}] algo=[algoId=66] workSpace=0X0 "
        f"workSpaceSizeInBytes=0 beta={beta} outOfPlace=0 stream=0X0\n"
    )


def batch_of_2(a_stride=768, b_stride=512):
    shapes = {"a": "rows=16 cols=48 ld=16", "b": "rows=16 cols=32 ld=16", "d": "rows=48 cols=32 ld=48"}
    strides = {"a": a_stride, "b": b_stride, "d": 1536}
    return call(**{name: f"{shapes[name]} batchCount=2 stridedBatchOffset={strides[name]}" for name in shapes})


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_and_notices(content, file="f"):
    Path(file).write_bytes(content if isinstance(content, bytes) else content.encode())
    reading = read(file, {})
    return [row.model_dump(exclude_defaults=True) for row in reading.workload.gemms], reading.notices


def blas_product(memory_a, memory_b, shapes, transposes, orders):
    """The memory of D, by the definition of BLAS."""
    a, b = (
        memory.reshape(shape, order=order).T if is_transposed else memory.reshape(shape, order=order)
        for memory, shape, is_transposed, order in zip((memory_a, memory_b), shapes, transposes, orders, strict=False)
    )
    return (a @ b).ravel(order=orders[2])


def row_product(row, memory_x, memory_w):
    m, n, k = row["m"], row["n"], row["k"]
    x = memory_x.reshape(k, m).T if row.get("trans_x") else memory_x.reshape(m, k)
    w = memory_w.reshape(k, n).T if row.get("trans_w") else memory_w.reshape(n, k)
    return (x @ w.T).ravel()


@pytest.mark.parametrize("transposes", list(product((False, True), repeat=2)))
def test_a_row_computes_the_calls_memory_from_the_calls_memory(transposes):
    m, n, k = 3, 5, 7
    a, b = (np.random.default_rng(size).integers(-9, 9, size) for size in (m * k, k * n))
    shapes = [(k, m) if transposes[0] else (m, k), (n, k) if transposes[1] else (k, n), (m, n)]
    letters = "".join("NT"[each] for each in transposes)
    for orders in product("FC", repeat=3):
        layouts = [
            f"rows={rows} cols={cols} " + (f"ld={rows}" if order == "F" else f"ld={cols} order=ORDER_ROW")
            for (rows, cols), order in zip(shapes, orders, strict=True)
        ]
        files = [call(*layouts, ops=f"transa=OP_{letters[0]} transb=OP_{letters[1]}")]
        if orders == ("F", "F", "F"):
            lds = "_".join(str(rows) for rows, _ in shapes)
            files.append(f"GemmTunableOp_Half_{letters},{letters.lower()}_{m}_{n}_{k}_ld_{lds}\n")
        for content in files:
            (row,), notices = rows_and_notices(content)
            actual = row_product(row, *((b, a) if orders[2] == "F" else (a, b)))
            np.testing.assert_array_equal(actual, blas_product(a, b, shapes, transposes, orders))
            assert not notices


# Two training steps of Linear(256, 1024) and Linear(1024, 1001) on 384 tokens, then single calls.
TRAINING = [
    {"m": 384, "n": 1024, "k": 256, "bias": True, "dtype": "bf16"},
    {"m": 384, "n": 1001, "k": 1024, "bias": True, "dtype": "bf16"},
    {"m": 384, "n": 1024, "k": 1001, "trans_w": True, "dtype": "bf16"},
    {"m": 1001, "n": 1024, "k": 384, "trans_w": True, "dtype": "bf16"},  # PyTorch copies the gradient of a sum
    {"m": 384, "n": 256, "k": 1024, "trans_w": True, "dtype": "bf16"},
    {"m": 1024, "n": 256, "k": 384, "trans_x": True, "trans_w": True, "dtype": "bf16"},
]
BMM = {"m": 80, "n": 112, "k": 64, "batch": 12, "dtype": "fp16"}
MMS = [
    {"m": 200, "n": 768, "k": 512, "trans_w": True, "dtype": "fp16", "count": 2},  # once on a view of 515 columns
    {"m": 300, "n": 500, "k": 400, "trans_w": True, "dtype": "fp32"},
    {"m": 300, "n": 500, "k": 400, "trans_w": True, "dtype": "tf32"},
]
SCALED_MM = {"m": 128, "n": 2048, "k": 512, "dtype": "fp8"}
CAPTURED = {"m": 56, "n": 768, "k": 512, "trans_w": True, "dtype": "fp16"}
LOGGED = [*(row | {"count": 2} for row in TRAINING), BMM, BMM | {"residual": True}, *MMS, SCALED_MM, CAPTURED]


@pytest.mark.parametrize(
    ("file", "expected", "line_of_view"),
    [
        ("cublaslt_level2.log", LOGGED, 16),
        ("cublaslt_level5.log", TRAINING[:3], None),
        ("tunableop_untuned.csv", [*TRAINING, BMM, *MMS, CAPTURED], 9),
        ("tunableop_results.csv", [*TRAINING, BMM, *MMS], 10),
    ],
)
def test_a_recorded_file_gives_the_programs_calls(file, expected, line_of_view):
    rows, notices = rows_and_notices((DATA / file).read_bytes())
    assert rows == expected
    assert [each.split(": ")[0] for each in notices] == [f"f:{line_of_view}"] * bool(line_of_view)
    assert all("changes its alignment" in each for each in notices)


def test_a_log_runs_and_its_result_says_what_is_missing(run_cli):
    Path("out.txt").write_text(call() * 3 + call(types=("R_64F",) * 3) * 2)
    status, out, err = run_cli("out.txt", "--device", "h100", "--backend", "cublaslt", "--no-error", "--format", "json")
    variant = json.loads(out)["variants"][0]
    assert (status, variant["flops"], [step["count"] for step in variant["steps"]]) == (0, 3 * 2 * 32 * 48 * 16, [3])
    assert names(err, "out.txt:4: left out 2 ... fp64")
    assert any(names(note, "Left out: 2 ... 5") for note in variant["notes"])


@pytest.mark.parametrize(
    ("content", "fields", "notice"),
    [
        (call(more="epilogue=EPILOGUE_GELU_BIAS biasPointer=0x7f"), {"bias": True, "activation": "gelu_tanh"}, None),
        (call(more="epilogue=EPILOGUE_RELU"), {"activation": "relu"}, None),
        (call(more="epilogue=EPILOGUE_RELU_AUX_BIAS"), {"bias": True, "activation": "relu"}, "auxiliary output"),
        (call(more="epilogue=EPILOGUE_DGELU_BGRAD"), {}, "EPILOGUE_DGELU_BGRAD is dropped"),
        (call(beta="1"), {"residual": True}, None),
        (call(beta="0.5"), {"residual": True}, "unscaled"),
        (call(beta="?", more="epilogue=EPILOGUE_RELU"), {"residual": True, "activation": "relu"}, "after the activ"),
        (call(beta="?", more="pointerMode=MODE_DEVICE"), {}, "beta is on the GPU"),
        (call(more="fillMode=MODE_UPPER"), {}, "one triangle"),
        (call(a="rows=16 cols=48 ld=64"), {}, "a padded leading dimension is packed"),
        (call(b="rows=16 cols=1 ld=99", d="rows=48 cols=1 ld=48"), {"m": 1}, None),
        (batch_of_2(), {"batch": 2}, None),
        (
            batch_of_2().replace("batchCount", "batchMode=POINTER_ARRAY batchCount"),
            {"batch": 2, "pointer_array": True},
            None,
        ),
        (batch_of_2(a_stride=0), {"batch": 2}, "the whole batch shares"),
        (batch_of_2(b_stride=2**33), {"batch": 2}, "one after another"),
        (call(compute="COMPUTE_16F"), {}, "--accumulate fp16"),
        (call(types=("R_16F", "R_16F", "R_32F")), {}, "the output is in fp16, and not fp32"),
        (call(types=("R_32F",) * 3, compute="COMPUTE_32F_PEDANTIC"), {"dtype": "fp32"}, None),
        (call(types=("R_32F",) * 3, compute="COMPUTE_32F_FAST_16BF"), {"dtype": "tf32"}, "FAST_16BF runs as tf32"),
        (call(**FP8, more="aScaleMode=OUTER_VEC_32F bScaleMode=OUTER_VEC_32F"), {"dtype": "fp8_row"}, None),
        (call(**FP8, more="aScaleMode=VEC32_UE8M0 bScaleMode=VEC32_UE8M0"), {"dtype": "fp8"}, "VEC32_UE8M0"),
        (call(**FP8, more="fastAccumulationFlag=1"), {"dtype": "fp8"}, "--accumulate fast"),
        (call(types=("R_8F_E4M3", "R_8F_E5M2", "R_16BF")), {"dtype": "fp8"}, "e5m2"),
        ("GemmTunableOp_Half_TN,tn_48_32_16,Gemm_Rocblas_21,0.01", {}, None),
        ("GemmStridedBatchedTunableOp_float_TN,tn_48_32_16_B_6", {"batch": 6, "dtype": "fp32"}, None),
        (SCALED, {"dtype": "fp8"}, None),
        (SCALED + "_ld_16_16_48_rw_0_bias_None", {"dtype": "fp8"}, None),
        (SCALED + "_ld_16_16_48_rw_1_bias_BFloat16", {"dtype": "fp8_row", "bias": True}, None),
        (SCALED.replace("e4m3fn", "e4m3fnuz"), {"dtype": "fp8"}, "e4m3fnuz operands run as e4m3"),
        (SCALED.replace("BFloat16", "Half"), {"dtype": "fp8"}, "the output is in bf16, and not fp16"),
        (TUNED[:-1] + ",BLAS_PARAMS: - { alpha: 1.000000, beta: 1.000000, transA: T }", {"residual": True}, None),
        (TUNED[:-1] + ",BLAS_PARAMS: - { activation: GELU, bias_type: f16_r }", {"activation": "gelu_tanh"}, None),
        ("Run 3\n" + TUNED.replace(",", ";"), {}, "ignored lines that name no GEMM: 1"),
    ],
    ids=lambda value: "" if isinstance(value, str) and len(value) > 40 else None,
)
def test_a_call_is_exact_or_has_a_notice(content, fields, notice):
    rows, notices = rows_and_notices(content)
    assert rows == [PLAIN | fields]
    assert [notice in each for each in notices] == [True] * bool(notice)


@pytest.mark.parametrize(
    ("kept", "other", "reason"),
    [
        (call(), call(types=("R_8I", "R_8I", "R_32I")), "the dtype int8"),
        (call(), call(types=("C_32F",) * 3), "the dtype complex"),
        (call(), call(types=("R_4F_E2M1", "R_4F_E2M1", "R_16BF")), "the dtype fp4"),
        (call(), call(a="rows=16 cols=48 ld=512 order=ORDER_COL32"), "the layout ORDER_COL32"),
        (call(), call(ops=""), "the sizes of A, B and D do not agree"),
        (call(), call(b="rows=16 cols=0 ld=16", d="rows=48 cols=0 ld=48"), "a size is 0"),
        (call(), call()[:150] + "loss 0.3\n", "the line is cut short"),
        (TUNED, TUNED.replace("Half", "double"), "the dtype fp64"),
        (TUNED, TUNED.replace("Half", "c10::complex<float>"), "the dtype complex"),
        (TUNED, TUNED.replace("Gemm", "Grouped"), "the operator Grouped"),
    ],
    ids=lambda value: "" if len(value) > 40 else None,
)
def test_calls_that_no_row_can_stand_for(kept, other, reason):
    rows, (notice,) = rows_and_notices(kept + other * 3 + kept)
    assert rows == [PLAIN | {"count": 2}]
    assert notice.startswith(f"f:2: left out 3 calls, the first here: {reason}")
    with pytest.raises(engine.InputError, match=f"f:1: has no GEMM that can run: {reason}"):
        rows_and_notices(other)


@pytest.mark.parametrize(
    ("line", "first_cut"),
    [(call(more="epilogue=EPILOGUE_BIAS", beta="0.5"), 42), (SCALED + "_ld_16_16_48_rw_1_bias_BFloat16\n", 1)],
    ids=["log", "tunableop"],
)
def test_a_last_line_cut_anywhere_is_read_whole_or_reported(line, first_cut):
    (whole,), _ = rows_and_notices(line)
    for length in range(first_cut, len(line)):
        rows, notices = rows_and_notices(line + line[:length])
        is_reported = any("cut short" in each or "ignored lines" in each for each in notices)
        assert rows == [whole if is_reported else whole | {"count": 2}], length


@pytest.mark.parametrize("file", ["train.log", "out.csv", "w.yaml", "config.json", "stdout"])
def test_a_log_among_other_output_under_any_name(file):
    noise = b'{"model_type": "bert"}\nconfig: big\n\xff\x00 [a][Trace] b\n 10%|##  | [00:01<00:09, 1it/s]\r'
    transform = "[cublasLt][7][Trace][cublasLtMatrixTransform] A=0X1\n"
    calls = f"[rank0]: {call()}{transform}{call()[:-1]}{call()}step 1\r\n"
    assert rows_and_notices(noise + calls.encode(), file) == ([PLAIN | {"count": 3}], [])


def test_a_log_in_utf16_or_from_a_pipe():
    assert rows_and_notices(call().encode("utf-16")) == ([PLAIN], [])
    out, into = os.pipe()
    os.write(into, call().encode())
    os.close(into)
    assert engine.load(f"/dev/fd/{out}").gemms[0].n == 48
    os.close(out)


def test_a_failed_call_is_reported():
    _, (notice,) = rows_and_notices(call() + "[cublasLt][7][Error][cublasLtMatmul] The workspace is too small\n")
    assert notice.startswith("f:2: cuBLASLt reported errors")


@pytest.mark.parametrize(
    "content",
    [
        f"# {call()}# name, m, n, k\nkind: gemm\ngemms: [{{m: 1, n: 2, k: 3}}]",
        f"m,n,k,from\n1,2,3,{call()}",
        "op,sizes,m,n,k\nGemmTunableOp_Half_TN,tn_48_32_16,1,2,3",
    ],
    ids=["yaml", "log", "tunableop"],
)
def test_a_workload_that_quotes_a_call_is_still_itself(content):
    assert rows_and_notices(content)[0] == [{"m": 1, "n": 2, "k": 3}]


def test_a_log_is_not_held_in_memory_and_has_its_own_limits(monkeypatch):
    for module in (sources, formats):
        monkeypatch.setattr(module, "MAX_FILE_MIB", 1)
    monkeypatch.setattr(formats, "_PIECE_CHARACTERS", 1 << 12)
    rows_and_notices(call())  # the imports
    calls = (call(more=f"epilogue=EPILOGUE_BIAS biasPointer={address:#x}") for address in range(4000))
    Path("f").write_text(call() + "x" * (1 << 20) + "\n" + "".join(calls) + call(beta="2"))
    tracemalloc.start()
    reading = read("f", {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [row.count for row in reading.workload.gemms] == [1, 4000, 1]
    assert reading.notices[0].startswith("f:4003:")
    assert peak < 1 << 19

    monkeypatch.setattr(call_tally, "MAX_GEMMS", 1)
    with pytest.raises(engine.InputError, match="f:3: has over 1 different GEMMs"):
        read("f", {})
    monkeypatch.setattr(formats, "MAX_LOG_GIB", 0)
    with pytest.raises(engine.InputError, match="larger than a log's limit"):
        read("f", {})


@pytest.mark.parametrize("header", ["Layer,M,N,K,", "Layer name, M, N, K,"])
@pytest.mark.parametrize("file", ["f.csv", "f.txt"])
def test_scalesim_layers_name_the_rows_and_equal_rows_stay_apart(header, file):
    rows, notices = rows_and_notices(f"{header}\nq, 1, 2, 3,\nk, 1, 2, 3,\n{header}\nq,4,5,6,", file)
    assert [tuple(row.values()) for row in rows] == [("q", 1, 2, 3), ("k", 1, 2, 3), ("q", 4, 5, 6)]
    assert not notices


def test_a_name_column_beats_a_layer_column():
    rows, notices = rows_and_notices("layer,name,m,n,k\n0,up,1,2,3")
    assert (rows[0]["name"], notices) == ("up", ["f: ignored columns: layer"])


@pytest.mark.parametrize(
    ("content", "file", "message"),
    [
        ("[cublasLt][7][Api][cublasLtMatmul] A=0X1 Adesc=0X2\n", "f", "f: has no GEMM calls; .* CUBLASLT_LOG_LEVEL=2"),
        ("", "f.log", "f.log: has no GEMM calls; .* CUBLASLT_LOG_LEVEL=2"),
        ("\n" + call(a="rows=16 cols=4294967296 ld=16"), "f", r"f:2: cols \(4294967296\) must be a whole number"),
        ("Validator,PT_VERSION,2.11.0\n", "f.csv", "f.csv: has no GEMM calls; .* PYTORCH_TUNABLEOP_ENABLED=1"),
        (TUNED + TUNED.replace("_32_", "_x_"), "f", r"f:2: the sizes \(tn_48_x_16_ld_16_16_48\) must be like"),
        (TUNED.replace("_TN", "_NN"), "f", r"f:1: the sizes' transposes \(tn\) must be the operator's \(NN\)"),
        ("Layer name, IFMAP Height, IFMAP Width,\nc1, 8, 8,", "f.csv", "f.csv:1: is a SCALE-Sim topology of conv"),
    ],
    ids=range(7),
)
def test_mistakes(content, file, message):
    with pytest.raises(engine.InputError, match=message):
        rows_and_notices(content, file)


def test_a_batch_of_pointers_runs_on_cublas_under_every_backend():
    row = {"m": 32, "n": 48, "k": 16, "batch": 4, "pointer_array": True, "bias": True}
    result = engine.profile(gemm_list(row), device="h100", backend="hgemm,best", dtype="fp16,fp8", error=False)
    assert {tuple(step.backend for step in variant.steps) for variant in result.variants} == {("cublas", None)}
    assert all("cublasGemmBatchedEx" in variant.notes[0] for variant in result.variants)
    with pytest.raises(ValueError, match="multiple of 8"):
        gemm_list(row | {"m": 3, "n": 5})
