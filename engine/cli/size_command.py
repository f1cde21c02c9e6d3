"""`gemmscope size` searches for the cheapest server, and prints it with its rivals."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from engine.base.errors import InputError
from engine.base.files import check_writable
from engine.base.values import shown
from engine.cli.cells import Row
from engine.cli.layout import Line
from engine.cli.output import deliver, new_path, rendered_rows
from engine.cli.screen import Part, Room, Screen, sentences, table
from engine.cli.terminal import Terminal
from engine.result.sizing import ServingPoint, Sizing, best_of_each_server, finding, latency_lines, point_row, question
from engine.tools.sizing.request import Request, checked
from engine.tools.sizing.search import find

if TYPE_CHECKING:
    from rich.console import Console

_LEAST_ROWS, _MOST_SERVERS = 4, 12
_LABELS = 3


def parse_prices(options: Sequence[str]) -> list[tuple[str, str]]:
    """Each option may list several prices. A comma that no name follows is a decimal comma."""
    pairs: list[tuple[str, str]] = []
    for option in options:
        for place, item in enumerate(option.split(",")):
            name, equals, price = item.rpartition("=")
            if equals and name:
                pairs.append((name, price))
            elif place and not equals:
                pairs[-1] = (pairs[-1][0], f"{pairs[-1][1]},{price}")
            else:
                raise InputError(f"--price {shown(option)}: must be DEVICE=AMOUNT, such as h100=2.99")
    return pairs


def run_size(request: Request, terminal: Terminal, out: Path | None) -> None:
    search = checked(request)
    terminal.tell(search.reading.notices)
    out = out or new_path(f"{search.model.name}-sizing")
    check_writable(out, [*search.reading.files, *map(Path, request.devices)])
    with terminal.progress() as progress:
        sizing = find(search, progress)
    if terminal.is_brief:
        terminal.deliver(out, sizing.save, partial(_screen, sizing), ("dashboard",))
    else:
        render = partial(rendered_rows, sizing, sizing.points, terminal.style, partial(_print_all, sizing))
        deliver(out, sizing.save, render, sizing.notes)


def _screen(sizing: Sizing) -> Screen:
    best, servers = sizing.points[0], best_of_each_server(sizing)
    loads = sorted((point for point in sizing.points if point.server == best.server), key=lambda p: p.concurrency)
    body = [
        sentences([*latency_lines(sizing)], "finding", least=3),
        _points(sizing, "Each server at its best:", servers, servers[:_MOST_SERVERS], "server"),
    ]
    if loads[1:]:
        nearest = sorted(loads, key=lambda point: abs(loads.index(point) - loads.index(best)))
        body.append(_points(sizing, f"{best.server} under other loads:", loads, nearest, "load"))
    return Screen(finding(sizing), [question(sizing)], body=body, notes=sizing.notes)


def _points(sizing: Sizing, title: str, points: list[ServingPoint], ranked: list[ServingPoint], noun: str) -> Part:
    """A short table has the first of the `ranked` points, in the order of `points`."""

    def draw(count: int, room: Room) -> list[Line]:
        headers, rows = _cells(sizing, [point for point in points if point in ranked[:count]])
        return table(room, title, headers, rows, _LABELS, ("memory", "first token"))

    return Part(draw, noun, len(points), _LEAST_ROWS, len(ranked))


def _cells(sizing: Sizing, points: Sequence[ServingPoint]) -> tuple[Row, list[Row]]:
    rows = [point_row(sizing, point) for point in points]
    return ["" if header == "note" else header for header in rows[0]], [[c or "" for c in r.values()] for r in rows]


def _print_all(sizing: Sizing, console: "Console") -> None:
    from engine.cli.table import print_table

    console.print(finding(sizing), question(sizing), *latency_lines(sizing), sep="\n", end="\n\n")
    print_table(
        console, "Every point, predicted, with the best first", *_cells(sizing, sizing.points), _LABELS, ("memory",)
    )
