"""This module finds a model's misaligned sizes, and the sizes near its own that do better for each FLOP."""

from collections.abc import Iterator
from typing import NamedTuple

from engine.base.dtypes import DTYPES
from engine.result.advice import Item
from engine.result.parallel import own_steps
from engine.result.schema import Variant
from engine.simulate.nearby import VECTOR_BYTES
from engine.tools.advice.difference import Difference, time_us
from engine.tools.advice.trials import Changes, Trials
from engine.workload.schema import Bottleneck, ConvNet, MaxPool, Mlp, Workload
from engine.workload.transformer import Transformer

_NEAR = 1 / 8
_CACHE_LINE = 64  # elements; padding to it is a little faster than padding to a vector
_NEGLIGIBLE = 0.02
_FEW_ROWS = 128
_WEIGHT_BOUND_SHARE = 0.25


class Size(NamedTuple):
    field: str
    value: int
    padding: str | None
    """The way to pad the size and keep the model's function, if there is one."""
    ranks: int = 1
    """The number of ranks, groups or heads that the size is split among."""
    tiles: tuple[int, ...] = ()
    """The multiples to try against a partly filled last wave."""


_ZEROS, _UNUSED = "with zero weights", "and ignore the new logits"


def sizes_of(model: Workload) -> Iterator[Size]:
    if isinstance(model, Transformer):
        yield from _transformer_sizes(model)
    elif isinstance(model, Mlp):
        for index, width in enumerate(model.widths):
            yield Size(f"widths.{index}", width, _ZEROS, tiles=(128, 256) if 0 < index < len(model.widths) - 1 else ())
    elif isinstance(model, ConvNet):
        yield Size("channels", model.channels, "with zeros in the image")
        for index, layer in enumerate(model.layers):
            if not isinstance(layer, MaxPool):
                yield Size(f"layers.{index}.out_channels", layer.out_channels, _ZEROS, getattr(layer, "groups", 1))
            if isinstance(layer, Bottleneck):
                yield Size(f"layers.{index}.width", layer.width, _ZEROS, layer.groups)
    if isinstance(model, Transformer | ConvNet) and model.task_head == "classifier" and model.classes:
        yield Size("classes", model.classes, _UNUSED)


def _transformer_sizes(model: Transformer) -> Iterator[Size]:
    ranks, experts = model.tensor_parallel, model.experts
    if model.task_head == "lm" and model.vocab:
        yield Size("vocab", model.vocab, _UNUSED, ranks)
    if not experts or not experts.ffn or experts.dense_layers:
        yield Size("ffn", model.ffn_width, _ZEROS, ranks, (128, 256))
    others = {"encoder.ffn": model.encoder and model.encoder.ffn}
    others |= {"experts.ffn": experts.ffn, "experts.shared_ffn": experts.shared_ffn} if experts else {}
    yield from (Size(field, value, _ZEROS, ranks, (128, 256)) for field, value in others.items() if value)
    yield Size("head_dim", model.head_width, f"{_ZEROS}, keeping the scores' scale and the rotated dimensions")
    yield Size("hidden", model.hidden, None, 1 if model.head_dim else model.heads)
    if model.seq_len and model.mode != "decode":
        yield Size("seq_len", model.seq_len, "and mask the new tokens", tiles=(64, 128))


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def padded_values(size: Size, vector: int) -> list[int]:
    least, roomy = (_round_up(size.value, multiple * size.ranks) for multiple in (vector, _CACHE_LINE))
    if roomy <= size.value * (1 + _NEGLIGIBLE):
        return [roomy]
    return list(dict.fromkeys([least, roomy])) if roomy <= size.value * (1 + _NEAR) else [least]


def _padding(trials: Trials, values: dict[Size, int]) -> Iterator[Item]:
    changes = {size.field: value for size, value in values.items()}
    if found := trials.resized(changes):
        now = (f"{s.field} {s.value}" + (f" (in {s.ranks} parts)" if s.ranks > 1 else "") for s in values)
        moves = (
            f"pad {s.field} to {value}, {s.padding}" if s.padding else f"change {s.field} to {value}"
            for s, value in values.items()
        )
        yield found.item(
            cause="alignment",
            why=f"with {' and '.join(now)}, rows do not start at multiples of {VECTOR_BYTES} bytes",
            change="; ".join(moves),
            options=trials.options(changes),
            keeps_function=all(size.padding for size in values),
        )


