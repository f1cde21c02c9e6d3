"""This checks that a model's sizes divide among its ranks, and names the numbers of ranks that would do."""

from collections.abc import Callable, Mapping

from engine.base.fields import FieldError
from engine.base.training_fields import TrainableFields
from engine.graph.ranks import Ranks

_MOST_TRIED, _MOST_NAMED = 1024, 12


def ranks_of(workload: object) -> Ranks:
    """More expert-parallel ranks than tensor-parallel ones imply the data-parallel copies that hold them."""
    if not isinstance(workload, TrainableFields):
        return Ranks()
    tensor, expert, pipeline = (getattr(workload, f"{way}_parallel", 1) for way in ("tensor", "expert", "pipeline"))
    return Ranks(tensor, expert, pipeline, max(workload.data_parallel, expert // tensor))


def require_split(field: str, ranks: int, rules: Mapping[str, Callable[[int], bool]]) -> None:
    """Each rule is what the number of ranks must do, beside the test of a number."""
    if broken := next((rule for rule, holds in rules.items() if not holds(ranks)), None):
        fitting = [count for count in range(1, _MOST_TRIED + 1) if all(holds(count) for holds in rules.values())]
        *others, last = sorted(sorted(fitting, key=lambda count: abs(count - ranks))[:_MOST_NAMED]) or [1]
        choices = f"{', '.join(map(str, others))} or {last}" if others else last
        raise FieldError(f"({ranks}) must {broken}; use {choices}", field)


def dividing(sizes: Mapping[str, int | None]) -> dict[str, Callable[[int], bool]]:
    return {f"divide {field} ({size})": _divides(size) for field, size in sizes.items() if size}


def nesting(field: str, size: int) -> dict[str, Callable[[int], bool]]:
    return {f"divide {field} ({size}), or be a multiple": lambda ranks: not (size % ranks and ranks % size)}


def _divides(size: int) -> Callable[[int], bool]:
    return lambda ranks: size % ranks == 0
