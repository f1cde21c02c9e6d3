"""Damage to a valid JSON file, spread evenly over its kinds of field, however often each occurs."""

import json
import math
from collections import defaultdict
from functools import reduce
from operator import getitem
from random import Random

from hypothesis import note
from hypothesis import strategies as st

DROPPED, DOUBLED = "<dropped>", "<doubled>"
NUMBERS = [0, -1, 1, 7, 0.5, 1e-320, 1e-9, 2**31, 2**62, 10**59, 1e300, 10**400, math.inf, math.nan]
TEXTS = ["", "odd", "gemm", "fp8", "traced", "predicted", "\x1b[2J\0\n", "a" * 5000]
OTHERS = [DROPPED, None, True, [], {}, [None], [[1]], {"odd": {}}, DOUBLED]
RANDOMS = st.integers(0, 2**64).map(Random)
"""Only a seed is drawn, since Hypothesis would favour the first fields."""

_DEEPEST = 7  # or the nodes of a profile's trees would be nearly all its kinds


def fields(value):
    """For each kind of field, the paths to it. In a list that mixes types, each place is a kind."""
    found = defaultdict(list)

    def visit(node, path, kind):
        if path:
            found[kind[:_DEEPEST]].append(path)
        if isinstance(node, dict):
            for key, child in node.items():
                visit(child, (*path, key), (*kind, key))
        elif isinstance(node, list):
            is_row = len(set(map(type, node))) > 1
            for index, child in enumerate(node):
                visit(child, (*path, index), (*kind, index if is_row else "*"))

    visit(value, (), ())
    return list(found.values())


def replacements(old):
    """Those of its own type come first, as they are the likeliest to get past a schema."""
    return [*(TEXTS if isinstance(old, str) else NUMBERS if isinstance(old, int | float) else [1, "odd"]), *OTHERS]


def changed(value, path, new):
    """Shares what it does not change."""
    copy, (key, *rest) = value.copy(), path
    if rest:
        copy[key] = changed(value[key], rest, new)
    elif new == DROPPED:
        del copy[key]
    elif new == DOUBLED and isinstance(copy, list):
        copy.append(copy[key])
    else:
        copy[key] = new
    return copy


def damaged_bytes(raw, random):
    """Cut short, or with a few bytes overwritten."""
    at, new = random.randrange(len(raw)), random.randbytes(random.randint(1, 4))
    return random.choice([raw[:at], raw[:at] + new + raw[at + len(new) :]])


def damaged_json(value, random, opens, tries):
    """Most changes are refused, so it gathers those after which the file still `opens`, for its consumers to meet."""
    kinds = fields(value)
    for _ in range(tries):
        path = random.choice(random.choice(kinds))
        try:
            new = random.choice(replacements(reduce(getitem, path, value)))
            after = changed(value, path, new)
        except (LookupError, TypeError, AttributeError):  # an earlier change took the field
            continue
        if opens(json.dumps(after).encode()):
            note(f"{path} is {new!r:.40}")
            value = after
    return json.dumps(value).encode()
