"""This is the model of continuous batching, which turns two passes into a server's latencies.

Each user sends a request as soon as the last is answered. A token takes a decoding step, and its share of the other
users' prefills, which interrupt decoding. The first token takes the request's own prefill, two decoding steps, and the
prefills of the prompts ahead of it. Users beyond the cache's capacity first wait for whole requests.

The form of the model was chosen with all the measured servers in view, so only its constants are tested on servers that
were left out. Where copies of the attention share the experts, each prefill is taken to hold them all up, which no run
checks.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from engine.result.profile import Interval
from engine.tools.sizing.passes import Pass


@dataclass(frozen=True)
class Engines:
    """These constants say how real servers differ from the passes. `benchmarks.serving` fits them."""

    layer_us: float
    """A decoding step takes this much longer for each layer than with our fastest kernels."""
    launch_us: float
    """A prefill is not replayed from a CUDA graph, so it takes at least this long for each layer."""
    ahead: float
    """A new prompt has this many others ahead of it, for each square root of the other users."""
    ahead_when_busy: float
    """It has this many more, times the share of the server's time that prefills take."""


ENGINES = Engines(layer_us=39.8, launch_us=724, ahead=0.57, ahead_when_busy=0.76)
TPOT_INTERVALS = {"dense": Interval(low=0.69, high=1.2), "experts": Interval(low=0.76, high=1.74)}
TTFT_INTERVALS = {"dense": Interval(low=0.42, high=5.1), "experts": Interval(low=0.64, high=2.4)}
"""90% of the real servers that were left out of a fit lie within these."""


class Load(NamedTuple):
    users: int
    running: int
    """This many of the users' requests are in the KV cache at once."""
    output: int


class Latencies(NamedTuple):
    ttft_us: float
    tpot_us: float


def latencies(decode: Pass, prefill: Pass, load: Load, engines: Engines = ENGINES) -> Latencies:
    """`decode` is a step of all the running requests, half-way through their output."""
    others = load.running - 1
    step_us = decode.time_us + (0 if decode.has_servers_kernels else engines.layer_us * decode.layers)
    interrupted_us = others * prefill.time_us / (load.output - 1) if load.output > 1 else 0.0
    tpot_us = step_us + interrupted_us
    ahead = (engines.ahead + engines.ahead_when_busy * interrupted_us / tpot_us) * math.sqrt(others)
    ahead = ahead if load.output > 1 else others  # with nothing to decode, every other user is in the queue
    ttft_us = 2 * step_us + ahead * prefill.time_us + max(prefill.time_us, engines.launch_us * prefill.layers)
    queued_us = (load.users - load.running) / load.running * request_us(Latencies(ttft_us, tpot_us), load.output)
    return Latencies(ttft_us + queued_us, tpot_us)


def request_us(found: Latencies, output: int) -> float:
    return found.ttft_us + (output - 1) * found.tpot_us
