"""`python -m benchmarks.drawn SEED FILE.json` races hgemm against the vendor on a random draw of shapes.

It needs a GPU. The file is one of `gemmscope bench`. Each shape's two winners are then timed under continuous load, one
after the other, and those times go into FILE.csv.
"""

import csv
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.drawn_shapes import drawn_cases
from engine.base.progress import silent
from engine.result.benchmark import Bench, Row, summarise
from engine.runner.devices import open_gpu
from engine.runner.runs import software
from engine.tools.bench import benchmark_rows
from engine.tools.bench.cases import Case

if TYPE_CHECKING:
    from engine.gpu.measurer import Measurer
    from engine.runner.gpu_device import GpuDevice

_PATIENCE = 0.3  # each kernel is timed for 0.15 s, and the load never pauses for long enough to need a new warm-up


def sustained_times(gpu: "Measurer", cases: Sequence[Case], rows: Sequence[Row]) -> Iterator[tuple[str, float, float]]:
    """Yield each shape's name, the vendor's time and ours. They take turns to go first."""
    from engine.gpu.rotating_buffers import ROTATE_L2S, RotatingBuffers  # these import CUDA
    from engine.gpu.sustained import ContinuousLoad
    from engine.tools.bench.benchmark import vendor_kernels

    context, executor, prepared = gpu.context, gpu.executor, []
    with context.active():
        for case, row in zip(cases, rows, strict=True):
            inputs = [executor.upload_quickly(tensor, case.seed) for tensor in case.step.inputs]
            buffers = RotatingBuffers(context, case.step, inputs, ROTATE_L2S * context.l2_bytes)
            kernels = (*vendor_kernels(context, executor, case.step), *executor.candidates(case.step))
            winners = [next(each for each in kernels if each.name == name) for name in (row.vendor_kernel, row.kernel)]
            for kernel in winners:
                buffers.fresh_outputs(kernel)  # loads it, which a capture must not
            prepared.append((row.name, buffers, list(map(buffers.repeated, winners))))
        load = ContinuousLoad(context, _PATIENCE)
        for place, (name, _, graphs) in enumerate(prepared):
            turn = -1 if place % 2 else 1
            vendor_us, our_us = [load.time([(graph, 1.0)]).times[0].median_us for graph in graphs[::turn]][::turn]
            yield name, round(vendor_us, 3), round(our_us, 3)


def table(path: Path) -> str:
    """Return the manual's table, of geometric means and worst shapes."""
    bench = Bench.load(path)
    with path.with_suffix(".csv").open(encoding="utf-8") as file:
        loaded = {row["name"]: float(row["vendor_time_us"]) / float(row["time_us"]) for row in csv.DictReader(file)}
    lines = ["| Group (shapes) | In bursts | Mean without PDL | Under continuous load |", "|---|---|---|---|"]
    for group in bench.groups:
        ratios = [loaded[row.name] for row in bench.rows if row.group == group.group]
        lines.append(
            f"| {group.group} ({group.shapes}) | {group.mean_ratio:.3f} / {group.least_ratio:.3f} "
            f"| {group.mean_ratio_without_early_start:.3f} "
            f"| {statistics.geometric_mean(ratios):.3f} / {min(ratios):.3f} |"
        )
    return "\n".join(lines)


def race_into(out: Path, gpu: "GpuDevice", cases: Sequence[Case]) -> list[Row]:
    """Save the benchmark, and then stop if any of its rows failed."""
    rows = list(benchmark_rows(gpu, cases, False, silent))
    environment = software() | gpu.environment()
    Bench(environment=environment, warnings=gpu.warnings(), rows=rows, groups=summarise(rows)).save(out)
    if failed := [f"{row.name} is {row.status}: {row.note}" for row in rows if row.status != "ok"]:
        raise SystemExit("\n".join(failed))
    return rows


def main(cases: Sequence[Case], out: Path) -> None:
    gpu = open_gpu(0)
    rows = race_into(out, gpu, cases)
    with out.with_suffix(".csv").open("w", buffering=1, encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("name", "vendor_time_us", "time_us"))
        writer.writerows(sustained_times(gpu, cases, rows))
    print(table(out))


if __name__ == "__main__":
    main(drawn_cases(int(sys.argv[1])), Path(sys.argv[2]))
