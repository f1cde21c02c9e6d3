"""This tries a program on our kernels, and says in which modules PyTorch's own would be fused, packed or replaced."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from engine.backends.backend import listed
from engine.ops.aten.call import TorchCall
from engine.result.advice import Item
from engine.runner.eager_savings import (
    ADDED,
    ATTENTION,
    EPILOGUE,
    OTHER_KERNEL,
    PACKING,
    REMOVED,
    UNCHANGED,
    Site,
    sites,
)
from engine.tools.advice.difference import Difference, Steps
from engine.tools.advice.kernels import is_misaligned
from engine.tools.advice.programs.modules import calls_of, enclosing, modules_text
from engine.tools.advice.trials import Trials

_FUSED = ("best", "full")
_OPTIONS = ("--backend", _FUSED[0], "--fusion", _FUSED[1])
_MOST_OPS = 6


def fusions(trials: Trials) -> Iterator[Item]:
    """The sites at which one change is made are one item, whichever modules they are in."""
    after = trials.after("every fusion", trials.workload, _FUSED)
    alike: defaultdict[object, list[Site]] = defaultdict(list)
    calls = calls_of(trials.graph)
    for site in sites(trials.before, after) if after else ():
        # A misaligned GEMM gains on another backend for its alignment, which is no merit of a fusion.
        is_unfair = site.rule in (PACKING, EPILOGUE) and is_misaligned(Difference(*site))
        if site.rule not in (REMOVED, ADDED, UNCHANGED) and Difference(*site).saved_us > 0 and not is_unfair:
            ops = frozenset(op for step in site.calls for op in step.ops)  # as a norm has, with a residual or without
            alike[(site.rule, ops) if site.rule == "norm" else _change(site, calls)].append(site)
    for group in alike.values():
        found, first = Difference.sum(Difference(*site) for site in group), group[0]
        yield found.item(
            cause={PACKING: "packing", OTHER_KERNEL: "backend"}.get(first.rule, "fusion"),
            why=_why(found, first),
            change=f"{modules_text([_module(site, calls) for site in group])}: {_change(first, calls)}",
            options=list(_OPTIONS),
        )


def _module(site: Site, calls: Mapping[str, TorchCall]) -> str:
    """Return the module to change: the one around the GEMMs, or else the last of those with most of the calls."""
    if gemms := [calls[step.name].module for step in site.calls if step.kind == "gemm"]:
        return enclosing(gemms)
    return Counter(calls[step.name].module for step in reversed(site.calls)).most_common(1)[0][0]


def _change(site: Site, calls: Mapping[str, TorchCall]) -> str:
    others = [step for step in site.calls if step.kind != "gemm"]
    if site.rule == PACKING:
        outer = _module(site, calls)
        modules = dict.fromkeys(calls[step.name].module for step in site.calls if step.kind == "gemm")
        names = [f"`{module.removeprefix(f'{outer}.')}`" for module in modules if module != outer]
        fused = f", and fuse {_ops(others)} into it" if others else ""
        return f"pack {listed(names) or 'its projections'} into one linear layer{fused}"
    if site.rule == ATTENTION:
        return "use scaled_dot_product_attention in place of its two products and the softmax"
    if site.rule == OTHER_KERNEL:
        backends = " or ".join(sorted({step.backend or "gemmscope" for step in site.steps}))
        gemm = "the misaligned GEMM" if is_misaligned(Difference(*site)) else "the GEMM"
        return f"run {_ops(site.calls) if others else gemm} with the kernel of {backends}"
    if site.rule == EPILOGUE:
        return f"fuse {_ops(others)} into the GEMM"
    kernels = "one kernel" if len(site.steps) == 1 else f"{len(site.steps)} kernels"
    return f"fuse the calls of {_ops(site.calls)} into {kernels}"


def _why(found: Difference, first: Site) -> str:
    before, after = (sum(step.kernels or 0 for step in side) for side in found)
    if first.rule == OTHER_KERNEL:
        return "PyTorch's kernel is slower on these shapes"
    others = sorted({str(step.backend) for step in found.after if step.gemm})
    gemms = f"; the saving includes any from the GEMM of {' or '.join(others)}" if others else ""
    return f"PyTorch launches {before:,} kernels where {after:,} would do{gemms}"


def _ops(steps: Steps) -> str:
    names = list(dict.fromkeys(op.strip("_") for step in steps for op in step.ops))
    return listed(names if len(names) <= _MOST_OPS else [*names[: _MOST_OPS - 1], "more"])
