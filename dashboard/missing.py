"""A page that lacks its data says so, with a button that makes the data where the dashboard can.

    missing.in_result("This result has no errors.", "Predict its error", opened.result)
    missing.in_result("It has one dtype.", "Add bf16", opened.result, "--dtype=fp16,bf16")
    missing.in_result("Kernel names come from a GPU.", "Measure it", opened.result, needs_gpu=True)
    missing.benchmark("There is no ladder.", ladder=True)
    missing.example("There are no results yet.")

The button starts the server's one job, whose progress is in the sidebar. When the job ends, the page opens the new
file. Where the dashboard cannot run it (a trace has no workload, or there is no GPU), the page gives the command. For
what it never runs, such as `calibrate`, use `widgets.needs`. `lack` and `label` are Markdown, so they must hold no text
from a file. A label is its button's key, so it can appear once on a page.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import streamlit as st

from dashboard import files, job_panel, widgets
from dashboard.jobs import Task, why_no_gpu
from engine.analysis.origins import own_profile, own_workload
from engine.backends.registry import BACKENDS
from engine.base.errors import InputError
from engine.base.weight_formats import WORKLOAD_DTYPES
from engine.passes.fusion_rules import FUSIONS
from engine.result.programs import TORCH
from engine.result.schema import EAGER, Result
from engine.simulate.catalogue import profile_names
from engine.tools.standing import subject
from engine.workload.schema import without_real_values


def in_result(lack: str, label: str, result: Result, *options: str, needs_gpu: bool = False) -> None:
    """Offer `gemmscope run` of the result's workload, with its error pass and any options.

    A measured result is measured again if there is a GPU. Any other is predicted for its own GPU.
    """
    command = " ".join(["gemmscope run WORKLOAD", *options, *(["--device=cuda"] if needs_gpu else [])])
    if (task := _run_again(result, options, needs_gpu)) is None:
        widgets.needs(lack, command, " on a machine with a GPU" if needs_gpu and why_no_gpu() else "")
    else:
        _offer(lack, label, task)


def _run_again(result: Result, options: Sequence[str], needs_gpu: bool) -> Task | None:
    if not result.variants or (needs_gpu and why_no_gpu()):
        return None
    variant = subject(result)
    try:
        own = own_workload(result, variant)
    except InputError:
        return None
    if needs_gpu or (variant.source == "measured" and not why_no_gpu()):
        device, title = "cuda", f"Measuring {own.name}"
    elif (profile := own_profile(result, variant)[0]) and profile.name in profile_names():
        device, title = profile.name, f"Predicting {own.name} for {profile.name}"
    else:
        return None
    workload = without_real_values(own)  # an uploaded result must not have the server read the files that it names
    title += " with random weights" if workload != own else ""
    path = st.session_state.get("path")
    words = [option.partition("=")[2] for option in options] or ["measured" if needs_gpu else "error"]
    out = files.new_path(",".join([files.stem_of(path) if path else own.name, *words]))
    return Task(title, "run", (f"--device={device}", *_same_variants(result, options), *options), out, workload)


def _same_variants(result: Result, options: Sequence[str]) -> Iterator[str]:
    """Yield the options that give the result's dtypes, backends and fusions again, unless others are asked for."""
    asked = {option.partition("=")[0] for option in options}
    dtypes, backends, fusions = (
        list(dict.fromkeys(getattr(variant, field) for variant in result.variants))
        for field in ("dtype", "backend", "fusion")
    )
    if "--dtype" not in asked and dtypes[1:] and set(dtypes) <= set(WORKLOAD_DTYPES):
        yield f"--dtype={','.join(dtypes)}"
    ways = {(variant.backend, variant.fusion) for variant in result.variants}
    is_chosen = ways == set(product(backends, fusions))  # which the usual variants are not
    are_known = set(backends) <= {*BACKENDS, TORCH} and set(fusions) <= {*FUSIONS, EAGER}
    if is_chosen and are_known and not asked & {"--backend", "--fusion"}:
        yield from (f"--backend={','.join(backends)}", f"--fusion={','.join(fusions)}")


def benchmark(lack: str, ladder: bool = False) -> None:
    """Offer `gemmscope bench`."""
    options, name = (("--ladder",), "ladder") if ladder else ((), "benchmark")
    if why_no_gpu():
        widgets.needs(lack, " ".join(["gemmscope bench", *options]), " on a machine with a GPU")
    else:
        _offer(lack, f"Measure the {name}", Task(f"Measuring the {name}", "bench", options, files.new_path(name)))


def example(lack: str) -> None:
    """Offer `gemmscope run bert`."""
    _offer(lack, "Run BERT", Task("Running bert", "run", ("bert",), files.new_path("bert")))


def _offer(lack: str, label: str, task: Task) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.info(lack)
        is_clicked = st.button(label, key=label, type="primary", disabled=job_panel.jobs().is_busy)
    if is_clicked:
        job_panel.start(task, opens=True)
