"""The files of the second release open whole, and work in the commands that take them."""

import json
from pathlib import Path

import pytest

import engine
from engine.simulate.catalogue import read_profile, shipped
from engine.tools.sweep.table import sweep_table
from tests.formats.kinds import FORMAT_2, assert_opens_whole, fixture, opened

WORKLOADS = FORMAT_2 / "workloads"
STORED = sorted(path.stem for path in FORMAT_2.glob("*.json") if not path.stem.startswith("program"))
BLOCK = 64 * (192 + 64 + 2 * 128) + 2 * 64  # the weights of a block that is 64 wide, with RMS norms and no biases


def stored(name):
    return opened(name, FORMAT_2 / f"{name}.json")


def predicted(name, device="h100"):
    options = {"backend": "cublas", "fusion": "none", "error": False}
    return engine.profile(WORKLOADS / f"{name}.yaml", device=device, **options).variants[0]


@pytest.mark.parametrize("name", STORED)
def test_every_value_is_read_into_a_known_field_and_written_back(name):
    assert_opens_whole(FORMAT_2 / f"{name}.json")


def test_the_figures_of_results():
    (measured,) = stored("result-measured").variants
    assert (measured.source, measured.time_us, measured.memory.total_bytes) == (
        "measured",
        35555.503845214844,
        10368143360,
    )
    assert {step.phase for step in measured.steps} == {"forward", "backward", "optimizer"}
    (eager,) = stored("result-program").variants
    assert (eager.id, eager.host_time_us) == ("torch/eager/bf16", 386.06)
    (split,) = stored("result-experts").variants
    collectives_us = sum(step.time_us * step.count for step in split.steps if step.collective)
    assert split.parallel.gpus == 4 and split.parallel.communication_us == pytest.approx(collectives_us)
    assert {step.weight_format for step in split.steps if step.name.endswith(("moe.up", "moe.down"))} == {"mxfp4"}
    budget = stored("result-budget").error_budget
    assert (budget.limit, budget.measure, len(budget.sensitivities)) == (0.1, "error", 4)


@pytest.mark.parametrize(
    "name", ["result-training", "result-experts", "result-program", "result-measured", "result-checkpoint"]
)
def test_a_result_is_compared_advised_on_and_exported(name, cli):
    path, (variant,) = FORMAT_2 / f"{name}.json", stored(name).variants
    status, out, _ = cli("compare", path, path, "--fail-over", "0", "--format", "json")
    assert (status, json.loads(out)["pairs"][0]["total"]["a_us"]) == (0, variant.time_us)
    assert cli("trace", "export", path, "--out", "chrome.json")[0] == 0
    events = json.loads(Path("chrome.json").read_text())["traceEvents"]
    assert {event["name"] for event in events} >= {step.name for step in variant.steps}
    if name != "result-measured":  # its model is large, and advice would predict it many times
        status, out, _ = cli("advise", path, "--no-error", "--format", "json")
        assert status == 0 and json.loads(out)["variant"] == variant.id


def test_a_quantised_checkpoints_workload_opens_from_its_result(tmp_path):
    result = stored("result-checkpoint")
    (tmp_path / "workload.json").write_text(json.dumps(result.workload))
    workload = engine.load(tmp_path / "workload.json")
    assert workload.model_dump(mode="json", include=set(result.workload), exclude_none=True) == result.workload
    own = workload.quantisation
    assert (own.method, own.bits, own.group_size, own.zero_points) == ("awq", 4, 128, True)
    (again,) = engine.profile(workload, device="h100", backend="best", fusion="full", error=False).variants
    assert (again.id, again.memory.weights_bytes, again.memory.stage) == ("best/full/int4", 776448, 2)


def test_a_list_keeps_its_pointer_arrays():
    (row,) = engine.load(WORKLOADS / "pointers.yaml").gemms
    assert row.pointer_array and predicted("pointers").flops == 2 * 6 * 64 * 32 * 16


def test_a_sweep_becomes_a_table():
    table = sweep_table(stored("sweep"))
    assert table["data_parallel"].tolist() == [1, 2, 1, 2] and set(table["status"]) == {"ok"}


@pytest.mark.parametrize("name", ["training", "experts"])
def test_a_workloads_options_and_defaults_are_those_that_its_result_stored(name):
    fields = stored(f"result-{name}").workload
    assert (
        engine.load(WORKLOADS / f"{name}.yaml").model_dump(mode="json", include=set(fields), exclude_none=True)
        == fields
    )


def test_the_workloads_of_training_mean_what_they_did():
    full, lora = predicted("training"), predicted("lora")
    assert full.parameters == BLOCK + (192 + 64 + 128 + 64) + 2 * 64 + 48 * 64 + 1024
    assert full.memory.optimizer_bytes == 12 * full.trained_parameters  # an fp32 copy and AdamW's two states
    assert (lora.parameters, lora.trained_parameters, lora.memory.optimizer_bytes) == (BLOCK, 8 * (64 + 192), 0)


def test_the_quantised_workload_means_what_it_did():
    memory, weights = predicted("quantised").memory, 256 * (512 + 256 + 2 * 512)
    assert memory.weights_bytes == weights // 2 + 2 * weights // 64 + 2 * 2 * 256  # with the scales and the norms
    assert memory.cache_bytes == 2 * 4 * 33 * 128  # a byte each, for 32 cached tokens and the new one


def test_the_split_workloads_mean_what_they_did():
    sharded, experts = predicted("sharded"), predicted("experts").parallel
    assert (sharded.parallel.gpus, sharded.parallel.pipeline_parallel, sharded.parameters) == (8, 2, 2 * BLOCK)
    assert sharded.memory.weights_bytes == 2 * BLOCK // 4
    assert (experts.gpus, experts.tensor_parallel, experts.expert_parallel) == (4, 2, 4)


def test_a_description_keeps_the_gpu_and_changes_its_links():
    profile = read_profile(FORMAT_2 / "gpu.yaml")
    assert profile.fits == shipped("h100").fits
    assert (profile.links.link_gbs, profile.links.gpus_per_node, profile.links.network_gbs) == (200, 4, 25)
    across_nodes, in_one = (predicted("sharded", device).parallel for device in (FORMAT_2 / "gpu.yaml", "h100"))
    assert across_nodes.communication_us > in_one.communication_us


def test_a_profile_predicts_collectives_by_its_own_curves():
    profile = stored("profile")
    (curve,) = (
        each for each in profile.links.fit.curves if (each.op, each.library, each.ranks) == ("all_reduce", "vllm", 2)
    )
    step = next(step for step in predicted("experts", FORMAT_2 / "profile.json").steps if step.ops == ["all_reduce"])
    assert profile.host and step.time_us == pytest.approx(curve.time_us(step.collective.bytes))


@pytest.mark.slow
def test_measurements_are_fitted_again_together_with_the_first_releases(cli):
    files = (fixture("measurements"), FORMAT_2 / "measurements.json", FORMAT_2 / "measurements-pytorch.json")
    assert cli("calibrate", *(f"--from={file}" for file in files), "--out", "fitted.json")[0] == 0
    assert read_profile(Path("fitted.json")).host == stored("measurements-pytorch").host
