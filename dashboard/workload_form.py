"""The What if page's form chooses a workload and changes it. The browser may be a stranger's."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from dashboard import files, library, split_form, training_form, uploads, url, widgets
from dashboard.library import OpenResult
from engine.analysis.origins import own_profile, own_workload
from engine.backends.registry import BACKENDS
from engine.base.errors import InputError, MachineError
from engine.base.files import bundled
from engine.base.names import printable
from engine.base.training_fields import TRAIN, TrainableFields
from engine.base.values import MAX_SIZE, keyword
from engine.base.weight_formats import WORKLOAD_DTYPES
from engine.result.schema import Result
from engine.result.sizing import Sizing
from engine.runner.devices import DEFAULT_PROFILE
from engine.runner.runs import stored_workload
from engine.simulate.catalogue import profile_names
from engine.tools.standing import subject
from engine.workload.document import Document
from engine.workload.loading import Reader, sealed_reader
from engine.workload.overrides import parse_settings
from engine.workload.programs.schema import Program
from engine.workload.schema import KINDS, GemmList, Workload, with_dtype, without_real_values
from engine.workload.transformer import Transformer

OPEN_RESULT = "result"
FIELDS = (
    *("mode", "batch", "seq_len", "precision", "set", "over", "values", "swept"),
    *training_form.BOXES,
    *split_form.PARAMETERS,
)
"""The URL's parameters that belong to one workload."""

_CACHED_MODES = ("prefill", "decode")
_MIXED, _USUAL = "mixed", "usual"
_SET_HELP = "Any field of a workload, as `--set` takes it: `layers=24 experts.top_k=4`."


class Scenario(NamedTuple):
    workload: Workload
    device: str
    """The name or the file of the GPU's profile."""
    backend: str | None
    """The one backend to predict, or None for the default variants."""
    unchanged: tuple[Workload, str]
    unchanged_name: str
    changes: dict[str, str]
    """The words for each field that differs from the unchanged workload's, such as `batch=64`."""
    notices: list[str]

    def name(self, is_measured: bool = False, swept: str | None = None) -> str:
        """Return a name that says what was changed, such as `bert,batch=64,fp8,h200`."""
        words = [self.unchanged_name, *(word for field, word in self.changes.items() if field != swept)]
        if is_measured or self.device != self.unchanged[1]:
            words.append("measured" if is_measured else Path(self.device).stem)
        return ",".join(filter(None, [*words, self.backend, swept and f"by-{swept}"]))


class BaseWorkload(NamedTuple):
    read: Reader
    device: str = DEFAULT_PROFILE


def draw() -> Scenario | None:
    """Draw the form and return what it asks for. Without a workload, the page says why and this returns None."""
    row = st.container(horizontal=True, gap="xsmall", vertical_alignment="bottom")
    try:
        with row:
            path = choose_workload("workload", bundled_workloads(), FIELDS)
        if (start := base_workload(path)) is None:
            return None
        below = st.container()
        with row:
            return _draw_fields(start, None if path else library.chosen_path(), below)
    except (InputError, MachineError) as error:
        widgets.problem("This workload cannot be used.", str(error))
        return None


def bundled_workloads() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("workloads").glob("*.yaml"))}


def choose_workload(
    key: str, shipped: dict[str, Path], resets: Sequence[str], default: str | None = None
) -> Path | None:
    """Draw the choice of a bundled or uploaded workload, and return its file, or None for that of the open file."""
    own = uploads.inputs("workloads")
    labels = {name: name for name in shipped} | uploads.labels(own)
    if library.chosen_path():
        labels[OPEN_RESULT] = "That of the open result"
    about = "To add your own, open its `config.json`, YAML, CSV or saved program in the sidebar."
    return (shipped | own).get(url.select("Workload", key, labels, default, resets, width=210, help=about))


def base_workload(path: Path | None) -> BaseWorkload | None:
    """Return a chosen workload. If that is the open file's and it has none, the page says so and this returns None."""
    return _of_open_file() if path is None else BaseWorkload(file_reader(path))


@st.cache_resource(max_entries=16, show_spinner=False)
def file_reader(path: Path) -> Reader:
    return uploads.workload_reader(path, printable(path.name))


