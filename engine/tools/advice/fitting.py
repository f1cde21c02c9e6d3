"""This module finds the cheapest change with which a training step fits in the GPU's memory."""

from collections.abc import Iterator

from engine.base.units import size_text
from engine.result.advice import FIT, Item
from engine.result.schema import Memory, Variant
from engine.result.training import held_bytes, missing_bytes
from engine.runner.runs import Run
from engine.tools.advice import training
from engine.tools.advice.training import Model
from engine.tools.advice.trials import Changes, Trials, changed, variant_of
from engine.workload.programs.schema import Program

_OTHER_GPU = "use a GPU with more memory, or shard the model"


def fit_item(trials: Trials, memory: Memory) -> Item:
    """Return the fastest change that fits. One that alters what is learnt is tried only if no other fits."""
    model, why = trials.workload, f"it is {size_text(missing_bytes(memory))} too large, at {memory.peak_step}"
    if isinstance(model, Program):
        return _recorded_again(trials.before, memory, model, why)
    assert isinstance(model, Model)
    for base in _bases(model):
        if found := list(_fitting(trials, model, base)):
            changes, after = min(found, key=lambda each: each[1].time_us or 0)
            words = {"change": training.change_text(changes), "options": training.options_of(changes)}
            return training.item_between(trials.before, after, cause=FIT, why=why, keeps_function=not base, **words)
    return _untimed(trials.before, why, f"{_OTHER_GPU}, since no change that was tried fits")


def _bases(model: Model) -> Iterator[Changes]:
    """Yield the changes to the weights' and the optimizer's memory, from the mildest on."""
    yield {}
    if training.can_drop_masters(model):
        yield training.NO_MASTERS
    if training.can_adapt(model):
        yield training.LORA


def _fitting(trials: Trials, model: Model, base: Changes) -> Iterator[tuple[Changes, Variant]]:
    """Yield, for each extent of recomputation, the largest micro-batch that fits, until the whole batch does."""
    extents = training.recomputations(model)
    for extent in extents[extents.index(model.recompute) :]:
        changes = {**base, **({} if extent == model.recompute else {"recompute": extent})}
        batch = model.batch
        while batch:
            whole = {**changes, **({} if batch == model.batch else training.rebatched(model, batch))}
            after = _variant(trials, whole) if whole else trials.before
            if after is None or (memory := after.memory) is None:
                break
            if memory.fits:
                yield whole, after
                if batch == model.batch:
                    return
                break
            if not _room_for_activations(memory, has_all_gradients=False):
                return  # no recomputation makes the weights or the states smaller
            limit = min(batch - 1, memory.largest_batch or 0)
            batch = max(
                (each for each in training.divisors(model.batch * model.micro_batches) if each <= limit), default=0
            )


def _variant(trials: Trials, changes: Changes) -> Variant | None:
    if (workload := changed(trials.workload, changes)) is None:
        return None
    what = " ".join(training.options_of(changes)[1::2])
    trials.progress(f"Trying {what}", 0, 1)
    if not isinstance(run := trials.run(workload, trials.strategy), Run):
        trials.notes.append(f"Not tried, {what}: {run.reason}.")
    elif (after := variant_of(run)).time_us is None:
        trials.notes.append(f"With {what} a kernel's output is wrong, so it is not advised.")
    else:
        return after
    return None


def _room_for_activations(memory: Memory, has_all_gradients: bool) -> int:
    held = memory.weights_bytes + (memory.optimizer_bytes or 0) + (memory.reserved_bytes or 0)
    return max(0, memory.device_bytes - held - ((memory.gradients_bytes or 0) if has_all_gradients else 0))


def _recorded_again(variant: Variant, memory: Memory, program: Program, why: str) -> Item:
    """Work out the micro-batch that fits. Activations grow with it, and the gradients are then held throughout."""
    activations = max(each.saved + each.other for each in held_bytes(memory))
    if (batch := program.batch) and activations:
        limit = min(batch - 1, batch * _room_for_activations(memory, has_all_gradients=True) // activations)
        if fitting := [each for each in training.divisors(batch * program.micro_batches) if each <= limit]:
            passes = batch * program.micro_batches // fitting[-1]
            change = f"record it again with a batch of {fitting[-1]:,} and micro_batches={passes}, which was not timed"
            return _untimed(variant, why, change)
    ways = "recompute=full, master_weights=false or lora.rank=16"
    return _untimed(variant, why, f"record it again with {ways}, none of which was tried; or {_OTHER_GPU}")


def _untimed(variant: Variant, why: str, change: str) -> Item:
    time_us = variant.time_us or 0
    return Item(
        cause=FIT, why=why, change=change, steps=[], source=variant.source, before_us=time_us, after_us=time_us,
        uncertainty_us=0, memory_before_bytes=variant.memory_bytes,
    )  # fmt: skip
