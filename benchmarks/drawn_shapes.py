"""This draws GEMMs at random, so that hgemm can be tuned on one draw and reported on another. It needs no GPU.

`real_layers.csv` has the distinct linear layers of transformers' Hugging Face configs, each with the epilogue that
gemmscope plans for it. It leaves out routers, GeGLU layers, which a list of GEMMs cannot express, and vocabularies
over 66,000.
"""

import csv
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from random import Random
from typing import Any

from engine.tools.bench.cases import Case, bench_cases
from engine.workload.schema import GemmList

COUNTS = {"square": 6, "model": 20, "fused": 20, "decode": 6, "ragged": 2}

_SIDES, _DECODED_TOKENS, _TOKENS = (512, 8192), (1, 128), (129, 16384)
_SIDE_STEP, _PADDED_TOKENS = 64, 128
_MOST_FLOPS = 1.2e12  # a little over 8,192 cubed


def drawn_cases(seed: int, dtype: str = "bf16", counts: Mapping[str, int] = COUNTS) -> list[Case]:
    rows = [row for group, count in counts.items() for row in _rows(group, count, Random(f"{seed} {group}"))]
    return bench_cases(GemmList.model_validate({"kind": "gemm", "gemms": rows}), [dtype], for_ladder=False)


def _rows(group: str, count: int, random: Random) -> Iterator[dict[str, Any]]:
    """Every other token count is padded, as a batch's often is. Only `fused` shapes keep their layer's epilogue."""
    if group == "square":
        for size in _sizes(_SIDES, count, random):
            side = _SIDE_STEP * round(size / _SIDE_STEP)
            yield {"group": group, "name": f"square.{side}", "m": side, "n": side, "k": side}
        return
    layers = _layers(group)
    for index, m in enumerate(_sizes(_DECODED_TOKENS if group == "decode" else _TOKENS, count, random)):
        if index % 2 and group != "decode":
            m += -m % _PADDED_TOKENS
        layer = random.choice([each for each in layers if 2 * m * int(each["n"]) * int(each["k"]) <= _MOST_FLOPS])
        yield {
            "group": group, "name": f"{group}.{layer['model']}.{layer['layer']}.{m}", "m": m,
            "n": int(layer["n"]), "k": int(layer["k"]), "epilogue": layer["epilogue"] if group == "fused" else "",
        }  # fmt: skip


def _sizes(limits: tuple[int, int], count: int, random: Random) -> list[int]:
    """Draw one size from each of `count` ranges that are equally wide on a logarithmic scale."""
    least, most = limits
    return [round(least * math.pow(most / least, (index + random.random()) / count)) for index in range(count)]


def _layers(group: str) -> list[dict[str, str]]:
    with Path(__file__).with_name("real_layers.csv").open(encoding="utf-8") as file:
        layers = [row for row in csv.DictReader(file) if bool(int(row["n"]) % 8) == (group == "ragged")]
    return [row for row in layers if row["epilogue"] or group != "fused"]