def paddings(trials: Trials) -> tuple[list[Item], set[str]]:
    """Return the paddings and their fields. Where a GEMM has two misaligned sizes, only padding both helps."""
    dtypes = {trials.workload.dtype, *(step.dtype for step in trials.before.steps if step.dtype)}
    vector = max(DTYPES[name].per_vector for name in dtypes & DTYPES.keys())  # weights are expanded before a GEMM
    odd = {
        size: padded_values(size, vector) for size in sizes_of(trials.workload) if size.value % (vector * size.ranks)
    }
    alone = {
        size: item
        for size, values in odd.items()
        for item in trials.best([each for value in values for each in _padding(trials, {size: value})])
    }
    free = {size: values[0] for size, values in odd.items() if size.padding}
    for item in _padding(trials, free) if len(free) > 1 else ():
        if item.saved_us > 1.1 * sum(alone[size].saved_us for size in free if size in alone) and trials.keeps(item):
            return [item, *(alone[size] for size in alone if size not in free)], {s.field for s in (*free, *alone)}
    return list(alone.values()), {size.field for size in alone}


def _near(value: int, multiples: tuple[int, ...]) -> list[int]:
    """Return the multiples next below and above the value, the nearest first."""
    found = {other for step in multiples for other in ((value - 1) // step * step, _round_up(value + 1, step))}
    return sorted((other for other in found if abs(other - value) <= _NEAR * value), key=lambda o: (abs(o - value), o))


def work_ratio(found: Difference) -> float:
    before, after = (sum((step.useful_flops or 0) * step.count for step in side) for side in found)
    return after / before if before else 1.0


def _tail(trials: Trials, field: str, value: int, candidates: list[Changes], keeps_function: bool) -> list[Item]:
    items = []
    cause, why = "wave tail", f"with {field} {value}, tiles and their waves are filled less well"
    if field == "heads":
        cause, why = "head size", f"attention's kernels are less efficient on {value} heads of this size"
    for changes in candidates:
        if found := trials.resized(changes):
            ratio = work_ratio(found)
            item = found.item(
                ratio,
                cause=cause,
                why=why,
                change=f"make {field} {changes[field]}" + (", which is faster for each FLOP" if ratio != 1 else ""),
                options=trials.options(changes),
                keeps_function=keeps_function,
            )
            items.append(item)
    return trials.best(items)


def weight_bound_cause(variant: Variant) -> str:
    """Say how much of the time goes on reading weights, or return an empty string if that is little."""
    thin = [s for s in variant.steps if s.gemm and s.gemm.m <= _FEW_ROWS and s.bound in ("memory", "launch")]
    share = time_us(thin) / time_us(own_steps(variant))
    if share < _WEIGHT_BOUND_SHARE:
        return ""
    whole = "a rank's own work" if variant.parallel else "the time"
    return f"{share:.0%} of {whole} is in GEMMs of few rows, which wait for their weights"


def larger_batch(trials: Trials, batch: int) -> Iterator[Item]:
    changes = {"batch": 2 * batch}
    if found := trials.resized(changes):
        longer = max(0.0, -found.saved_us / time_us(trials.before.steps))
        change = f"double the batch to {2 * batch}, so that a pass takes {longer:.0%} longer for twice the work"
        why = weight_bound_cause(trials.before)
        yield found.item(2, cause="memory", why=why, change=change, options=trials.options(changes))


def batch_tail(trials: Trials, batch: int) -> list[Item]:
    multiples = (1, 8) if batch <= 64 else (8, 64) if batch <= 512 else (128, 256)
    near = _near(batch, multiples) or [other for other in (batch - 1, batch + 1) if batch > 2]
    return _tail(trials, "batch", batch, [{"batch": other} for other in near], keeps_function=True)


def architecture_tails(trials: Trials, padded: set[str]) -> Iterator[Item]:
    for size in sizes_of(trials.workload):
        if size.field not in padded:
            near = _near(size.value, tuple(tile * size.ranks for tile in size.tiles))
            yield from _tail(trials, size.field, size.value, [{size.field: other} for other in near], False)


def head_sizes(trials: Trials) -> Iterator[Item]:
    if isinstance(model := trials.workload, Transformer) and not model.latent:
        yield from _tail(trials, "heads", model.heads, list(_other_heads(model)), False)


def _other_heads(model: Transformer) -> Iterator[Changes]:
    """Yield other numbers of heads that have the same total width and the same grouping."""
    width, group = model.heads * model.head_width, model.heads // (model.kv_heads or model.heads)
    for head_dim in (64, 96, 128):
        heads, is_near = width // head_dim, model.head_width / 2 < head_dim <= 2 * model.head_width
        if is_near and head_dim != model.head_width and width % (head_dim * group) == 0:
            given = {"kv_heads": heads // group, "head_dim": head_dim}
            yield {"heads": heads} | {field: value for field, value in given.items() if getattr(model, field)}
