"""`python -m benchmarks.other_training FILE.json` races the second list of training's GEMMs. It needs a GPU.

The shapes are those of the rows in `h100_other_training.json`, and the file is one of `gemmscope bench`.
"""

import sys
from pathlib import Path

from benchmarks.drawn import race_into
from engine.ops.gemm import gemm_of
from engine.result.benchmark import Bench, Row
from engine.runner.devices import open_gpu
from engine.tools.bench.cases import Case
from engine.tools.bench.training_steps import training_step

KEPT = Path(__file__).with_name("h100_other_training.json")


def case_of(row: Row) -> Case:
    step = training_step(
        row.name, row.dtype, row.m, row.n, row.k, row.epilogue, trans_x=row.trans_x, trans_w=row.trans_w
    )
    return Case(row.group, step, gemm_of(step), seed=0)


if __name__ == "__main__":
    race_into(Path(sys.argv[1]), open_gpu(0), [case_of(row) for row in Bench.load(KEPT).rows])
