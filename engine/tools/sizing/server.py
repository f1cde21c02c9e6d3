"""A server is one model on so many GPUs of one kind. It gives a point for any number of users."""

import math
from dataclasses import replace
from functools import cached_property

from engine.result.profile import Interval
from engine.result.sizing import ServingPoint
from engine.runner.predictor import Predictor
from engine.simulate.passes import combined_interval
from engine.tools.sizing.batching import TPOT_INTERVALS, TTFT_INTERVALS, Load, latencies, request_us
from engine.tools.sizing.passes import Pass, predicted_pass, request_cache_bytes
from engine.tools.sizing.request import Question
from engine.workload.splits import ranks_of
from engine.workload.transformer import Transformer

_SECONDS_AN_HOUR = 3600


class Server:
    def __init__(self, model: Transformer, name: str, device: Predictor, asked: Question) -> None:
        self.model, self.ranks, self._name, self._device, self._asked = model, ranks_of(model), name, device, asked
        self.prefill = self._pass("prefill", 1, asked.prompt)
        if (copies := self.ranks.data) > 1:  # only one copy has the prompt, so the experts have only its rows
            shared_us = self._pass("prefill", 1, math.ceil(asked.prompt / copies)).experts_us
            self.prefill = replace(self.prefill, time_us=self.prefill.time_us - self.prefill.experts_us + shared_us)
        self._steps: dict[int, Pass] = {}

    @cached_property
    def capacity(self) -> int:
        """Return the requests whose caches fit at their full length, beside the weights and a prefill's activations."""
        room = self.prefill.device_bytes - self.prefill.weights_bytes - self.prefill.other_bytes
        return self.ranks.data * max(0, room // self._request_bytes)

    def load(self, users: int) -> Load:
        """A server that does not fit is given the times that it would have with enough memory."""
        return Load(users, min(users, self.capacity or users), self._asked.output)

    def decode(self, load: Load) -> Pass:
        if (batch := math.ceil(load.running / self.ranks.data)) not in self._steps:
            self._steps[batch] = self._pass("decode", batch, self._asked.prompt + self._asked.output // 2)
        return self._steps[batch]

    def point(self, users: int) -> ServingPoint:
        asked, load, prefill = self._asked, self.load(users), self.prefill
        found = latencies(decode := self.decode(load), prefill, load)
        rate = 1e6 * users * asked.output / request_us(found, asked.output) / self.ranks.gpus
        kind, price = "experts" if self.model.experts else "dense", asked.prices.get(self._name)
        ttft, tpot = _widened(TTFT_INTERVALS[kind], prefill), _widened(TPOT_INTERVALS[kind], decode)
        limits = ((found.ttft_us, asked.max_ttft_us), (found.tpot_us, asked.max_tpot_us))
        cache_bytes = math.ceil(load.running / self.ranks.data) * self._request_bytes
        return ServingPoint(
            device=self._name,
            dtype=self.model.dtype,
            gpus=self.ranks.gpus,
            tensor_parallel=self.ranks.tensor,
            expert_parallel=self.ranks.expert,
            concurrency=users,
            ttft_us=found.ttft_us,
            tpot_us=found.tpot_us,
            tokens_per_s_per_gpu=rate,
            cost_per_million_tokens=None if price is None else 1e6 * price / (_SECONDS_AN_HOUR * rate),
            fits=self.capacity > 0,
            meets_limits=all(time_us <= limit_us for time_us, limit_us in limits if limit_us),
            ttft_low_us=found.ttft_us * ttft.low,
            ttft_high_us=found.ttft_us * ttft.high,
            tpot_low_us=found.tpot_us * tpot.low,
            tpot_high_us=found.tpot_us * tpot.high,
            capacity=self.capacity,
            memory_bytes=prefill.weights_bytes + prefill.other_bytes + cache_bytes,
            device_bytes=prefill.device_bytes,
        )

    @cached_property
    def _request_bytes(self) -> int:
        return request_cache_bytes(self.model, self._asked.prompt + self._asked.output)

    def _pass(self, mode: str, batch: int, tokens: int) -> Pass:
        sized = self.model.model_copy(update={"mode": mode, "batch": batch, "seq_len": tokens})
        return predicted_pass(sized, self._device)


def _widened(among_servers: Interval, found: Pass) -> Interval:
    """The servers' own scatter includes the passes' error only where the GPU and its links are fitted."""
    return combined_interval(among_servers, found.unchecked) if found.unchecked else among_servers
