"""This module checks what advice is asked for, on the command line or from Python, before anything is tried."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from engine.base.arguments import name_list
from engine.base.errors import InputError
from engine.base.progress import Progress
from engine.plan.planner import TORCH_EAGER, USUAL
from engine.result.advice import Advice
from engine.result.reference import Reference, names_result
from engine.runner.profiling import Names, Selection
from engine.tools.advice.advise import advise_result, advise_workload
from engine.tools.advice.programs.recording import recorded_with
from engine.workload.loading import Reading, read
from engine.workload.overrides import parse_settings
from engine.workload.programs.schema import Program
from engine.workload.schema import Workload

_TRACE_SUFFIXES = (".json.gz", ".nsys-rep", ".sqlite")


@dataclass(frozen=True)
class Request:
    find: Callable[[bool, Progress], Advice]
    """The function that finds the advice. Its first argument is whether the error pass runs."""
    inputs: list[Path]
    notices: list[str]
    """The things that the user should be told about the workload's file."""
    has_other_variants: bool = False


def checked_request(
    subject: Workload | Reference | str, device: str | None, choices: Sequence[Names], settings: Sequence[str] = ()
) -> Request:
    """Open the subject, which a str names. `choices` are the backend, the fusion and the dtype to start from."""
    backend, fusion, dtype = choices
    if isinstance(subject, str) and subject.lower().endswith(_TRACE_SUFFIXES):
        raise InputError(f"{subject}: is named as a profiler's trace; import it first, and advise on that result")
    if isinstance(subject, str) and names_result(subject):
        subject = Reference.open(subject)
    if isinstance(subject, Reference):
        if settings or any(choices):
            how = "FILE#ID" if subject.path else "(result, ID)"
            raise InputError(f"{subject.label}: is a result, which cannot be changed; choose its variant as {how}")
        result, inputs = subject.narrowed(), [subject.path] if subject.path else []
        return Request(partial(advise_result, result, device), inputs, [], len(result.variants) > 1)
    is_eager = TORCH_EAGER[1] in name_list("fusion", fusion)
    usual_backend, usual_fusion = TORCH_EAGER if is_eager else USUAL
    selection = Selection.parse(backend or usual_backend, fusion or (None if backend else usual_fusion), dtype)
    if max(len(selection.asked), len(selection.dtypes)) > 1:
        raise InputError("advice is for one backend, fusion and dtype; give one of each")
    overrides = parse_settings(settings)
    reading = read(subject, overrides) if isinstance(subject, str) else Reading(subject, [], [])
    if isinstance(reading.workload, Program) and not (backend or fusion):
        selection = replace(selection, asked=(TORCH_EAGER,))
    recorder = partial(recorded_with, str(subject), overrides) if reading.is_recorded else None
    find = partial(advise_workload, reading.workload, device or "auto", selection, recorder=recorder)
    return Request(find, reading.files, reading.notices)
