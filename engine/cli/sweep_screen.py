"""This module puts a sweep on one screen: its best points, and as much of its Pareto front as fits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from engine.analysis.trace_summary import brief
from engine.cli.cells import counted, duration
from engine.cli.layout import Line
from engine.cli.notes import dtype_refusals_first, framework_label, is_routine, likeness
from engine.cli.screen import Part, Room, Screen, sentences, table
from engine.cli.sweep_table import HEADERS, PointTable, figure, front_text, named, sampled
from engine.result.sweep import Point, Sweep
from engine.tools.sweep.pareto import Fronts, pareto_front
from engine.tools.sweep.table import front_notes

_LEAST_POINTS, _MOST_POINTS = 8, 24
_ALARMS = {"wrong": "WRONG kernel", "overflow": "OVERFLOW", "too_large": "It does not fit", "failed": "It failed"}


def sweep_screen(sweep: Sweep) -> Screen:
    front = pareto_front(sweep.points, sweep.workload)
    points, sound = PointTable(sweep, front), [p for p in sweep.points if p.status == "ok" and p.time_us is not None]
    throughput = front.objectives[1]
    most = max(sound, key=lambda point: getattr(point, throughput) or 0, default=None)
    quickest = min(sound, key=lambda point: point.time_us or 0, default=None)
    legend = [front_text(sweep, front), *front_notes(sweep)] if sound else []
    return Screen(
        _finding(sweep, throughput, most, quickest),
        [_context(sweep, points)],
        [*_alarms(sweep)],
        [_points(sweep, front, points, [p for p in (most, quickest) if p]), sentences(legend, "note", 2, False)],
        dtype_refusals_first(_notes(sweep)),
        whole="--format csv",
    )


def _finding(sweep: Sweep, throughput: str, most: Point | None, quickest: Point | None) -> str:
    name = brief(sweep.workload.get("name") or "The sweep")
    if not (most and quickest):
        return f"{name}: none of the {counted(len(sweep.points), 'point')} is sound."

    def at(point: Point) -> str:
        return f" at {values}" if (values := named(sweep, [point])) else ""

    text = f"{name} reaches {figure(most, throughput)} {HEADERS[throughput]} in {duration(most.time_us)}{at(most)}"
    if most is quickest:
        return f"{text}, which is also its quickest." if sweep.points[1:] else f"{text}."
    return f"{text}, and is quickest{at(quickest)}, in {duration(quickest.time_us)}."


def _context(sweep: Sweep, points: PointTable) -> str:
    places = defaultdict(list)
    for name, device in sweep.devices.items():
        measured = device.source == "measured"
        places["measured on" if measured else "predicted for"].append(device.gpu if measured else brief(name))
    where = " and ".join(
        f"{how} {', '.join(names) if len(names) <= 3 else f'{len(names):,} devices'}" for how, names in places.items()
    )
    fixed = f" as {'/'.join(points.fixed)}" if points.fixed else ""
    label = framework_label({point.fusion for point in sweep.points})
    return " ".join([f"{counted(len(sweep.points), 'point')}{fixed}, {where}.", *label])


def _points(sweep: Sweep, front: Fronts, points: PointTable, best: Sequence[Point]) -> Part:
    """Return the table of points. A long one has the best, a sample of the fronts, and then the sweep's first."""

    def draw(count: int, room: Room) -> list[Line]:
        ranked = (*best, *sampled(sweep, front, max(1, count - len(best))), *sweep.points[:count])
        kept = sorted(list({point.index: point for point in ranked}.items())[:count])
        rows = [points.row(point) for _, point in kept]
        return table(room, "", points.headers, rows, len(points.labels), points.dispensable)

    return Part(draw, "point", len(sweep.points), _LEAST_POINTS, _MOST_POINTS)


def _alarms(sweep: Sweep) -> Iterator[str]:
    for status, title in _ALARMS.items():
        if failed := [point for point in sweep.points if point.status == status]:
            yield f"{title} {_where(sweep, failed)}: {failed[0].reason}"


def _where(sweep: Sweep, points: Sequence[Point]) -> str:
    first = named(sweep, points[:1])
    return f"at {counted(len(points), 'point')}, such as {first}" if points[1:] else f"at {first or 'the one point'}"


def _notes(sweep: Sweep) -> Iterator[str]:
    reasons, notes = defaultdict(list), defaultdict(list)
    for point in sweep.points:
        if point.status == "ok":
            for note in point.notes:
                notes[note].append(point)
        elif point.status not in _ALARMS:
            reasons[point.status, likeness(point.reason or "")].append(point)
    for (status, _), points in reasons.items():
        yield f"{status.capitalize()} {_where(sweep, points)}: {points[0].reason}"
    sound, alike = sum(point.status == "ok" for point in sweep.points), defaultdict(list)
    for note in notes:
        if not is_routine(note):
            alike[note if len(notes[note]) == sound else likeness(note)].append(note)
    for first, *others in alike.values():
        having = list({point.index: point for note in (first, *others) for point in notes[note]}.values())
        yield first if len(notes[first]) == sound else f"Note {_where(sweep, having)}: {first}"
