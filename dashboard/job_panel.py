"""The sidebar's panel for the server's one job, which every page and every browser shows."""

import re
import time

import streamlit as st

from dashboard import files, url, widgets
from dashboard.jobs import Job, Jobs, Task
from engine.base.errors import MachineError

_AWAITED = "awaited"
_PAGES = {"bench": "hgemm", "size": "size"}
_WITH_ANOTHER_OUT = re.compile(r"(delete it,? or )?choose another --out$")  # which the button "Start over" does


@st.cache_resource(show_spinner=False)
def jobs() -> Jobs:
    return Jobs()


def start(task: Task, opens: bool = False, **changes: str) -> None:
    """Start the task, and make any changes to the URL. If it `opens`, its file takes the place of the open one."""
    try:
        job = jobs().start(task)
    except MachineError as error:
        widgets.problem("It could not start.", str(error))
        return
    st.session_state[_AWAITED] = (job, st.query_params.get("result")) if opens else None
    if changes:
        url.write(**changes)
    st.rerun()


def open_if_awaited() -> None:
    """Open the file of a job that has succeeded, unless the user has turned to another meanwhile."""
    job, label = st.session_state.get(_AWAITED) or (None, None)
    if job is None or job.is_running:
        return
    st.session_state[_AWAITED] = None
    if not job.failure and label == st.query_params.get("result") and job.task.out.exists():
        jobs().dismiss(job)
        url.write(result=files.label_of(job.task.out))


def draw() -> None:
    if (job := jobs().last) is None:
        return
    with st.container(border=True, gap="xsmall"):
        widgets.text(job.task.title)
        if job.is_running:
            _progress(job)
            return
        if job.was_stopped:
            st.warning("Stopped.")
        elif failure := job.failure:
            widgets.problem("It failed.", _WITH_ANOTHER_OUT.sub("start it over", failure))
        with st.container(horizontal=True):
            if job.task.out.exists() and st.button("Open it", key="open_job", type="primary"):
                jobs().dismiss(job)
                url.go(_PAGES.get(job.task.command, "overview"), result=files.label_of(job.task.out))
            st.button("Close", key="close_job", on_click=jobs().dismiss, args=(job,))


@st.fragment(run_every=0.5)
def _progress(job: Job) -> None:
    if not job.is_running:
        st.rerun()
    activity, done, total = job.progress
    st.progress(min(1.0, done / total) if total else 0.0)
    count = f", {done:,} of {total:,}" if total else ""
    widgets.text(f"{activity}{count} ({time.monotonic() - job.started:.0f} s)")
    st.button("Stop", key="stop_job", on_click=job.stop)
