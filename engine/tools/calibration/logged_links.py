"""This module gives a profile the links that a user's logs of nccl-tests show."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from engine.base.errors import InputError
from engine.base.values import shown
from engine.result.links import Curve, LinkFit, Links
from engine.result.profile import Profile
from engine.result.specs import short_name, usual_name
from engine.simulate.catalogue import named_profile, profile_of
from engine.simulate.collectives import gpus_per_node
from engine.tools.calibration.link_fit import Series, Times, fit_links
from engine.tools.calibration.nccl_log import LoggedTest

Logs = Mapping[Path, Sequence[LoggedTest]]

_LEAST_SIZES, _LEAST_SPAN, _LEAST_LARGEST_MIB = 4, 8, 8
_MOST_SIZES = 512


def logged_gpu(logs: Logs) -> tuple[Profile, list[str]]:
    """Return the profile of the GPU that the last log names, and a notice that says which that is."""
    file, (*_, test) = list(logs.items())[-1]
    profile, notices = profile_of(test.gpu)
    profile = profile or named_profile(short_name(test.gpu)) or named_profile(usual_name(test.gpu))
    if profile is None:
        raise InputError(f"{file}: no profile is of its GPU ({shown(test.gpu)}); give --gpu a profile or a description")
    return profile, [*notices, f"The kernels' fits are those of the profile {profile.name}."]


def with_logs(profile: Profile, logs: Logs, credit: str | None) -> tuple[Profile, list[str]]:
    """Return the profile with curves fitted to the logs, beside those of earlier logs, and notices for the user."""
    tests, links = [test for each in logs.values() for test in each], profile.links or Links()
    fit, score = fit_links(_pooled(logs), "nccl-tests", credit)
    notices = [f"Fitted {_described(curve)}." for curve in fit.curves]
    notices += [
        f"Warning: a log is of {shown(gpu)}, and the profile is of {profile.gpu}."
        for gpu in dict.fromkeys(test.gpu for test in tests)
        if short_name(gpu) != short_name(profile.gpu)
    ]
    if links.fit and links.fit.source == fit.source:
        new, fit = fit.curves, _joined(links.fit, fit)
        notices += [f"Kept {_described(curve)} from earlier logs." for curve in fit.curves if curve not in new]
    # A run on part of one node, or on one GPU of each, does not tell how many GPUs a node has.
    most, spans_nodes = max(test.ranks_per_host for test in tests), any(test.series.nodes > 1 for test in tests)
    if not links.gpus_per_node and (most > gpus_per_node(profile) or (spans_nodes and most > 1)):
        links = links.model_copy(update={"gpus_per_node": most})
        notices.append(f"A node is taken to have {most} GPUs, as in the logs; a description can set gpus_per_node.")
    return profile.with_links(links.model_copy(update={"fit": fit}), [score]), notices


def _pooled(logs: Logs) -> dict[Series, Times]:
    """Return each series' median time by size, and refuse a series that shows too little of its curve."""
    seen: dict[Series, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    files = {}
    for file, tests in logs.items():
        for test in tests:
            files[test.series] = file
            for size, time_us in test.times:
                seen[test.series][size].append(time_us)
    pooled: dict[Series, Times] = {}
    for series, times in seen.items():
        sizes = sorted(times)
        if len(sizes) < _LEAST_SIZES or sizes[-1] < max(_LEAST_SPAN * sizes[0], _LEAST_LARGEST_MIB << 20):
            raise InputError(
                f"{files[series]}: {_described(series)} has too few sizes ({len(sizes)}, from {sizes[0]:,} to "
                f"{sizes[-1]:,} bytes): a curve needs {_LEAST_SIZES}, the largest being {_LEAST_SPAN} times the "
                f"smallest and {_LEAST_LARGEST_MIB} MiB or more; run it with -b 8 -e 1G -f 2"
            )
        kept = {*sizes[:: 1 + len(sizes) // _MOST_SIZES], sizes[-1]}
        pooled[series] = {size: median(times[size]) for size in sorted(kept)}
    return pooled


def _joined(earlier: LinkFit, later: LinkFit) -> LinkFit:
    curves = {(curve.op, curve.ranks, curve.nodes): curve for curve in (*earlier.curves, *later.curves)}
    if len(curves) == len(later.curves):
        return later
    low, high = min(earlier.low, later.low), max(earlier.high, later.high)
    return later.model_copy(update={"curves": tuple(curves.values()), "low": low, "high": high})


def _described(series: Series | Curve) -> str:
    return f"{series.op} on {series.ranks} ranks in {'one node' if series.nodes == 1 else f'{series.nodes} nodes'}"
