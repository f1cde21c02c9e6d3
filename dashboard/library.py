"""Finding results, and opening the one that the pages show."""

import os
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import streamlit as st

from dashboard.widgets import needs
from engine.analysis.context import headline
from engine.analysis.tables import step_table
from engine.errors import InputError
from engine.files import bundled
from engine.result.schema import Result


@dataclass(frozen=True)
class Opened:
    """Shared between sessions, so a page must not change it."""

    result: Result
    steps: pd.DataFrame


def opened() -> Opened:
    chosen: Opened = st.session_state["opened"]
    return chosen


def choose_result() -> bool:
    """Draws the picker. True if `opened` has a result to give; if not, the page says why."""
    files = _files()
    if not files:
        needs("There are no results in ./results/ yet.", "gemmscope run bert")
        return False
    path = files[st.sidebar.selectbox("Result", list(files), key="result")]
    try:
        chosen = _open(path, _modified_ns(path))
    except InputError as error:
        st.error("This file cannot be shown. Choose another in the sidebar.")
        st.text(str(error).encode(errors="replace").decode())
        return False
    st.text(headline(chosen.result))
    if not chosen.result.variants:
        needs("This result has no variants.", "gemmscope run WORKLOAD")
        return False
    st.session_state["opened"] = chosen
    return True


def _files() -> dict[str, Path]:
    """By label: the user's results, newest first, then the examples, starting with BERT."""
    results = sorted(Path("results").glob("*.json"), key=_modified_ns, reverse=True)
    examples = sorted(bundled("traces").glob("*.json"), key=lambda path: (path.stem != "bert", path.stem))
    labelled = {os.fsencode(path.name).decode(errors="replace"): path for path in results}
    return labelled | {f"{path.stem} (example)": path for path in examples}


def _modified_ns(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:  # opening it will say what is wrong
        return 0


@st.cache_resource(max_entries=4, show_spinner="Opening the result")
def _open(path: Path, modified_ns: int) -> Opened:
    """`modified_ns` is part of the cache's key, so that a rewritten file is read again."""
    result = Result.load(path)
    try:
        return Opened(result, step_table(result.variants))
    except (OverflowError, TypeError):
        raise InputError(f"{path}: is not a result that gemmscope wrote: a count or size is out of range") from None
