"""Memory, throughput, experts and shards, against figures worked out by hand."""

import pytest

import engine
from engine.models import decompose
from tests.helpers import plan_of, small

LLAMA_PARAMETERS = 8_030_261_248
TOKEN_BYTES = 2 * 8 * 128 * 2  # a key and a value in each of one layer's KV heads


def predicted(name, **fields):
    workload = engine.load(name, **fields) if isinstance(name, str) else name
    return engine.profile(workload, device="h100", backend="best", error=False).variants[0]


@pytest.mark.parametrize(("name", "tokens", "cached"), [("prefill", 2048, 2048), ("decode", 16, 16 * 2049)])
def test_llamas_memory_and_rate(name, tokens, cached):
    variant = predicted(f"llama3-8b-{name}")
    assert (variant.memory.weights_bytes, variant.memory.cache_bytes) == (
        2 * LLAMA_PARAMETERS,
        32 * cached * TOKEN_BYTES,
    )
    assert variant.memory.fits and variant.memory.activations_bytes < 300 << 20
    assert variant.tokens_per_s == pytest.approx(tokens / variant.time_us * 1e6)


def test_decoding_reads_the_cache_once_and_writes_one_token():
    steps = {step.name: step for step in predicted("llama3-8b-decode", layers=1).steps}
    queries = 16 * 4096 * 2
    assert steps["layer0.attn.scores"].bytes == 16 * 2049 * TOKEN_BYTES + 2 * queries
    assert steps["layer0.attn.q"].bytes == 2 * (queries + 16 * TOKEN_BYTES) + 2 * 128 * 2


@pytest.mark.parametrize("mode", ["prefill", "decode"])
def test_a_window_bounds_the_cache(mode):
    variant = predicted("llama3-8b-prefill", layers=2, mode=mode, window=100, window_pattern=[True, False])
    assert variant.memory.cache_bytes == (100 + 2048 + (mode == "decode")) * TOKEN_BYTES


def test_a_tied_head_holds_its_weights_once():
    tied, untied = (predicted("llama3-8b-decode", layers=1, tied_head=tied).memory for tied in (True, False))
    assert untied.weights_bytes - tied.weights_bytes == 128_256 * 4096 * 2


def test_latent_attention_caches_one_vector_and_one_key():
    assert decompose(small("latent_decode")).deployment.cache_bytes == 2 * 2 * 14 * (48 + 16) * 2


def test_only_the_experts_that_are_hit_are_read_and_all_are_held():
    few, many = (predicted("mixtral-8x7b", layers=1, mode="decode", batch=batch) for batch in (1, 64))
    up = [next(step for step in variant.steps if step.name == "layer0.moe.up") for variant in (few, many)]
    assert [(step.gemm.batch, step.gemm.m) for step in up] == [(2, 1), (8, 16)]
    assert up[0].bytes == pytest.approx(2 * 2 * 14336 * 4096 * 2, rel=1e-3)
    assert few.memory.weights_bytes == many.memory.weights_bytes
    assert any("balanced" in note and "2 of the 8" in note for note in few.notes)


def test_choices_that_do_not_divide_are_not_padded():
    steps = [step.gemm for step in plan_of(small("experts", layers=1)).steps if step.name.endswith("up") and step.gemm]
    assert [(gemm.batch, gemm.m) for gemm in steps[:2]] == [(3, 16), (2, 15)]  # 26 tokens choose 3 of 5


def test_a_rank_has_its_share_and_lists_what_it_sums():
    whole, rank = (predicted("llama3-8b-prefill", tensor_parallel=ranks) for ranks in (1, 4))
    assert (4 * rank.flops, 4 * rank.memory.cache_bytes) == (whole.flops, whole.memory.cache_bytes)
    assert whole.all_reduce is None
    assert rank.all_reduce.model_dump() == {"count": 64, "bytes": 64 * 2048 * 4096 * 2, "timed": False}


def test_ranks_that_outnumber_the_kv_heads_each_keep_one():
    assert predicted("llama3-8b-prefill", layers=1, tensor_parallel=16).memory.cache_bytes == 2048 * TOKEN_BYTES // 8


def test_mixtral_is_predicted_not_to_fit_until_it_is_split():
    whole, rank = (predicted("mixtral-8x7b", tensor_parallel=ranks) for ranks in (1, 2))
    assert not whole.memory.fits and any("does not fit" in note for note in whole.notes)
    assert rank.memory.fits
