"""`gemmscope --help` ends with what all commands share: exit statuses, environment variables and folders."""

from typing import Any

from typer.core import TyperGroup

from engine.cli.exit_status import STATUSES

VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "The GPUs that cuda:N counts among.",
    "NO_COLOR": "Any value turns off bold and colour, and so does TERM=dumb.",
    "NVIDIA_TF32_OVERRIDE": "The libraries may then run fp32 in tf32 or the reverse, so the result has a warning.",
    "CUDA_HOME, CUDA_PATH, CONDA_PREFIX": "If nsys is not on PATH, it is looked for under these, beside nvcc and ncu, "
    "and under /usr/local/cuda*, /opt/cuda and /opt/nvidia.",
}

FOLDERS = {
    "results/": "Results, sweeps and the dashboard's uploads, in the working folder. If it is read-only, a command "
    "asks for another --out, and the dashboard cannot save.",
    "$XDG_CACHE_HOME/gemmscope/": "Compiled kernels and the tiles that won, by default under ~/.cache. It is safe to "
    "delete. If it is read-only, they are compiled and tuned again.",
    "$XDG_DATA_HOME/gemmscope/profiles/": "Your calibrated profiles, by default under ~/.local/share. If it is "
    "read-only, calibrate saves under results/profiles/. If one of yours has the name of a datasheet, or of a profile "
    "that a later release adds, yours is used.",
    "$CUPY_CACHE_DIR": "CuPy's own compiled kernels, by default under ~/.cupy. If it is read-only, they are compiled "
    "again.",
    "$HF_HOME": "What hf: names download, by default ~/.cache/huggingface. If it is read-only, set the variable to "
    "another folder.",
}

SECTIONS = {
    "Exit statuses": {str(status): meaning for status, meaning in STATUSES.items()},
    "Environment variables": VARIABLES,
    "Folders": FOLDERS,
}


class OverviewGroup(TyperGroup):
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        for title, rows in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(list(rows.items()), col_max=20)
