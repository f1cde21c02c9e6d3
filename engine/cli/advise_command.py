"""`gemmscope advise` finds what to change, and prints it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from engine.base.files import check_writable
from engine.base.units import with_human_times
from engine.cli.advice_report import print_advice
from engine.cli.advice_screen import advice_screen
from engine.cli.output import deliver, drawn, warned_first
from engine.cli.terminal import Terminal
from engine.result.advice import Advice, Item, advice_json, item_rows
from engine.result.step_rows import rows_csv
from engine.tools.advice.request import checked_request


def run_advise(
    name: str, settings: Sequence[str], device: str | None, choices: tuple[str | None, str | None, str | None],
    error: bool, terminal: Terminal, out: Path | None,
) -> None:  # fmt: skip
    """Advise on a workload or a result. `choices` are the backend, the fusion and the dtype."""
    request = checked_request(name, device, choices, settings)
    terminal.tell(request.notices)
    notices = [f"For advice on another variant, give {request.inputs[0]}#ID."] if request.has_other_variants else []
    if out:
        check_writable(out, [*request.inputs, Path(device or "auto")])
    with terminal.progress() as progress:
        advice = request.find(error, progress)
    if terminal.is_brief:
        terminal.deliver(out, advice.save, partial(advice_screen, advice, notices))
    else:
        render = partial(warned_first, advice.warnings, terminal.style, partial(_rendered, advice, terminal.style))
        deliver(out, advice.save, render, [*map(with_human_times, advice.notes), *notices])


def _rendered(advice: Advice, style: str) -> str:
    if style == "json":
        return advice_json(advice)
    if style == "csv":
        return rows_csv(Item.model_fields, item_rows(advice))
    return drawn(partial(print_advice, advice))
