"""This tries a program on our kernels, and says in which modules PyTorch's own would be fused, packed or replaced."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from engine.analysis.folding import starred
from engine.ops.aten.call import TorchCall
from engine.result.advice import Item
from engine.runner.eager_savings import ATTENTION, EPILOGUE, OTHER_KERNEL, PACKING, Site, sites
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
        # What a misaligned GEMM gains on another backend is its padding's to claim.
        if site.calls and site.steps and Difference(*site).saved_us > 0 and not is_misaligned(Difference(*site)):
            alike[site.rule, _what(site, calls)].append(site)
    for group in alike.values():
        found, first = Difference.sum(Difference(*site) for site in group), group[0]
        modules = [enclosing([calls[step.name].module for step in site.calls]) for site in group]
        yield found.item(
            cause={PACKING: "packing", OTHER_KERNEL: "backend"}.get(first.rule, "fusion"),
            why=_why(found, first),
            change=f"{modules_text(modules)}: {_what(first, calls)}",
            options=list(_OPTIONS),
        )


def _what(site: Site, calls: Mapping[str, TorchCall]) -> str:
    gemms = [calls[step.name].module for step in site.calls if step.kind == "gemm"]
    if site.rule == PACKING:
        outer = enclosing([calls[step.name].module for step in site.calls])
        names = [starred(module.removeprefix(f"{outer}.")) for module in dict.fromkeys(gemms) if module != outer]
        return f"pack {_listed([f'`{name}`' for name in names]) or 'its projections'} into one linear layer"
    if site.rule == ATTENTION:
        return "use scaled_dot_product_attention in place of its two products and the softmax"
    if site.rule == OTHER_KERNEL:
        backends = sorted({step.backend or "gemmscope" for step in site.steps})
        return f"run its {_ops(site.calls)} on {' or '.join(backends)}"
    if site.rule == EPILOGUE:
        return f"fuse {_ops([step for step in site.calls if step.kind != 'gemm'])} into the GEMM"
    kernels = "one kernel" if len(site.steps) == 1 else f"{len(site.steps)} kernels"
    return f"fuse {_ops(site.calls)} into {kernels}"


def _why(found: Difference, first: Site) -> str:
    before, after = (sum(step.kernels or 0 for step in side) for side in found)
    if first.rule == OTHER_KERNEL:
        return "PyTorch's kernel is slower on these shapes"
    others = sorted({str(step.backend) for step in found.after if step.gemm})
    gemms = f"; the saving includes any from the GEMM of {' or '.join(others)}" if others else ""
    return f"PyTorch launches {before:,} kernels where {after:,} would do{gemms}"


def _ops(steps: Steps) -> str:
    names = list(dict.fromkeys(op.strip("_") for step in steps for op in step.ops))
    return _listed(names if len(names) <= _MOST_OPS else [*names[: _MOST_OPS - 1], "more"])


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
