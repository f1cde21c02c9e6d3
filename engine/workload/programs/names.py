"""A program's steps and layers are named after the modules that make its calls."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from engine.base.names import told_apart

ROOT = "(root)"


def layers_of(modules: Iterable[str]) -> dict[str, str]:
    """Return each module's layer, which is the innermost numbered block around it, or else the module itself.

    A block has several modules inside. A numbered module that has fewer is a layer only if no block is around it.
    """
    paths = set(modules)
    inside: defaultdict[str, set[str]] = defaultdict(set)
    for path in paths:
        for prefix in _numbered_prefixes(path):
            inside[prefix] |= {path} - {prefix}
    layers = {}
    for path in paths:
        prefixes = list(_numbered_prefixes(path))
        blocks = [prefix for prefix in prefixes if len(inside[prefix]) > 1]
        layers[path] = blocks[-1] if blocks else prefixes[0] if prefixes else path or ROOT
    return layers


def _numbered_prefixes(path: str) -> Iterator[str]:
    parts = path.split(".")
    return (".".join(parts[: place + 1]) for place, part in enumerate(parts) if part.isdigit())


def step_names(calls: Sequence[tuple[str, str, bool]]) -> list[str]:
    """Name each call, given its module, its operator, and whether it multiplies by a weight.

    A call takes its module's name if it is the module's only call, or its only such product. The others add their
    operator's, and from its second use a count.
    """
    of_module = Counter(module for module, _, _ in calls)
    products = Counter(module for module, _, is_product in calls if is_product)

    def wanted(module: str, operator: str, is_product: bool) -> str:
        is_own = of_module[module] == 1 or (is_product and products[module] == 1)
        return module if is_own and module else f"{module}.{operator.strip('_')}".lstrip(".")

    return list(told_apart(wanted(*call) for call in calls))
