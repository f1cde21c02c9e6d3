"""`gemmscope calibrate` measures a GPU or reads measurements, and then fits, saves and prints a profile."""

import secrets
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from rich.console import Console

from engine.analysis.context import warning_lines
from engine.base.errors import InputError, MachineError
from engine.base.files import check_writable, encoding_of, is_stream
from engine.base.names import first_of
from engine.base.progress import Progress
from engine.base.values import parse_name, parse_note, shown
from engine.cli.cells import number
from engine.cli.output import csv_rows, deliver, drawn, print_notices
from engine.cli.progress import shown_progress
from engine.cli.table import print_table
from engine.result.measurements import Measurements
from engine.result.profile import COLLECTIVES, Profile, Score
from engine.result.specs import short_name
from engine.result.stored import claims_type
from engine.runner.devices import cuda_index, open_gpu
from engine.runner.runs import software
from engine.simulate.catalogue import (
    MEASUREMENTS_SUFFIX,
    RESERVED_NAMES,
    is_shipped,
    load_profile,
    read_each,
    read_measurements,
    user_folder,
)
from engine.simulate.kinds import KINDS
from engine.tools.calibration import calibrate_gpu
from engine.tools.calibration.logged_links import Logs, logged_gpu, with_logs
from engine.tools.calibration.nccl_log import read_log
from engine.tools.calibration.profile_fit import beyond_limits, fit_profile
from engine.tools.calibration.timing_table import read_timings

_WITHOUT_HOME = Path("results", "profiles")
_START_BYTES = 4096

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    device: str
    seconds: int
    files: Sequence[Path]
    gpu: str | None
    operand_sets: int
    name: str | None
    credit: str | None
    style: str
    out: Path | None


def run_calibrate(request: Request) -> None:
    _check(request)
    logs = {file: _noticed(*read_log(file)) for file in request.files if _is_log(file)}
    others = [file for file in request.files if file not in logs]
    profile, out = _taken(request, logs) if logs and not others else _fitted(request, others)
    if logs:
        profile = _noticed(*with_logs(profile, logs, request.credit))
    usage = profile.name if out.parent == user_folder() and request.out is None else out
    hints = [*_unfitted(profile), f"--device {usage} predicts with it."]
    # Where only links were fitted, the kernels' scores are another profile's.
    scores = [score for score in profile.accuracy if others or not logs or score.cases == COLLECTIVES]
    deliver(out, profile.save, partial(_rendered, profile, scores, request.style), hints)


def _noticed(value: T, notices: Sequence[str]) -> T:
    print_notices(notices)
    return value


def _fitted(request: Request, files: Sequence[Path]) -> tuple[Profile, Path]:
    """Fit the kernels to the files, or without any to the GPU. That tells nothing of links, so known ones are kept."""
    with shown_progress() as progress:
        if files:
            runs = [_read(file, request.gpu, request.operand_sets) for file in files]
            name, out = _destination(request, runs[-1].gpu)
        else:
            name, out, run = _measure(request, progress)
            runs = [run]
        profile = fit_profile(runs, name, request.credit, progress)
    print_notices(warning_lines(beyond_limits(runs)))
    # The links of a profile that ships are borrowed when they are needed, and must not displace the user's own.
    described = load_profile(request.gpu) if request.gpu and not is_shipped(request.gpu) else None
    for known in (described, _replaced(out)):
        if known and known.links and known.gpu == profile.gpu:
            return _noticed(
                profile.with_links(known.links, known.accuracy), [f"It keeps the links of {known.name}."]
            ), out
    return profile, out


def _taken(request: Request, logs: Logs) -> tuple[Profile, Path]:
    """Return the profile that the logs' links go into, under its new name."""
    profile = load_profile(request.gpu) if request.gpu else _noticed(*logged_gpu(logs))
    name, out = _destination(request, profile.gpu)
    if (earlier := _replaced(out)) and earlier.fits != profile.fits and not (request.name or request.out):
        raise InputError(
            f"{out}: has other fits than {profile.name}, and would be replaced; give --gpu {name} to add the links to "
            "it, or --name for a new profile"
        )
    return profile.model_copy(update={"name": name}), out


def _replaced(out: Path) -> Profile | None:
    """Return the profile that saving will replace, if one is there and opens."""
    return None if is_stream(out) else read_each({"": out})[0].get("")


def _unfitted(profile: Profile) -> list[str]:
    """Say which of PyTorch's kinds are borrowed although PyTorch was measured."""
    kinds = [name for name, kind in KINDS.items() if name.startswith("torch_") and kind.is_measured]
    lacking = [KINDS[name].title for name in kinds if name not in profile.fits]
    if not (profile.host and lacking):
        return []
    return [
        f"{len(lacking)} of PyTorch's {len(kinds)} kinds of kernel had too few calls to fit, and are borrowed: "
        f"{first_of(lacking, 2)}. More --seconds would fit them."
    ]


