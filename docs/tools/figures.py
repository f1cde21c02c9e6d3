"""This module makes the manual's tables of figures from the measurements that the repository keeps.

A page has each between the comments `<!-- table: NAME -->` and `<!-- end -->`.
"""

import json
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import engine
from benchmarks import drawn, eager, emulation, llmq, replaced_linears, simulator, training_steps, weight_tables
from docs.tools.manual import ROOT
from docs.tools.reference.markdown import table
from engine.backends.hgemm.ladder import RUNGS
from engine.cli.bench_report import print_bench
from engine.cli.output import rendered_rows
from engine.result.benchmark import Bench
from engine.tools.bench.tables import case_text

MARKED = re.compile(r"(?<=<!-- table: )(\w+) -->\n(.*?)<!-- end -->", re.DOTALL)
"""A match has the table's name, and then its text."""

_KEPT = ROOT / "benchmarks"
_BENCHMARKS = {
    "h100": "bundled",
    "h100_other_shapes": "drawn",
    "h100_training": "training",
    "h100_other_training": "other training",
}
_COMPILED_MODELS = {"gpt2-medium-train": "GPT-2 medium, 8 x 1024", "llama3-1b-lora": "Llama 3.2 1B, 4 x 2048"}
_HOST_BOUND = 1.5  # a pass whose wall time is this many times its kernels' waits for the host


def _bench(name: str) -> Bench:
    return Bench.load(_KEPT / f"{name}.json")


def _kept(name: str) -> Any:
    return json.loads((_KEPT / f"{name}.json").read_text(encoding="utf-8"))


def _bench_screen() -> Iterator[str]:
    """The command needs a GPU, so its output is printed again from the file that it saved."""
    bench = _bench("h100")
    _, means, *_ = rendered_rows(bench, bench.rows, "table", partial(print_bench, bench)).split("\n\n")
    yield from ("```text", "$ gemmscope bench workloads/bench_shapes.csv --dtype fp16,bf16", "...", means, "...", "```")


def _training_gemms() -> Iterator[str]:
    rows = (
        (
            _BENCHMARKS[name],
            f"{group.group} ({group.shapes})",
            f"{group.mean_ratio:.3f} / {group.least_ratio:.3f}",
            f"{group.mean_ratio_without_early_start:.3f}",
        )
        for name in ("h100_training", "h100_other_training")
        for group in _bench(name).groups
    )
    yield table(("List", "Group (shapes)", "Mean / worst", "Mean without PDL"), rows)


def _losses() -> Iterator[str]:
    rows = (
        (title, row.group, case_text(row), row.dtype, f"{row.vendor_time_us:,.1f}", f"{row.ratio:.3f}")
        for name, title in _BENCHMARKS.items()
        for row in _bench(name).rows
        if row.ratio is not None and row.ratio < 1
    )
    yield table(("List", "Group", "m x n x k", "dtype", "Vendor, µs", "Ratio"), rows)


def _ladder() -> Iterator[str]:
    measured = _bench("h100_ladder").rows
    vendor = {case_text(row): row.vendor_tflops for row in measured}
    rows = [
        (f"`{rung.name}`", rung.adds, *(f"{row.tflops:.0f}" for row in measured if row.rung == rung.name))
        for rung in RUNGS
    ]
    rows.append(("the vendor's best", "", *(f"{tflops:.0f}" for tflops in vendor.values())))
    yield table(("Rung", "What it adds", *vendor), rows)


def _against_pytorch() -> Iterator[str]:
    names = ("eager", "torch.compile", "cublaslt/framework", "best/full")
    rows = (
        (
            f"`{row['workload']}`",
            *(f"{row['contenders'][name]['time_us'] / 1e3:.2f} ms" for name in names),
            f"{row['speedup']:.2f}x",
        )
        for row in _kept("h100_pytorch")["rows"]
    )
    yield table(("Workload", *(f"`{name}`" for name in names), "Speedup"), rows)


def _compiled_training() -> Iterator[str]:
    figures = (
        ("time in bursts", "burst_us", "{:.1f} ms", 1e3),
        ("under continuous load", "sustained_us", "{:.1f} ms", 1e3),
        ("peak memory", "memory_bytes", "{:.2f} GiB", 2**30),
    )
    rows = []
    for run in _kept("h100_compiled_training"):
        for place, (title, field, form, unit) in enumerate(figures):
            ours, theirs = (run[name][field] / unit for name in ("best/full/bf16", "torch.compile"))
            model = "" if place else _COMPILED_MODELS[run["workload"]]
            rows.append((model, title, form.format(ours), form.format(theirs), f"{theirs / ours:.2f}"))
    yield table(("Model", "Figure", "`best/full`", "`torch.compile`", "Ratio"), rows)


