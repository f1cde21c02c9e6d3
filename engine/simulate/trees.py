"""The small decision trees that a profile lays over the physics, and the features that they may ask about."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from engine.result.profile import Tree
from engine.simulate.physics import Parts, is_costly
from engine.simulate.torch_model import FUNCTIONS
from engine.simulate.work import Floats, Table

_FEW_ROWS = 64  # up to here, walking each row down a tree is faster than NumPy's calls at every node
_FIELDS = ("m", "n", "k", "batch", "align_x", "align_w", "align_y", "trans_x", "trans_w", "strided", "bias",
           "rectified", "residual", "early", "group", "visible")  # fmt: skip


def _multiple(sizes: Floats) -> Floats:
    return np.gcd(sizes.astype(np.int64), 256).astype(float)


def _field(name: str) -> Callable[[Table, Parts], Floats]:
    return lambda work, parts: getattr(work, name)


def _if_eager(feature: Callable[[Table], Any], work: Table) -> Any:
    return work.eager * feature(work) if work.eager.any() else work.eager


_FEATURES: dict[str, Callable[[Table, Parts], Any]] = {
    **{name: _field(name) for name in _FIELDS},
    "tuned": lambda work, parts: work.backend == "cublaslt",
    "bf16": lambda work, parts: work.dtype == "bf16",
    "itemsize": lambda work, parts: work.itemsize,
    "function": lambda work, parts: (work.function != "") + is_costly(work) + (work.function == "layer_norm"),
    "outputs": lambda work, parts: work.m * work.n * work.batch,
    "m_over_n": lambda work, parts: work.m / work.n,
    "k_over_side": lambda work, parts: work.k / np.sqrt(work.m * work.n),
    "m_multiple": lambda work, parts: _multiple(work.m),
    "n_multiple": lambda work, parts: _multiple(work.n),
    "n_octave": lambda work, parts: np.log2(work.n) % 1,
    "tiles": lambda work, parts: np.ceil(work.m / 128) * np.ceil(work.n / 128) * work.batch,
    "small_tiles": lambda work, parts: np.ceil(work.m / 64) * np.ceil(work.n / 64) * work.batch,
    "m_over_k": lambda work, parts: work.m / work.k,
    "n_over_k": lambda work, parts: work.n / work.k,
    "gflop": lambda work, parts: work.flops / 1e9,
    "cold_mb": lambda work, parts: work.cold_bytes / 1e6,
    "warm_mb": lambda work, parts: (work.warm_bytes + work.written_bytes) / 1e6,
    "read_share": lambda work, parts: 1 - work.written_bytes / work.nbytes,
    "us": lambda work, parts: parts.time_us,
    "busy_us": lambda work, parts: parts.busy_us,
    "memory_us": lambda work, parts: parts.memory_us,
    "busy_over_memory": lambda work, parts: parts.busy_us / parts.memory_us,
    "kernels": lambda work, parts: parts.kernels,
    "fill": lambda work, parts: parts.fill,
    "waves": lambda work, parts: parts.waves,
    "tile_area": lambda work, parts: parts.tile_area,
}
COMMON_TILES = {f"fill_{m}x{n}": (m, n) for m, n in ((128, 128), (128, 256), (256, 128))}
_OF_PYTORCH: dict[str, Callable[[Table], Any]] = {
    **{
        name: attrgetter(name)
        for name in ("operands", "axes", "casts", "images", "taps", "stride", "channels_last", "in_place")
    },
    "function_class": lambda work: sum(rank * (work.function == name) for rank, name in enumerate(FUNCTIONS, start=1)),
    "channels": lambda work: work.k / work.taps,
    "channels_multiple": lambda work: _multiple(np.maximum(work.k / work.taps, work.batch)),
    "pixels": lambda work: work.m / work.images,
    "padding": lambda work: 2 ** np.ceil(np.log2(work.n)) / work.n,
    "channel_padding": lambda work: np.ceil((channels := np.maximum(work.k / work.taps, work.batch)) / 64) / channels,
    "half": lambda work: work.dtype == "fp16",
}
_RARE_FEATURES: dict[str, Callable[[Table], Any]] = {
    "quantises": lambda work: 1.0 * (work.quantises != "") + (work.quantises == "fp8_row"),
    "blocks": lambda work: work.quantises == "fp8_block",
    "weight_bits": lambda work: (work.weights != "") * 8 * work.cold_bytes / (work.batch * work.n * work.k),
    "scale_group": attrgetter("scale_group"),
    "row_tiles": attrgetter("row_tiles"),
    **{name: partial(_if_eager, feature) for name, feature in _OF_PYTORCH.items()},
}
_OF_KERNEL = ("tile_n", "tile_m", "tiles_n", "tiles_m", "cluster_n", "cluster_m", "in_clusters", "occupied",
              "l2_bound", "sm_bound", "chance")  # fmt: skip
FEATURES = (*_FEATURES, *COMMON_TILES, *_RARE_FEATURES, *_OF_KERNEL)
OPTIONAL_FEATURES = {*_RARE_FEATURES, *_OF_KERNEL}
"""These are zero for most kinds of kernel, whose trees are grown without them."""


def features(work: Table, parts: Parts, sms: int) -> dict[str, Floats]:
    columns = {name: np.asarray(feature(work, parts), float) for name, feature in _FEATURES.items()}
    for name, (m, n) in COMMON_TILES.items():
        waves = np.ceil(np.ceil(work.m / m) * np.ceil(work.n / n) * work.batch / sms)
        columns[name] = columns["outputs"] / (waves * sms * m * n)
    columns |= dict.fromkeys(_OF_KERNEL, np.zeros(len(work))) | dict(parts.of_kernel)
    return columns | {name: np.asarray(feature(work), float) for name, feature in _RARE_FEATURES.items()}


def evaluate(tree: Tree, columns: Mapping[str, Floats]) -> Any:
    """Return the leaf that each row reaches, or one number where all rows reach the same leaf."""
    leaves: list[float] = []
    places = _descend(tree, columns, leaves)
    return np.array(leaves).take(places) if len(leaves) > 1 else leaves[0]


def summed(trees: Sequence[Tree], columns: Mapping[str, Floats], count: int) -> Floats:
    """Return the trees' sum for each of `count` rows. Both paths add in the trees' order, so they agree to the bit."""
    total = np.zeros(count)
    if count > _FEW_ROWS:
        for tree in trees:
            total += evaluate(tree, columns)
        return total
    for place, values in enumerate(zip(*(column.tolist() for column in columns.values()), strict=True)):
        row, leaves = dict(zip(columns, values, strict=True)), 0.0
        for node in trees:
            while type(node) is list:
                node = node[2] if row[node[0]] <= node[1] else node[3]
            leaves += node
        total[place] = leaves
    return total


def _descend(tree: Tree, columns: Mapping[str, Floats], leaves: list[float]) -> Any:
    """Add the leaves that the rows reach to `leaves`, and return each row's place among them."""
    if not isinstance(tree, list):
        leaves.append(tree)
        return np.int32(len(leaves) - 1)
    name, threshold, below, above = tree
    is_below = columns[name] <= threshold
    if not (count := np.count_nonzero(is_below)) or count == len(is_below):
        return _descend(below if count else above, columns, leaves)
    # The leaves below come later, so they win the maximum. `np.where` is slower, as it branches on each row.
    return np.maximum(_descend(above, columns, leaves), is_below * _descend(below, columns, leaves))


def feature_names(tree: Tree) -> Iterator[str]:
    """Yield the feature that each node of the tree asks about."""
    pending = [tree]
    while pending:
        if isinstance(node := pending.pop(), list):
            yield node[0]
            pending += node[2:]