def _check(request: Request) -> None:
    for option, text, parse in (("name", request.name, parse_name), ("credit", request.credit, parse_note)):
        try:
            if text is not None:
                parse(text)
        except ValueError as error:
            raise InputError(f"{option} {error}") from None
    if any(map(_is_table, request.files)):
        return
    if request.operand_sets:
        raise InputError("--operand-sets describes a CSV of times, and --from names none")
    if request.gpu and not (request.files and all(map(_is_log, request.files))):
        raise InputError("--gpu is for a CSV or logs of nccl-tests in --from; a calibration knows its own GPU")


def _is_table(file: Path) -> bool:
    return file.suffix.lower() in (".csv", ".tsv")


def _is_log(file: Path) -> bool:
    """A log has any name, so a file is told from measurements by its start. A pipe can be read only once."""
    if _is_table(file) or file.suffix.lower() == ".json" or is_stream(file):
        return False
    try:
        with file.open("rb") as opened:
            start = opened.read(_START_BYTES)
    except OSError:
        return True  # its reader says why it cannot be read
    return not claims_type(start.decode(encoding_of(start), errors="replace"))


def _destination(request: Request, gpu: str) -> tuple[str, Path]:
    name = request.name or (request.out.stem if request.out else f"my-{short_name(gpu).replace(' ', '-')}")
    if request.out is None:
        is_taken = name.lower() in ("auto", *RESERVED_NAMES) or cuda_index(name) is not None
        if is_taken or not name.replace("-", "").replace("_", "").isalnum():
            raise InputError(
                f"name ({shown(name)}) must be letters, digits, - and _, and no other device's; try my-gpu"
            )
    out = request.out or _own_place(f"{name.lower()}.json")
    check_writable(out, inputs=[*request.files, Path(request.gpu)] if request.gpu else request.files)
    return name, out


def _own_place(file_name: str) -> Path:
    try:
        check_writable(user_folder() / file_name, inputs=[])
    except InputError:
        print(f"{user_folder()} cannot be written, so the profile goes to {_WITHOUT_HOME}.", file=sys.stderr)
        return _WITHOUT_HOME / file_name
    return user_folder() / file_name


def _read(file: Path, gpu: str | None, operand_sets: int) -> Measurements:
    if not _is_table(file):
        return read_measurements(file)
    if gpu is None:
        raise InputError(
            f"{file}: does not say which GPU it is of; give --gpu a profile's name, or a description's file"
        )
    described, (steps, notices) = load_profile(gpu), read_timings(file)
    print_notices(notices)
    if lacked := {step.work.dtype for step in steps} - described.specs.gemm_tflops.keys():
        raise InputError(f"{file}: has rows in {min(lacked)}, which {described.name} lacks")
    return Measurements(
        gpu=described.gpu, source="table", specs=described.specs, operand_sets=operand_sets, steps=steps
    )


def _measure(request: Request, progress: Progress) -> tuple[str, Path, Measurements]:
    """Measure the GPU, and save the measurements before the fit so that nothing after can lose them."""
    if (index := cuda_index(request.device)) is None:
        raise InputError(f"device ({shown(request.device)}) must be cuda or cuda:N; --from fits without a GPU")
    try:
        gpu = open_gpu(index)
    except MachineError as error:
        raise MachineError(f"cannot calibrate {request.device}: {error}; --from fits to times that you have") from None
    with closing(gpu):
        name, out = _destination(request, gpu.context.name)
        kept = out.with_name(out.stem + MEASUREMENTS_SUFFIX)
        check_writable(kept, inputs=[])
        seed = secrets.randbelow(10**6)  # so that a second calibration adds other shapes
        run = calibrate_gpu(gpu, request.seconds, seed, progress)
    notes = [*run.notes, *warning_lines(gpu.warnings())]
    run = run.model_copy(update={"environment": software() | {"seed": seed} | run.environment, "notes": notes})
    try:
        run.save(kept)
        outcome = f"Saved {kept}"
    except OSError as failure:  # the profile is smaller, and its figures can be printed at least
        outcome = f"Warning: {kept}: the measurements could not be saved: {failure.strerror}"
    print(*run.notes, outcome, sep="\n", file=sys.stderr)
    return name, out, run


def _rendered(profile: Profile, scores: Sequence[Score], style: str) -> str:
    if style == "json":
        return profile.model_dump_json(indent=1, ensure_ascii=True, exclude={"fits"}) + "\n"
    if style == "csv":
        return csv_rows([score.model_dump() for score in scores])
    return drawn(partial(_print_accuracy, profile, scores))


def _print_accuracy(profile: Profile, scores: Sequence[Score], console: Console) -> None:
    rows = [
        (score.cases, f"{score.count:,}", *(number(share, ".1%") for share in shares))
        for score in scores
        for shares in [(score.mean, score.p95, score.covered, score.kernels_right)]
    ]
    headers = ("cases", "held\nout", "mean\nerror", "95th\npercentile", "in the 90%\ninterval", "kernels\nright")
    title = f"{profile.name}, predicted against measured on {profile.gpu}"
    print_table(console, title, headers, rows, 1, dispensable=(headers[5], headers[1], headers[4]))