def _draw_fields(start: BaseWorkload, result_path: Path | None, below: DeltaGenerator) -> Scenario:
    original, profiles = start.read({}).workload, uploads.inputs("profiles")
    sizes = _size_fields(original)
    dtype_place = st.container(width="content")
    gpus = {name: name for name in profile_names()} | uploads.labels(profiles)
    gpu = url.select("GPU", "gpu", gpus, start.device, width=110)
    backend = url.select("Backend", "backend", [_USUAL, *BACKENDS], resets=["runs_as"], width=115)
    example = "seed=1" if original.kind in ("program", "gemm") else "layers=24"
    typed = url.text("Other fields", "set", placeholder=example, width=175, help=_SET_HELP)
    changed = {field: value for field, value in sizes.items() if value != getattr(original, field)}
    workload, boxes, resets = original, [*sizes, "dtype"], {}
    if "mode" in sizes and isinstance(original, TrainableFields):
        if sizes["mode"] == TRAIN:
            with below:
                changed |= training_form.changes(original)
            boxes += training_form.BOXES
        else:
            resets = training_form.resets(original)
    if isinstance(original, TrainableFields):
        split = split_form.values(original, sizes.get("mode", original.mode) == TRAIN)
        changed |= {field: value for field, value in split.items() if value != getattr(original, field)}
        boxes += split
    try:
        settings = typed_settings(typed, boxes)
        reading = start.read(resets | changed | settings)
        workload = reading.workload
    finally:  # it is drawn last, since the other fields can give rows and steps dtypes of their own
        with dtype_place:
            dtype = _choose_dtype(workload)
    changes = {field: _word(field, value) for field, value in (changed | settings).items()}
    if dtype:
        workload, changes["dtype"] = with_dtype(workload, dtype), dtype
    device, only = str(profiles.get(gpu, gpu)), None if backend == _USUAL else backend
    name = files.stem_of(result_path) if result_path else original.name
    return Scenario(workload, device, only, (original, start.device), name, changes, reading.notices)


def _word(field: str, value: object) -> str:
    """Return a change as a part of a name. A mode speaks for itself, and a list loses its punctuation."""
    text = "-".join(re.findall(r"[\w.+-]+", str(value)))
    return text if field == "mode" else f"{field}={text}"


def _choose_dtype(workload: Workload) -> str | None:
    """Draw the dtypes that the workload runs in, and return another if the user has chosen one for all of it."""
    if isinstance(workload, GemmList):
        own = list(dict.fromkeys(row.dtype or workload.dtype for row in workload.gemms))
    else:
        own = list(dict.fromkeys([workload.dtype, *(dtype for _, dtype in workload.step_dtypes or ())]))
    labels, default = {name: name for name in WORKLOAD_DTYPES}, _MIXED if own[1:] else own[0]
    if own[1:]:
        labels = {_MIXED: " + ".join(own)} | labels
    about = "Its rows or steps have dtypes of their own. Choosing one puts them all in it." if own[1:] else None
    width = max(100, 60 + 7 * len(labels[default]))
    chosen = url.select("Dtype", "precision", labels, default, width=width, help=about)
    return None if chosen == default else chosen


def _of_open_file() -> BaseWorkload | None:
    """Return the open result's workload, in the dtypes and on the GPU of the variant that other pages start with."""
    found = library.chosen()
    if isinstance(found, Sizing):
        return BaseWorkload(sealed_reader(Document("the open sizing", dict(found.workload))))
    if not (
        isinstance(found, OpenResult) and found.result.variants and str(found.result.workload.get("kind")) in KINDS
    ):
        widgets.needs("The open file has no workloads.", "gemmscope trace import FILE --gemms gemms.yaml")
        return None
    return found.cached(_own_start, found.result)


def _own_start(result: Result) -> BaseWorkload:
    variant = subject(result)
    workload, (profile, notes) = own_workload(result, variant), own_profile(result, variant)
    document = Document("the open result", stored_workload(without_real_values(workload)))
    if without_real_values(workload) != workload:
        document.notices.append("Its real weights and input are left out, and random ones used.")
    if profile and profile.name in profile_names():
        document.notices.extend(notes)
        return BaseWorkload(sealed_reader(document), profile.name)
    document.notices.append("This machine has no profile of the result's GPU, so the prediction is for another.")
    return BaseWorkload(sealed_reader(document))


def _size_fields(workload: Workload) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if not isinstance(workload, GemmList | Program):
        is_decoder = isinstance(workload, Transformer) and workload.causal
        modes = ("forward", *(_CACHED_MODES if is_decoder else ()), TRAIN)
        values["mode"] = url.select("Mode", "mode", modes, workload.mode, width=115)
        values["batch"] = url.integer("Batch", "batch", workload.batch, 1, MAX_SIZE, width=80)
    if isinstance(workload, Transformer) and workload.seq_len:
        values["seq_len"] = url.integer("Seq length", "seq_len", workload.seq_len, 1, MAX_SIZE, width=90)
    return values


def typed_settings(text: str, boxes: list[str]) -> dict[str, Any]:
    try:
        settings = parse_settings(shlex.split(text))
    except ValueError as error:
        raise InputError(f"other fields: {str(error).removeprefix('--set ')}") from None
    if repeated := next((key for key in map(keyword, settings) if key in boxes), None):
        raise InputError(f"other fields: {repeated} has a box of its own; set it there")
    return settings
