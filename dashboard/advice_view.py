"""The Overview's advice: the first item in a line, and the rest on request."""

import streamlit as st

from dashboard import url, widgets
from dashboard.library import OpenResult
from engine.base.errors import InputError, MachineError
from engine.result.advice import Advice, Item
from engine.result.schema import Result
from engine.result.training import is_planned_training
from engine.tools.standing import fits, subject

MAX_ITEMS = 3
MAX_STEPS_UNASKED = 3000
_HELP = "Each saving is for that change alone. `gemmscope advise` tries more changes, and can measure them."


def draw_first(opened: OpenResult) -> Advice | None:
    """Draw the first item, and return the advice if there is any."""
    st.markdown("**First advice**", help=_HELP)
    variant = subject(opened.result)
    is_urgent = variant.status == "overflow" or (is_planned_training(variant) and not fits(variant))
    is_slow = len(variant.steps) > MAX_STEPS_UNASKED and variant.source != "traced" and not is_urgent
    if is_slow and not url.toggle("Try changes, which takes a while", "advise"):
        return None
    with st.spinner("Trying changes"):
        advice = opened.cached(_advice, opened.result)
    if isinstance(advice, str):
        widgets.text(f"No advice: {advice}.")
        return None
    from engine.tools.advice.wording import total_text, why_none

    if not advice.items:
        widgets.text(why_none(advice))
        return None
    first = advice.items[0]
    shares = total_text(advice) if first.is_for_speed else ""
    attempt = f"Try {' '.join(first.options)}" if first.options else ""
    widgets.text(" ".join(filter(None, [f"{advice.variant}: {_headline(first)}", shares, attempt])))
    return advice


def draw_all(advice: Advice) -> None:
    from engine.tools.advice.wording import detail_lines, leading

    with st.expander("All advice, with its causes"):
        for rank, item in leading(advice, MAX_ITEMS):
            widgets.text("\n    ".join([f"{rank}. {_headline(item)}", *detail_lines(item)]))
        widgets.text(f"Savings are against {advice.variant}.")


def _headline(item: Item) -> str:
    from engine.tools.advice.wording import headline_of

    verb, alters = "Save " if item.is_for_speed else "", "" if item.keeps_function else " This alters the model."
    return f"{verb}{headline_of(item).replace('+-', '± ', 1)}.{alters}"


def _advice(result: Result) -> Advice | str:
    from engine.tools.advice.advise import advise_result  # slow to import, and drawn last

    try:
        return advise_result(result, error=False, only_top=True)
    except (InputError, MachineError) as error:
        return str(error)
