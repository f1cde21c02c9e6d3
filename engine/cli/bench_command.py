"""`gemmscope bench` reads the shapes, times our kernels and the vendor's on them, and saves and prints the figures."""

from contextlib import closing
from functools import partial
from pathlib import Path

from engine.backends.registry import BACKENDS
from engine.base.errors import InputError, MachineError, WrongOutputError
from engine.base.files import bundled, check_writable
from engine.base.values import parse_gemm_dtype, shown
from engine.cli.bench_report import notices, print_bench
from engine.cli.output import deliver, new_path, print_notices, rendered_rows
from engine.cli.progress import shown_progress
from engine.cli.unfinished import Unfinished
from engine.result.benchmark import Bench, Row, summarise
from engine.runner.devices import cuda_index, open_gpu
from engine.runner.profiling import parse_names
from engine.runner.runs import software
from engine.tools.bench import benchmark_rows
from engine.tools.bench.cases import bench_cases
from engine.tools.bench.training_cases import training_cases
from engine.workload.loading import read

_UNFINISHED = "The benchmark did not finish, so it lacks any later shapes, and the means of its groups."


def run_bench(shapes: str | None, ladder: bool, device: str, dtype: str | None, style: str, out: Path | None) -> None:
    own_shapes = bundled("workloads") / ("ladder_shapes.csv" if ladder else "bench_shapes.csv")
    reading = read(own_shapes if shapes is None else shapes, {})
    every_dtype = BACKENDS["hgemm"].dtypes if shapes is None and not ladder else ()
    dtypes = parse_names("dtype", dtype, parse_gemm_dtype) or every_dtype
    cases = bench_cases(reading.workload, dtypes, ladder)
    if shapes is None and not ladder:
        cases += training_cases(dtypes, reading.workload.seed)
    if (index := cuda_index(device)) is None:
        raise InputError(f"device ({shown(device)}) must be cuda or cuda:N, since a benchmark is always measured")
    out = out or new_path("ladder" if ladder else "bench")
    check_writable(out, inputs=reading.files)
    print_notices(reading.notices)

    try:
        gpu = open_gpu(index)
    except MachineError as error:
        raise MachineError(f"cannot measure on {device}: {error}") from None
    rows: list[Row] = []

    def so_far(*warnings: str) -> Bench:
        environment = software() | gpu.environment()
        return Bench(environment=environment, warnings=[*warnings, *gpu.warnings()], rows=rows, groups=[])

    with Unfinished(out) as unfinished:
        with closing(gpu), shown_progress() as progress:
            for row in benchmark_rows(gpu, cases, ladder, unfinished.watching(progress)):
                rows.append(row)
                if row.status != "skipped":
                    unfinished.keep(partial(so_far, _UNFINISHED), len(rows))
        if all(row.status == "skipped" for row in rows):
            raise MachineError(f"no shape can run: {rows[0].name}: {rows[0].note}")
        bench = so_far().model_copy(update={"groups": [] if ladder else summarise(rows)})
        render = partial(rendered_rows, bench, bench.rows, style, partial(print_bench, bench))
        deliver(out, partial(unfinished.replace_with, bench), render, notices(bench))
    if any(row.status == "wrong" for row in rows):
        raise WrongOutputError("a kernel's output is wrong; the notes say which")
