"""CPU time and peak memory at a usual size and at ten times that: `python -m benchmarks.stored_growth`.

The engine is imported only by children, since a child's peak memory starts from its parent's.
"""

import tempfile
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from benchmarks.trace_import import COMMAND, cost, write_export, write_json

_OPEN = "import engine, sys; engine.Result.load(sys.argv[1])"
_PREDICTED = "--device h100 --no-error"


def costs(scale: int) -> Iterator[tuple[str, str]]:
    for dtype in ("fp16", "bf16"):
        cost(COMMAND, f"run gpt2 --set layers={48 * scale} --dtype {dtype} {_PREDICTED} --out {dtype}.json")
    yield f"opening a result of {Path('fp16.json').stat().st_size / 1e6:.0f} MB", cost(_OPEN, "fp16.json")
    yield "comparing it with itself", cost(COMMAND, "compare fp16.json fp16.json")
    yield "comparing a variant with five others", cost(COMMAND, "compare fp16.json#cublas/none/fp16 bf16.json")
    write_export(Path("a.sqlite"), 25_000 * scale)
    yield f"importing an export of {25_000 * scale:,} kernels", cost(COMMAND, "trace import a.sqlite")
    write_json(Path("a.json"), 20 * scale)
    yield f"importing a PyTorch trace of {20 * scale} MB", cost(COMMAND, "trace import a.json")
    sweep = f"sweep bert --over batch=1:{10 * scale} --over seq_len=64:640:+64 {_PREDICTED}"
    yield f"a sweep of {100 * scale:,} points", cost(COMMAND, sweep)


def main() -> None:
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            for work, figures in costs(scale):
                print(f"{work}: {figures}", flush=True)


if __name__ == "__main__":
    main()
