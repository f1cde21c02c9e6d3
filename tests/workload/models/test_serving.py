"""Memory, throughput, experts and shards are compared with figures worked out by hand."""

import pytest

import engine
from engine.analysis.origins import own_workload
from engine.passes.precision import decompose
from engine.plan.memory import memory_use
from tests.helpers import gemm_list, plan_of, small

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
    assert rank.all_reduce.model_dump() == {"count": 64, "bytes": 64 * 2048 * 4096 * 2, "timed": True}


def test_an_all_reduce_is_a_step_before_its_residual_and_counts_in_the_totals():
    (rank,) = engine.profile(small("decoder", tensor_parallel=2), device="h100", backend="hgemm").variants
    places = [place for place, step in enumerate(rank.steps) if step.ops == ["all_reduce"]]
    assert len(places) == rank.all_reduce.count == 4
    for before, step, after in (rank.steps[place - 1 : place + 2] for place in places):
        assert (before.ops, step.ops, after.ops) == (["gemm", "bias"], ["all_reduce"], ["residual"])
        assert (step.time_us, step.kernels, step.source) == (step.prediction.time_us, 1, "predicted")
    assert rank.steps_time_us == pytest.approx(sum(step.time_us or 0 for step in rank.steps))
    assert all(layer.time_us and layer.error for layer in rank.layers) and 0 < rank.error < 2e-3


def test_ranks_that_outnumber_the_kv_heads_each_keep_one():
    assert predicted("llama3-8b-prefill", layers=1, tensor_parallel=16).memory.cache_bytes == 2048 * TOKEN_BYTES // 8


def test_mixtral_is_predicted_not_to_fit_until_it_is_split():
    whole, rank = (predicted("mixtral-8x7b", tensor_parallel=ranks) for ranks in (1, 2))
    assert not whole.memory.fits and any("does not fit" in note for note in whole.notes)
    assert rank.memory.fits


def held_bytes(workload):
    return memory_use(plan_of(workload, "cublaslt")).weights


@pytest.mark.parametrize(
    "precision",
    [{}, {"dtype": "fp8"}, {"dtype": "fp8_row"}, {"step_dtypes": {"*.up": "fp8"}},
     {"dtype": "fp8", "step_dtypes": {"layer0.*": "bf16"}}],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("name", ["experts", "translator", "listener_decode", "grouped"])
def test_weights_depend_on_neither_the_batch_nor_the_mode(name, precision):
    sizes = [{"mode": mode, "batch": batch} for mode in ("prefill", "decode") for batch in (1, 2, 3, 64)]
    assert len({held_bytes(small(name, **precision, **size)) for size in sizes}) == 1


@pytest.mark.parametrize("batch", [1, 3, 64])
def test_mixtrals_weights_in_fp8(batch):
    in_16_bits = 2 * 32_000 * 4096 + 65 * 4096  # the embedding, the head and the norms
    held = held_bytes(engine.load("mixtral-8x7b", dtype="fp8", mode="decode", batch=batch))
    assert held == 46_702_792_704 + in_16_bits


@pytest.mark.parametrize("dtype", ["fp8", "fp8_row"])
def test_the_lm_head_stays_in_16_bits_unless_it_is_named(dtype):
    table, norms = 128_256 * 4096, 65 * 4096
    usual = predicted("llama3-8b-prefill", dtype=dtype)
    assert (usual.dtype, usual.steps[-1].name, usual.steps[-1].dtype) == (dtype, "head.lm", "bf16")
    assert (
        usual.memory.weights_bytes == LLAMA_PARAMETERS + 2 * table + norms and "step_dtypes" in usual.steps[-1].notes[0]
    )
    for pattern in ("head.lm", "*"):
        named = predicted("llama3-8b-prefill", dtype=dtype, step_dtypes={pattern: dtype})
        assert (named.steps[-1].dtype, named.memory.weights_bytes) == (dtype, LLAMA_PARAMETERS + table + norms)


@pytest.mark.parametrize(
    ("step_dtypes", "heads"),
    [({"head.lm": "fp8"}, ["bf16", "fp8", "fp8_row"]), ({"*": "fp8", "head.*": "bf16"}, ["bf16"] * 3)],
)
def test_a_head_that_is_named_in_fp8_follows_the_dtype_option(step_dtypes, heads):
    workload = engine.load("llama3-8b-decode", layers=1, step_dtypes=step_dtypes)
    result = engine.profile(workload, device="h100", backend="best", dtype="bf16,fp8,fp8_row", error=False)
    assert [variant.dtype for variant in result.variants] == ["bf16", "fp8", "fp8_row"]
    assert [variant.steps[-1].dtype for variant in result.variants] == heads


def test_a_model_without_an_lm_head_takes_the_dtype_option_over_a_pattern():
    workload = engine.load("mlp", step_dtypes={"*": "fp8"})
    (variant,) = engine.profile(workload, device="h100", backend="best", dtype="fp8_row", error=False).variants
    assert variant.dtype == "fp8_row"


@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize("others", [{}, {"*.up": "bf16"}])
def test_a_result_is_predicted_again_with_the_head_that_it_had(others, is_older):
    """Advice and the dashboard start from this. Older results have an FP8 head that their workload does not name."""
    workload = engine.load("llama3-8b-decode", layers=1, dtype="fp8", step_dtypes=others | {"head.lm": "fp8"})
    result = engine.profile(workload, device="h100", backend="best", error=False)
    if is_older:
        result.workload["step_dtypes"] = others or None
    (variant,) = result.variants
    assert predicted(own_workload(result, variant)).time_us == variant.time_us


def test_a_quantised_head_is_no_longer_the_embedding_that_it_was_tied_to():
    tied, quantised = (
        held_bytes(engine.load("llama3-8b-decode", layers=1, tied_head=True, step_dtypes=dtypes))
        for dtypes in (None, {"head.lm": "fp8"})
    )
    assert quantised - tied == 128_256 * 4096


def test_a_tied_head_in_tf32_still_shares_the_fp32_embedding():
    plain, named = (small("decoder", dtype="fp32", step_dtypes=dtypes) for dtypes in (None, {"head.lm": "tf32"}))
    assert held_bytes(plain) == held_bytes(named)


def test_a_model_that_leaves_no_room_for_the_context_and_nccl_does_not_fit():
    sizes = {"layers": 80, "hidden": 8192, "heads": 64, "ffn": 29568, "qkv_bias": True, "vocab": 152064}
    variant = predicted("llama3-8b-decode", **sizes, batch=9, seq_len=8191, tensor_parallel=2)
    memory = variant.memory
    assert variant.memory_bytes == memory.weights_bytes + memory.cache_bytes + memory.activations_bytes
    assert variant.memory_bytes < memory.device_bytes and memory.reserved_bytes == 2 << 30 and not memory.fits
    assert any("does not fit" in note and "2.0 GiB" in note for note in variant.notes)


@pytest.mark.parametrize(("free_gib", "fits"), [(0.4, False), (0.8, True)])
def test_one_gpu_needs_room_for_its_context(free_gib, fits):
    workload = gemm_list({"m": 1, "n": int((22.03 - free_gib) * 2**30 / 2 / 65536), "k": 65536})
    (variant,) = engine.profile(workload, device="l4", backend="cublas", error=False).variants
    assert variant.memory.fits is fits
