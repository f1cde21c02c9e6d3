"""The Size page's form starts `gemmscope size`. The browser may be a stranger's, so nothing in it can name a file."""

from dataclasses import replace

import streamlit as st

from dashboard import files, job_panel, url, widgets, workload_form
from dashboard.jobs import Task
from engine.base.errors import InputError, MachineError
from engine.base.spellings import field_name
from engine.base.training_fields import RANK_FIELDS, trains
from engine.base.weight_formats import WORKLOAD_DTYPES
from engine.result.sizing import LATENCIES, Sizing
from engine.runner.devices import DEFAULT_PROFILE
from engine.simulate.catalogue import profile_names
from engine.tools.sizing.request import DECIDED, MOST_TOKENS, Request, checked
from engine.workload.loading import Reader
from engine.workload.schema import Workload
from engine.workload.transformer import Transformer

FIELDS = ("dtypes", "model_set")
"""These parameters of the URL belong to one workload."""

_USUAL_MODEL, _USUAL_PROMPT, _USUAL_OUTPUT = "llama3-8b-decode", 1024, 256
_LIMITS = {"ttft": ("First token within", "500 ms"), "tpot": ("Each token within", "30 ms")}


def draw(opened: Sizing | None) -> None:
    """Draw the form, which starts with what the open sizing was asked."""
    try:
        request, read, typed = _draw_fields(opened)
        is_clicked = st.button("Search", "search", type="primary", disabled=job_panel.jobs().is_busy)
        if read:
            task, notices = _task(request, read, typed)
            widgets.lines(notices)
            if is_clicked:
                job_panel.start(task, opens=True)
    except (InputError, MachineError) as error:
        widgets.problem("This cannot be searched.", str(error))


def _draw_fields(opened: Sizing | None) -> tuple[Request, Reader | None, str]:
    """Return the options, the workload's reader if there is a workload, and the text of "Other fields"."""
    bundled = workload_form.bundled_workloads().items()
    decoders = {name: path for name, path in bundled if _is_decoder(workload_form.file_reader(path)({}).workload)}
    with st.container(horizontal=True, gap="xsmall", vertical_alignment="bottom"):
        default = workload_form.OPEN_RESULT if opened else _USUAL_MODEL
        path = workload_form.choose_workload("model", decoders, FIELDS, default)
        prompt, output = (opened.prompt, opened.output) if opened else (_USUAL_PROMPT, _USUAL_OUTPUT)
        prompt = url.integer("Prompt tokens", "prompt", min(prompt, MOST_TOKENS), 1, MOST_TOKENS, width=110)
        output = url.integer("Output tokens", "output", min(output, MOST_TOKENS), 1, MOST_TOKENS, width=110)
        ttft, tpot = (_limit(name, opened.limits_us.get(name) if opened else None) for name in LATENCIES)
        about = "Any field of the workload, as `--set` takes it. A `tensor_parallel` given here is the only one tried."
        typed = url.text("Other fields", "model_set", placeholder="kv_dtype=fp8", width=175, help=about)
    with st.container(horizontal=True, gap="xsmall", vertical_alignment="bottom"):
        devices = url.several("GPUs", "devices", profile_names(), opened.devices if opened else [DEFAULT_PROFILE])
        own = _asked_dtypes(opened) if opened and path is None else []
        dtypes = url.several("Dtypes", "dtypes", list(WORKLOAD_DTYPES), own, placeholder="The workload's")
        gpus = url.text("GPUs in a server", "gpus", placeholder="1,2,4,8", width=130)
    with st.container(horizontal=True, gap="xsmall", vertical_alignment="bottom"):
        prices = [(name, _price(name, opened.prices.get(name) if opened else None)) for name in devices]
    request = Request(
        "",
        prompt,
        output,
        devices,
        dtype=",".join(dtypes) or None,
        gpus=gpus.strip() or None,
        max_ttft=ttft,
        max_tpot=tpot,
        prices=[(name, price) for name, price in prices if price],
    )
    base = workload_form.base_workload(path)
    return request, base.read if base else None, typed


def _is_decoder(workload: Workload) -> bool:
    return isinstance(workload, Transformer) and workload.causal and not workload.encoder


def _asked_dtypes(sizing: Sizing) -> list[str]:
    """Return no dtype if the sizing has only its workload's, since naming one would replace the steps' own dtypes."""
    dtypes = list(dict.fromkeys(point.dtype for point in sizing.points))
    return [] if dtypes == [sizing.workload.get("dtype")] else dtypes


def _limit(name: str, own_us: float | None) -> str | None:
    (label, example), own = _LIMITS[name], f"{own_us / 1e3:.10g} ms" if own_us else ""
    about = f"A limit on the mean {LATENCIES[name]}, with its unit, such as {example}."
    return url.text(label, f"max_{name}", own, True, placeholder="no limit", width=150, help=about).strip() or None


def _price(device: str, own: float | None) -> str:
    about = "The price of one GPU for an hour, in any currency. With prices, the best server is the cheapest."
    label, default = f"Price of {device}", "" if own is None else f"{own:.10g}"
    return url.text(label, f"price_{device}", default, True, placeholder="optional", width=150, help=about).strip()


def _task(request: Request, read: Reader, typed: str) -> tuple[Task, list[str]]:
    """Return the command and the notices about its workload. The options are checked first, as the command would."""
    if not request.devices:
        raise InputError("choose at least one GPU")
    if request.prices and (lacking := [name for name in request.devices if name not in dict(request.prices)]):
        raise InputError(f"{lacking[0]} has no price; give one for every GPU, or for none")
    settings = workload_form.typed_settings(typed, ["dtype"])
    if decided := next((key for key in settings if field_name(key) in DECIDED), None):
        raise InputError(f"other fields: {decided} follows from the tokens and the users; remove it")
    original, asked = read({}).workload, set(map(field_name, settings))
    unsplit = {way: 1 for way in RANK_FIELDS if way not in asked and getattr(original, way, 1) != 1}
    reading = read(({"mode": "forward"} if trains(original) else {}) | unsplit | settings)
    workload = reading.workload
    checked(replace(request, workload=workload))
    values = {
        "prompt": request.prompt,
        "output": request.output,
        "device": ",".join(request.devices),
        "dtype": request.dtype,
        "gpus": request.gpus,
        "max-ttft": request.max_ttft,
        "max-tpot": request.max_tpot,
    }
    options = (
        *(f"--{option}={value}" for option, value in values.items() if value),
        *(f"--price={name}={price}" for name, price in request.prices),
        *(f"--set={way}={getattr(workload, way)}" for way in RANK_FIELDS if way in asked),
    )
    aside = [f"Its {way}={getattr(original, way)} is set aside, since the search chooses the split." for way in unsplit]
    task = Task(f"Sizing of {workload.name}", "size", options, files.new_path(f"{workload.name}-sizing"), workload)
    return task, [*reading.notices, *aside]
