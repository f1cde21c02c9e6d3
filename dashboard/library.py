"""The open file, and a cache of what the pages have computed from it."""

import gc
from collections.abc import Callable, Hashable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

import pandas as pd
import streamlit as st

from dashboard import files, missing, url, widgets
from engine.analysis.breakdown import shown_step_table
from engine.analysis.context import headline
from engine.base.errors import InputError, MachineError
from engine.result.benchmark import Bench
from engine.result.in_pass import has_waits
from engine.result.schema import Result, Variant
from engine.result.sizing import Sizing
from engine.result.sweep import Sweep

Value = TypeVar("Value")
Arguments = TypeVarTuple("Arguments")


class OpenResult:
    """A result with its cached tables. Sessions share it, so a page must change neither it nor what it returns."""

    def __init__(self, result: Result) -> None:
        self.result = result
        self._computed: dict[Hashable, tuple[object, Any]] = {}

    @cached_property
    def steps(self) -> pd.DataFrame:
        return shown_step_table(self.result.variants)

    def steps_of(self, variant: Variant) -> pd.DataFrame:
        return self.cached(_rows_of, self.steps, variant.id)

    def cached(self, function: Callable[[*Arguments], Value], *arguments: *Arguments) -> Value:
        """Call the function once. An unhashable argument must be a part of this result, or be cached itself."""
        key = (function, *(each if isinstance(each, Hashable) else id(each) for each in arguments))
        if key not in self._computed:
            self._computed[key] = arguments, function(*arguments)  # an id is unique only while its object lives
        value: Value = self._computed[key][1]
        return value


def _rows_of(steps: pd.DataFrame, variant: str) -> pd.DataFrame:
    return steps[steps["variant"] == variant]


OpenFile = OpenResult | Sweep | Sizing | Bench

_SHOWN_ELSEWHERE = {Sweep: ("sweep", "overview"), Sizing: ("sizing", "size"), Bench: ("benchmark", "hgemm")}


def open_file(path: Path) -> OpenFile:
    """Return the file's content. If the file does not open, the page says why and ends."""
    found = _open(path, files.modified_ns(path))
    if isinstance(found, str):
        widgets.problem("This file cannot be shown. Choose another.", found)
        st.stop()
    return found


@st.cache_resource(max_entries=6, show_spinner="Opening the file")
def _open(path: Path, modified_ns: int) -> OpenFile | str:
    """Return the content or an error message.

    `modified_ns` is in the cache's key, so a rewritten file is read again.
    """
    try:
        content = files.load(path)
    except (InputError, MachineError) as error:
        return str(error)
    gc.freeze()  # a large result is millions of objects and no cycles, and each search of them takes seconds
    return OpenResult(content) if isinstance(content, Result) else content


def chosen_path() -> Path | None:
    """Return the file that is chosen in the sidebar."""
    path: Path | None = st.session_state["path"]
    return path


def chosen() -> OpenFile:
    if (path := chosen_path()) is None:
        missing.example("There are no results yet.")
        st.stop()
    return open_file(path)


def chosen_result() -> OpenResult:
    """Draw the result's headline and return it. If the file has no steps, the page says so and ends."""
    found = chosen()
    if isinstance(found, OpenResult) and found.result.variants:
        variants = found.result.variants
        kinds = [*(variant.source for variant in variants), *("predicted" for _ in filter(has_waits, variants))]
        widgets.sources(kinds, headline(found.result))
        widgets.show_warnings(found.result.warnings)
        return found
    if isinstance(found, OpenResult):
        missing.example("This result has no variants.")
    else:
        noun, page = _SHOWN_ELSEWHERE[type(found)]
        st.info(f"This page shows results, and the open file is a {noun}.")
        url.link(page, "Show it")
    st.stop()