def _host_times() -> Iterator[str]:
    rows = []
    for trains, what in ((False, "Forward passes"), (True, "Training steps")):
        ratios = [
            ours.host_time_us / real["wall_us"]
            for _, real, ours in eager.predictions(trains, "h100")
            if ours.host_time_us and real["wall_us"] > _HOST_BOUND * real["time_us"]
        ]
        rows.append((what, len(ratios), *(f"{each(ratios):.2f}" for each in (statistics.median, min, max))))
    yield table(("Predicted host's time over measured wall time", "Cases", "Median", "Least", "Most"), rows)


def _dtypes() -> Iterator[str]:
    variants = engine.Result.load(_KEPT / "h100_precision.json").variants
    shapes = [f"{step.gemm.m}x{step.gemm.n}x{step.gemm.k}" for step in variants[0].steps if step.gemm]
    rows = (
        (
            variant.dtype,
            variant.options.get("accumulate", "fp32"),
            *(cell for s in variant.steps if s.gemm for cell in (f"{s.time_us:,.1f} µs", f"{s.error:.1e}")),
        )
        for variant in variants
    )
    yield table(("dtype", "Sums", *(cell for shape in shapes for cell in (shape, "Error"))), rows)


def _fp8_models() -> Iterator[str]:
    kept = json.loads((simulator.KEPT / "h100.models.json").read_text(encoding="utf-8"))
    rows = (
        (
            f"`{name}`",
            *(
                f"{kept[name][f'best/full/{dtype}']['time_us'] / 1e3:.2f} ms"
                for dtype in (engine.load(name).dtype, "fp8", "fp8_row")
            ),
        )
        for name in ("llama3-8b-prefill", "llama3-8b-decode", "bert")
    )
    yield table(("Workload", "16 bits", "`fp8`", "`fp8_row`"), rows)


def _whole_models() -> Iterator[str]:
    def row(label: str, misses: Iterable[float]) -> tuple[object, ...]:
        sizes = list(map(abs, misses))
        return label, len(sizes), f"{statistics.mean(sizes):.1%}", f"{max(sizes):.1%}"

    def eager_misses(trains: bool, kind: str) -> Iterator[float]:
        found = eager.predictions(trains, "h100")
        return (ours.time_us / real["time_us"] - 1 for _, real, ours in found if real["kind"] == kind and ours.time_us)

    rows: list[tuple[object, ...]] = []
    for gpu in simulator.CALIBRATED:
        for in_fp8 in (False, True):
            score, worst, _ = simulator.model_scores(gpu, in_fp8)
            label = f"Bundled workloads in {'FP8' if in_fp8 else '16 bits'}, {gpu.upper()}"
            rows.append((label, score.count, f"{score.mean:.1%}", f"{worst:.1%}"))
    steps = (miss for found in training_steps.misses("h100").values() for _, miss in found.values())
    rows.append(row("Our own training steps, H100", steps))
    for trains, what in ((False, "forward passes"), (True, "training steps")):
        for kind, models in (("transformer", "transformers"), ("image", "image models")):
            rows.append(row(f"PyTorch's {what} of {models}, H100", eager_misses(trains, kind)))
    yield table(("Predicted against measured", "Cases", "Mean miss", "Worst"), rows)


TABLES: dict[str, Callable[[], Iterable[str]]] = {
    "against_pytorch": _against_pytorch,
    "bench_screen": _bench_screen,
    "compiled_training": _compiled_training,
    "drawn_shapes": lambda: [drawn.table(_KEPT / "h100_other_shapes.json")],
    "dtypes": _dtypes,
    "eager": lambda: [eager.table()],
    "eager_training": lambda: [eager.table(True)],
    "emulation": emulation.table,
    "fp8_models": _fp8_models,
    "host_times": _host_times,
    "ladder": _ladder,
    "llmq": llmq.table,
    "losses": _losses,
    "quantised_kernels": weight_tables.kernel_tables,
    "quantised_models": weight_tables.model_table,
    "replaced_linears": lambda: replaced_linears.table(_kept("h100_replaced_linears")["measured"]),
    "simulator": simulator.table,
    "training_gemms": _training_gemms,
    "training_steps": lambda: training_steps.table(training_steps.misses("h100")),
    "whole_models": _whole_models,
}


def table_text(name: str) -> str:
    return "".join(f"{line}\n" for line in TABLES[name]())
