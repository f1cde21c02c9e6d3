"""CPU time and peak memory at a usual size and at ten times that: `python -m benchmarks.stored_growth`.

The engine is imported only by children, since a child's peak memory starts from its parent's.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from benchmarks.trace_import import write_export, write_json

_COMMAND = "import engine.cli; engine.cli.main()"
_OPEN = "import engine, sys; engine.Result.load(sys.argv[1])"
_PREDICTED = "--device h100 --no-error"
_ROOT = Path(__file__).resolve().parent.parent


def cost(code: str, arguments: str) -> str:
    """With its workers' time. The memory is that of the largest process."""
    command, environment = [sys.executable, "-c", code, *arguments.split()], os.environ | {"PYTHONPATH": str(_ROOT)}
    child = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments}: failed")
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1e3:,.0f} MB"


def costs(scale: int) -> Iterator[tuple[str, str]]:
    for dtype in ("fp16", "bf16"):
        cost(_COMMAND, f"run gpt2 --set layers={48 * scale} --dtype {dtype} {_PREDICTED} --out {dtype}.json")
    yield f"opening a result of {Path('fp16.json').stat().st_size / 1e6:.0f} MB", cost(_OPEN, "fp16.json")
    yield "comparing it with itself", cost(_COMMAND, "compare fp16.json fp16.json")
    yield "comparing a variant with five others", cost(_COMMAND, "compare fp16.json#cublas/none/fp16 bf16.json")
    write_export(Path("a.sqlite"), 25_000 * scale)
    yield f"importing an export of {25_000 * scale:,} kernels", cost(_COMMAND, "trace import a.sqlite")
    write_json(Path("a.json"), 20 * scale)
    yield f"importing a PyTorch trace of {20 * scale} MB", cost(_COMMAND, "trace import a.json")
    sweep = f"sweep bert --over batch=1:{10 * scale} --over seq_len=64:640:+64 {_PREDICTED}"
    yield f"a sweep of {100 * scale:,} points", cost(_COMMAND, sweep)


def main() -> None:
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            for work, figures in costs(scale):
                print(f"{work}: {figures}", flush=True)


if __name__ == "__main__":
    main()
