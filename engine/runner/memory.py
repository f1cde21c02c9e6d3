"""This gives a plan's memory as a result has it. A pipeline has that of the stage which needs the most."""

from engine.plan.memory import memory_use, reserved_bytes
from engine.plan.steps import Plan
from engine.plan.timing import PlanTiming
from engine.plan.training_memory import TrainingMemory
from engine.result.schema import Memory, MemoryTimeline


def memory_of(plan: Plan, timing: PlanTiming) -> Memory:
    split, device_bytes = plan.graph.split, timing.memory_bytes
    if not split or split.ranks.pipeline == 1:
        return _own_memory(plan, device_bytes)
    plans = [plan, *(each.plan for each in timing.other_stages)]
    stages = {each.graph.split.stage: _own_memory(each, device_bytes) for each in plans if each.graph.split}
    fullest = max(stages, key=lambda stage: stages[stage].total_bytes)
    batches = [each.largest_batch for each in stages.values() if each.largest_batch is not None]
    return stages[fullest].model_copy(update={"stage": fullest + 1, "largest_batch": min(batches, default=None)})


def _own_memory(plan: Plan, device_bytes: int) -> Memory:
    if training := plan.graph.training:
        return _training_memory(plan, training.batch, device_bytes)
    needed, reserved = memory_use(plan), reserved_bytes(plan)
    return Memory(
        weights_bytes=needed.weights,
        cache_bytes=needed.cache,
        activations_bytes=needed.activations,
        reserved_bytes=reserved,
        device_bytes=device_bytes,
        fits=needed.total + reserved <= device_bytes,
    )


def _training_memory(plan: Plan, batch: int | None, device_bytes: int) -> Memory:
    needed, reserved = TrainingMemory.of(plan), reserved_bytes(plan)
    gradients, saved = [each.gradients for each in needed.live], [each.saved for each in needed.live]
    other = [each.other + each.fixed for each in needed.live]
    return Memory(
        weights_bytes=needed.weights,
        cache_bytes=0,
        activations_bytes=max(map(sum, zip(saved, other, strict=True))),
        gradients_bytes=max(gradients),
        optimizer_bytes=needed.optimizer,
        peak_bytes=needed.peak,
        peak_step=plan.listed_steps[needed.peak_place].name,
        largest_batch=needed.largest_batch(batch, device_bytes - reserved) if batch else None,
        timeline=MemoryTimeline(gradients=gradients, saved=saved, other=other),
        reserved_bytes=reserved,
        device_bytes=device_bytes,
        fits=needed.peak + reserved <= device_bytes,
    )
