"""How CPU time and peak memory grow from an input of the usual size to one ten times as large.

python benchmarks/growth.py [WORD...]     # the cases whose names hold one of the words
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

# The child reports its own peak: the one that its parent is told of starts at the parent's size.
_REPORT = """
import atexit, os, pathlib, sys, time
def report():
    status = pathlib.Path("/proc/self/status").read_text()
    os.write(2, f"\\n{time.process_time()} {status.split('VmHWM:')[1].split()[0]}".encode())
atexit.register(report)
"""
LOAD = "import engine; engine.load(sys.argv[1])"
TIMINGS = "from engine.calibration.timing_table import read_timings; read_timings(pathlib.Path(sys.argv[1]))"


class Cost(NamedTuple):
    cpu_s: float
    peak_mb: float
    status: int
    stderr: str


class Case(NamedTuple):
    file: str
    content: Callable[[int], str | bytes]
    usual: int
    code: str
    """Python, which finds the file in `sys.argv[1]`."""


def command(*arguments: str) -> str:
    """The code that runs `gemmscope`, with `{}` for the file."""
    return f"from engine.cli import main; main([word.replace('{{}}', sys.argv[1]) for word in {arguments!r}])"


def cost_of(code: str, file: Path) -> Cost:
    """In a new process, start-up included. Needs Linux."""
    arguments = [sys.executable, "-c", _REPORT + code, file.name]
    done = subprocess.run(arguments, cwd=file.parent, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    stderr, _, report = done.stderr.rpartition("\n")
    cpu_s, peak_kib = map(float, report.split())
    return Cost(cpu_s, peak_kib * 1024 / 1e6, done.returncode, stderr)


def rows(header: str, row: str) -> Callable[[int], str]:
    """Each has its own `{m}`, so that none folds into another."""
    return lambda count: header + "".join(row.replace("{m}", str(m)) for m in range(1, count + 1))


def model(layers: int) -> str:
    sizes = {"seq_len": 512, "layers": layers, "hidden": 1024, "heads": 16}
    return json.dumps({"kind": "transformer", **sizes, "experts": {"count": 8, "top_k": 2}})


def config(labels: int) -> str:
    return json.dumps({"id2label": {label: f"class {label}" for label in range(labels)}, "model_type": "vit"}, indent=2)


CSV = rows("m,n,k\n", "{m},4096,768\n")
YAML = rows("kind: gemm\ngemms:\n", "  - {m: {m}, n: 4096, k: 768}\n")
TUNABLEOP = rows("", "GemmTunableOp_Half_TN,tn_48_{m}_16\n")
LOG = rows(
    "",
    "[cublasLt][7][Trace][cublasLtMatmul] A=0X1 Adesc=[type=R_16F rows=48 cols=16] B=0X2 Bdesc=[type=R_16F rows=16 "
    "cols={m}] C=0X3 Cdesc=[] D=0X3 Ddesc=[type=R_16F rows=48 cols={m}] computeDesc=[computeType=COMPUTE_32F] "
    "algo=[] beta=0 \n",
)
RUN = command("run", "{}", "--device", "h100", "--out", "result.json")
TIME = command("run", "{}", "--device", "h100", "--no-error", "--out", "result.json")

CASES = {
    "read a YAML, rows": Case("w.yaml", YAML, 10_000, LOAD),
    "read a CSV, rows": Case("w.csv", CSV, 10_000, LOAD),
    "read a config, labels": Case("config.json", config, 20_000, LOAD),
    "read a cuBLASLt log, calls": Case("w.log", LOG, 10_000, LOAD),
    "read a TunableOp file, lines": Case("w.csv", TUNABLEOP, 10_000, LOAD),
    "read timings, rows": Case("t.csv", rows("m,n,k,time_us\n", "{m},4096,768,20\n"), 10_000, TIMINGS),
    "run a list, rows": Case("w.csv", CSV, 100, RUN),
    "run a list with --no-error, rows": Case("w.csv", CSV, 1000, TIME),
    "run a model, layers": Case("w.json", model, 12, RUN),
    "run a model with --no-error, layers": Case("w.json", model, 100, TIME),
}


def measure(case: Case, size: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        file, content = Path(folder, case.file), case.content(size)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        cost = cost_of(case.code, file)
    if cost.status:
        sys.exit(cost.stderr)
    return f"{size:,}: {cost.cpu_s:.1f} s, {cost.peak_mb:.0f} MB"


if __name__ == "__main__":
    print("| Case | Usual | Ten times |\n|---|---|---|")
    for name, case in CASES.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            print(f"| {name} | {measure(case, case.usual)} | {measure(case, 10 * case.usual)} |", flush=True)
