"""The passes of a sizing against whole models, and its batching against a server that is simulated step by step."""

import numpy as np
import pytest

import engine
from engine.ops.routing_tables import PowerLaw
from engine.runner.predictor import Predictor
from engine.simulate.catalogue import shipped
from engine.tools.sizing.batching import Engines, Load, latencies, request_us
from engine.tools.sizing.passes import Pass, _experts_reached, predicted_pass, request_cache_bytes
from engine.workload.schema import with_dtype

BALANCED = {"experts.routing": "balanced"}
MODELS = {
    "dense": ("llama3-8b-decode", {"tensor_parallel": 4}),
    "small": ("gpt2", {"tensor_parallel": 4, "hidden": 1536}),
    "windows and experts": ("gpt-oss-20b", BALANCED | {"tensor_parallel": 2, "expert_parallel": 2}),
    "dense layers": ("mixtral-8x7b", BALANCED | {"experts.dense_layers": [0, 1, 2], "expert_parallel": 4}),
    "named layers": ("llama3-8b-decode", {"step_dtypes": {"layer2*.mlp.up": "fp8"}}),
}


@pytest.mark.parametrize("mode", ["prefill", "decode"])
@pytest.mark.parametrize("name", MODELS)
def test_a_few_layers_stand_for_the_whole_model(name, mode):
    model = engine.load(MODELS[name][0], **MODELS[name][1], mode=mode, batch=4, seq_len=700)
    (whole,) = engine.profile(model, device="h100", backend="best", error=False).variants
    found = predicted_pass(model, Predictor(shipped("h100")))
    assert found.time_us == pytest.approx(whole.time_us, rel=0.01)
    assert found.weights_bytes == whole.memory.weights_bytes
    assert 4 * request_cache_bytes(model, model.positions) == whole.memory.cache_bytes


def test_a_server_reads_quantised_experts_without_expanding_them():
    model, h100 = engine.load("mixtral-8x7b", mode="decode", batch=16), Predictor(shipped("h100"))
    wide, narrow, blocks = (predicted_pass(with_dtype(model, d), h100).time_us for d in ("bf16", "fp8", "fp8_block"))
    assert blocks == pytest.approx(narrow, rel=0.15) and blocks < 0.6 * wide


@pytest.mark.parametrize("exponent", [0, 0.5, 1.2])
@pytest.mark.parametrize("tokens", [1, 8, 64])
def test_the_experts_reached_are_those_of_drawn_routing(exponent, tokens):
    choices = PowerLaw(4096, 128, 8, exponent).choices.reshape(-1, 8 * tokens)
    drawn = np.mean([len(set(step)) for step in choices])
    assert _experts_reached(128, 8, tokens, exponent) == pytest.approx(drawn, rel=0.04)


def simulated(step_us, prefill_us, load):
    """Run a server whose prefills interrupt its decoding. Return the mean latencies, and its tokens a second."""
    random, now, running, found = np.random.default_rng(0), 0.0, [], []
    waiting = [0.0] * load.users
    while len(found) < 40 * load.users:
        while waiting and len(running) < load.running:
            now += prefill_us
            tokens = int(random.integers(load.output // 2, load.output * 3 // 2 + 1))
            running.append([tokens - 1, tokens, now - waiting.pop(0), now])
        now += step_us
        for request in running:
            request[0] -= 1
        for _, tokens, ttft_us, started in (each for each in running if not each[0]):
            found.append((ttft_us, now - started, tokens))
            waiting.append(now)
        running = [each for each in running if each[0]]
    ttft_us, decoding_us, tokens = np.mean(found[load.users :], axis=0)
    return ttft_us, decoding_us / (tokens - 1), 1e6 * sum(each[2] for each in found) / now


@pytest.mark.parametrize("load", [Load(1, 1, 200), Load(32, 32, 100), Load(64, 64, 400), Load(96, 24, 200)], ids=str)
def test_interruptions_and_the_queue_are_those_of_a_simulated_server(load):
    """What real engines add is left out, so only the arithmetic of batching is compared."""
    decode, prefill = (Pass(time_us, 0, 32, False, None, 0, 0, 0) for time_us in (10_000, 50_000))
    found = latencies(decode, prefill, load, Engines(0, 0, 0, 0))
    ttft_us, tpot_us, rate = simulated(decode.time_us, prefill.time_us, load)
    assert found.tpot_us == pytest.approx(tpot_us, rel=0.03)
    assert 1e6 * load.users * load.output / request_us(found, load.output) == pytest.approx(rate, rel=0.05)
    assert found.ttft_us == pytest.approx(ttft_us, rel=0.05, abs=2.01 * decode.time_us)
