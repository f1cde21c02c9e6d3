"""`gemmscope devices` lists the profiles that can predict, and what this machine has for measuring."""

import json
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from engine.base.errors import MachineError
from engine.cli.cells import number
from engine.cli.output import csv_rows, drawn, print_output
from engine.cli.table import print_table
from engine.cuda import gpu_count
from engine.cuda.libraries import LIBRARIES, TESTED_VERSIONS, TIMED_LIBRARIES, LibraryInfo, clashes, find, is_tested
from engine.result.profile import COLLECTIVES, HEADLINE, LAYERS_OF_EXPERTS, Profile
from engine.runner.devices import open_gpu
from engine.simulate.borrowing import bases
from engine.simulate.catalogue import read_each, shipped_files, user_files
from engine.simulate.caveats import changed_versions
from engine.simulate.datasheets import DATASHEET_GPUS

_SOURCES = {"calibrated": "calibrated", "table": "fitted to a table", "specifications": "specifications only"}
_KINDS = {
    "fp8": ("FP8", "fp8 GEMMs"),
    "fp8_block": ("block\nFP8", "fp8_block GEMMs"),
    "nvfp4": ("NVFP4", "nvfp4 GEMMs"),
    "quantised": ("int4\nor int8", "GEMMs with quantised weights"),
    "experts": ("experts", "grouped GEMMs", *LAYERS_OF_EXPERTS.values()),
    "attention": ("attention", "fused attention", "attention over a prompt", "attention in decoding"),
    "other": ("other\nkernels", "other kernels"),
    "collectives": ("collectives", COLLECTIVES),
}
"""Each kind has its column's header, and then the cases of a profile's accuracy that it stands for."""


def run_devices(style: str) -> None:
    libraries = {name: find(name) for name in LIBRARIES}
    installed = {name: libraries[name].version for name in TIMED_LIBRARIES}
    kept = user_files()
    profiles, notices = read_each(files := shipped_files() | kept)
    rows = [_row(name, profile, files[name]) for name, profile in profiles.items()]
    notices += [note for name in profiles if name in kept for note in changed_versions(profiles[name], installed)]
    notices += clashes()
    found = {
        "profiles": rows,
        "datasheets": {name: gpu for name, gpu in DATASHEET_GPUS.items() if name not in kept},
        **_gpus(),
        "libraries": {name: _library(name, each) for name, each in libraries.items()},
    }
    if style == "table":
        print_output(drawn(partial(_print, found)), notices)
    else:
        print_output(json.dumps(found, indent=1) + "\n" if style == "json" else csv_rows(rows), notices)


def _row(name: str, profile: Profile, file: Path) -> dict[str, Any]:
    headline = next((score for score in profile.accuracy if score.cases == HEADLINE), None)
    found = bases(profile)
    interval = found.get("vendor_hopper", found["vendor"]).fit.interval
    return {
        "name": name,
        "gpu": profile.gpu,
        "source": profile.source,
        "dtypes": " ".join(profile.specs.peak_tflops),
        "mean_error": headline and headline.mean,
        "p95_error": headline and headline.p95,
        "low": interval.low,
        "high": interval.high,
        "credit": profile.credit,
        "file": str(file),
        **{f"{kind}_error": _mean_error(profile, cases) for kind, (_, *cases) in _KINDS.items()},
        "links_credit": profile.links.fit.credit if profile.links and profile.links.fit else None,
    }


def _mean_error(profile: Profile, cases: list[str]) -> float | None:
    found = [score for score in profile.accuracy if score.cases in cases]
    count = sum(score.count for score in found)
    return round(sum(score.mean * score.count for score in found) / count, 4) if count else None


def _library(name: str, found: LibraryInfo) -> dict[str, Any]:
    tested = is_tested(name, found.version) if found.version else None
    return found._asdict() | {"tested_version": TESTED_VERSIONS[name], "is_tested": tested}


def _gpus() -> dict[str, Any]:
    try:
        indices = range(gpu_count())
    except MachineError as error:
        return {"gpus": [], "no_gpu_reason": str(error)}
    return {"gpus": list(map(_gpu, indices)), "no_gpu_reason": None if indices else "the driver sees no GPU"}


def _gpu(index: int) -> dict[str, Any]:
    try:
        with closing(open_gpu(index)) as gpu:
            return {"device": f"cuda:{index}", "gpu": gpu.context.name, "unusable_reason": None}
    except MachineError as error:
        return {"device": f"cuda:{index}", "gpu": None, "unusable_reason": str(error)}


def _print(found: dict[str, Any], console: Console) -> None:
    rows = [
        (
            *(row["name"], row["gpu"], _SOURCES[row["source"]], row["dtypes"]),
            *(number(row[error], ".1%") for error in ("mean_error", "p95_error")),
            f"{row['low'] - 1:+.0%} to {row['high'] - 1:+.0%}",
        )
        for row in found["profiles"]
    ]
    headers = ("--device", "GPU", "source", "dtypes", "mean error", "95th", "90% interval")
    print_table(console, "Profiles, with their error on held-out cuBLAS GEMMs", headers, rows, 4, ("dtypes", "95th"))
    _print_kinds(
        [row for row in found["profiles"] if row["source"] != "specifications" or row["collectives_error"] is not None],
        console,
    )
    for field, subject in (("credit", ""), ("links_credit", "The links of ")):
        for credit in dict.fromkeys(row[field] for row in found["profiles"] if row[field]):
            names = ", ".join(row["name"] for row in found["profiles"] if row[field] == credit)
            console.print(f"{subject}{names}: {credit}", end="\n\n", soft_wrap=True)
    console.print(f"Also from their datasheets alone: {', '.join(found['datasheets'])}", end="\n\n")
    machine = [(gpu["device"], "", gpu["gpu"] or f"unusable: {gpu['unusable_reason']}") for gpu in found["gpus"]]
    machine = machine or [("GPU", "", f"none: {found['no_gpu_reason']}")]
    machine += [(name, each["tested_version"], _version_text(each)) for name, each in found["libraries"].items()]
    print_table(console, "This machine", ("part", "tested with", "found"), machine, 3)


def _print_kinds(profiles: list[dict[str, Any]], console: Console) -> None:
    errors = ([row[f"{kind}_error"] for kind in _KINDS] for row in profiles)
    rows = [
        (row["name"], *("unknown" if error is None else f"{error:.1%}" for error in own))
        for row, own in zip(profiles, errors, strict=True)
    ]
    headers = ("--device", *(header for header, *_ in _KINDS.values()))
    title = "Mean error on held-out steps of other kinds; for any other GPU it is unknown"
    print_table(console, title, headers, rows, 1, (_KINDS["other"][0], _KINDS["quantised"][0]))


def _version_text(library: dict[str, Any]) -> str:
    if not library["version"]:
        return f"missing: {library['reason']}"
    return str(library["version"]) if library["is_tested"] else f"{library['version']}, not tested"
