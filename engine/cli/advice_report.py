"""Advice in the terminal."""

from rich.console import Console

from engine.advice.advise import advise_result
from engine.advice.schema import Advice
from engine.advice.wording import detail_lines, saving_text, steps_text, why_none
from engine.cli.table import number
from engine.errors import InputError, MachineError
from engine.result.schema import Result

_HEADINGS = {
    True: "Changes that keep the model's function",
    False: "Changes that alter its architecture or its results",
}


def print_advice(advice: Advice, console: Console) -> None:
    where = f"{'for' if advice.source == 'predicted' else 'on'} {advice.device or 'an unnamed GPU'}"
    console.print(f"{advice.workload} as {advice.variant}: {number(advice.time_us)} us, {advice.source} {where}\n")
    for keeps, heading in _HEADINGS.items():
        ranked = [(rank, item) for rank, item in enumerate(advice.items, 1) if item.keeps_function is keeps]
        if ranked:
            console.print(heading, style="bold")
        for rank, item in ranked:
            lines = [f"{rank:>2}. {saving_text(item, 'us')}: {item.change}.", *detail_lines(item, "us")]
            console.print(*lines, sep="\n    ", end="\n\n", soft_wrap=True)
    console.print("Each saving is for that change alone, so they do not add up." if advice.items else why_none(advice))


def print_top_advice(result: Result, console: Console, profile: str | None = None) -> None:
    """The last line of a run's summary. It is predicted, so that it costs the run little."""
    try:
        advice = advise_result(result, profile, error=False, only_top=True)
    except (InputError, MachineError) as error:
        console.print(f"No advice: {error}.", soft_wrap=True)
        return
    if not advice.items:
        more = " `gemmscope advise` says which." * (not advice.is_complete and advice.time_us is not None)
        console.print(f"Advice for {advice.variant}: {why_none(advice)}{more}", soft_wrap=True)
        return
    top = advice.items[0]
    text = f"{top.change} ({steps_text(top.steps)}), to save {saving_text(top, 'us')}" + "; this alters the model" * (
        not top.keeps_function
    )
    console.print(f"Top advice for {advice.variant}: {text}. `gemmscope advise` has more.", soft_wrap=True)
