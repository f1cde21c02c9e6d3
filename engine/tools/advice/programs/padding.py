"""This tries a program's misaligned linear layers at padded sizes. Both sides of a trial are the bare GEMMs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from engine.base.dtypes import DTYPES
from engine.ops.aten.call import TorchCall
from engine.ops.aten.matmul import Matmul
from engine.plan.planner import TORCH_EAGER
from engine.result.advice import Item
from engine.result.schema import Skipped
from engine.simulate.nearby import VECTOR_BYTES
from engine.tools.advice.difference import Difference, Steps
from engine.tools.advice.programs.modules import calls_of, modules_text
from engine.tools.advice.sizes import Size, padded_values
from engine.tools.advice.trials import Trials, variant_of
from engine.workload.schema import GemmList, GemmRow

_AS_PYTORCH = ("cublas", "none")
"""PyTorch hands a product to cuBLAS, and takes the first kernel that it is offered."""


def paddings(trials: Trials) -> Iterator[Item]:
    """Layers with the same odd sizes are padded together, as one's output is the next one's input."""
    alike: defaultdict[tuple[int, ...], list[Matmul]] = defaultdict(list)
    for call in calls_of(trials.graph).values():
        if isinstance(call, Matmul) and call.factors[1].is_weight and call.dtype.name in DTYPES:
            odd = tuple(sorted({size for size in (call.gemm.n, call.gemm.k) if size % call.dtype.per_vector}))
            alike[odd] += [call] if odd else []
    for odd, calls in alike.items():
        calls += _weight_gradients(trials, calls, odd)
        if calls and (before := _timed(trials, calls, {})):
            choices = [padded_values(Size("", size, None), calls[0].dtype.per_vector) for size in odd]
            rivals = dict.fromkeys(tuple(each[end] for each in choices) for end in (0, -1))
            sizes = (dict(zip(odd, rival, strict=True)) for rival in rivals)
            yield from trials.best([item for padded in sizes for item in _item(trials, calls, before, padded)])


def _weight_gradients(trials: Trials, calls: Sequence[Matmul], odd: Sequence[int]) -> list[Matmul]:
    """Return the products that give those layers' weight gradients. They read no weight, but have its odd sizes."""
    modules = {call.module for call in calls}
    return [
        call
        for call in calls_of(trials.graph).values()
        if isinstance(call, Matmul) and call.module in modules and _is_weight_gradient(call)
        if call.gemm.m in odd or call.gemm.n in odd
    ]


def _is_weight_gradient(call: Matmul) -> bool:
    return call.phase == "backward" and not any(factor.is_weight for factor in call.factors)


def _item(trials: Trials, calls: Sequence[Matmul], before: Steps, padded: dict[int, int]) -> Iterator[Item]:
    if after := _timed(trials, calls, padded):
        moves = " and ".join(f"{size} to {new}" for size, new in padded.items())
        counting = _counting_padding(
            trials, [call for call in calls if call.gemm.n in padded and call.phase == "forward"]
        )
        item = Difference(before, after).item(
            cause="alignment",
            why=f"rows of {' and '.join(map(str, padded))} elements do not start at multiples of {VECTOR_BYTES} bytes",
            change=f"{modules_text([call.module for call in calls])}: pad {moves}, with zero weights"
            + (f", whose columns `{counting.name}` would count unless they are sliced off" if counting else ""),
            keeps_function=not counting,
        )
        yield item.model_copy(update={"steps": [call.name for call in calls]})


def _counting_padding(trials: Trials, calls: Sequence[Matmul]) -> TorchCall | None:
    """Return the first norm, softmax or reduction that the calls' results reach without another product between."""
    padded = {call.output.name for call in calls}
    for call in calls_of(trials.graph).values():
        if call.phase == "forward" and any(each.name in padded for each in call.inputs):
            if call.family in ("norm", "softmax", "reduction"):
                return call
            if call.family in ("pointwise", "copy"):
                padded.add(call.output.name)
    return None


def _timed(trials: Trials, calls: Sequence[Matmul], padded: dict[int, int]) -> Steps:
    rows = Counter(
        GemmRow(
            m=padded.get(gemm.m, gemm.m) if _is_weight_gradient(call) else gemm.m,
            n=padded.get(gemm.n, gemm.n), k=padded.get(gemm.k, gemm.k), batch=gemm.batch,
            trans_x=gemm.trans_x, trans_w=gemm.trans_w, dtype=call.dtype.name,
        )
        for call in calls
        for gemm in [call.gemm]
    )  # fmt: skip
    passes = trials.graph.training.micro_batches if trials.graph.training else 1
    counted = (row.model_copy(update={"count": passes * count}) for row, count in rows.items())
    listed = GemmList(kind="gemm", gemms=tuple(counted))
    run = trials.run(listed, _AS_PYTORCH if trials.strategy == TORCH_EAGER else trials.strategy)
    if isinstance(run, Skipped):
        trials.notes.append(f"Not tried, padding {calls[0].name}: {run.reason}.")
        return []
    variant = variant_of(run)
    return variant.steps if variant.time_us else []
