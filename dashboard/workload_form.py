"""Choosing a workload and changing it, in a browser that may be a stranger's."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple

import streamlit as st

from dashboard import files, library, widgets
from dashboard.library import Opened
from engine.devices import DEFAULT_PROFILE
from engine.dtypes import DTYPES
from engine.errors import InputError, MachineError
from engine.files import bundled
from engine.names import printable
from engine.simulate.catalogue import shipped_files, user_files
from engine.workload.document import Document
from engine.workload.loading import Reader, parse_setting, sealed_reader
from engine.workload.model_fields import REAL_VALUES
from engine.workload.schema import KINDS, GemmList, Workload, with_dtype
from engine.workload.sources import MAX_FILE_MIB, Source
from engine.workload.transformer import Transformer
from engine.workload.values import MAX_SIZE

OPEN_RESULT, UPLOAD = "That of the open result", "My own file…"

_MODES = ("forward", "prefill", "decode")


class Question(NamedTuple):
    original: Workload
    workload: Workload
    device: str
    """A profile's name."""
    notices: list[str]


def draw() -> Question | None:
    """None if there is no workload, and the page then says why."""
    shipped = {path.stem: path for path in sorted(bundled("workloads").glob("*.yaml"))}
    names = [*shipped, *[OPEN_RESULT] * (library.chosen_path() is not None), UPLOAD]
    row = st.container(horizontal=True)
    name = row.selectbox("Workload", names, key="workload", persist_state="session", width=220)
    try:
        key, read = _reader(name, shipped)
        if read is None:
            return None
        original = read({}).workload
        with row:
            changes = _size_fields(original, key)
            dtype = _field(st.selectbox, "Dtype", key, list(DTYPES), list(DTYPES).index(original.dtype), width=115)
            devices = [*shipped_files(), *user_files()]
            device = st.selectbox(
                "GPU", devices, devices.index(DEFAULT_PROFILE), key="gpu", persist_state="session", width=120
            )
            settings = _field(st.text_input, "Other fields", key, placeholder="layers=24 ffn=4096", width=175)
        reading = read(changes | _settings(settings))
    except (InputError, MachineError) as error:
        widgets.problem("This workload cannot be used.", str(error))
        return None
    workload = with_dtype(reading.workload, dtype) if dtype != original.dtype else reading.workload
    return Question(original, workload, device, reading.notices)


def _reader(name: str, shipped: dict[str, Path]) -> tuple[str, Reader | None]:
    """With a key that differs for each workload."""
    if name == UPLOAD:
        return _uploaded()
    if name != OPEN_RESULT:
        return name, _shipped(shipped[name])
    found = library.chosen()
    fields = found.result.workload if isinstance(found, Opened) else getattr(found, "workload", {})
    if str(fields.get("kind")) not in KINDS:
        widgets.needs("The open file has no workloads.", "gemmscope trace import FILE --gemms gemms.yaml")
        return name, None
    document = Document("the open result", {key: value for key, value in fields.items() if key not in REAL_VALUES})
    if len(document.fields) < len(fields):
        document.notices.append("Its real weights and input are left out, and drawn ones take their place.")
    return str(library.chosen_path()), sealed_reader(document)


@st.cache_resource(show_spinner=False)
def _shipped(path: Path) -> Reader:
    return sealed_reader(Source(path, path.name, path.stem))


def _uploaded() -> tuple[str, Reader | None]:
    """The session keeps it, since an uploader forgets its file when the page changes."""
    state = st.session_state
    upload = st.file_uploader(
        "A Hugging Face config.json, a workload's YAML, a CSV of GEMMs or a cuBLASLt log", max_upload_size=MAX_FILE_MIB
    )
    if upload and upload.file_id != state.get("own_workload", ("",))[0]:
        state.pop("own_workload", None)
        with files.uploaded(upload.name, upload.getvalue()) as path:
            source = Source(path, printable(upload.name), upload.name.rpartition(".")[0] or upload.name)
            state["own_workload"] = upload.file_id, sealed_reader(source)
    kept: tuple[str, Reader | None] = state.get("own_workload", ("", None))
    return kept


def _field(widget: Any, label: str, key: str, *arguments: Any, **options: Any) -> Any:
    """Each workload keeps its own values, through changes of page too."""
    return widget(label, *arguments, key=f"{label}_{key}", persist_state="session", **options)


def _size_fields(workload: Workload, key: str) -> dict[str, Any]:
    """Those that differ from the workload's own."""
    values: dict[str, Any] = {}
    if isinstance(workload, Transformer) and workload.causal:
        values["mode"] = _field(st.selectbox, "Mode", key, _MODES, _MODES.index(workload.mode), width=120)
    if not isinstance(workload, GemmList):
        values["batch"] = _field(st.number_input, "Batch", key, 1, MAX_SIZE, workload.batch, width=85)
    if isinstance(workload, Transformer) and workload.seq_len:
        values["seq_len"] = _field(st.number_input, "Length", key, 1, MAX_SIZE, workload.seq_len, width=95)
    return {field: value for field, value in values.items() if value != getattr(workload, field)}


def _settings(text: str) -> dict[str, Any]:
    try:
        return dict(map(parse_setting, shlex.split(text)))
    except ValueError as error:
        raise InputError(f"other fields: {str(error).removeprefix('--set ')}") from None
