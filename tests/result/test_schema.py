import json
import os

import pytest

import engine
from tests.helpers import ROOT, small

EXAMPLES = ["bert", "gpt2", "mlp", "resnet50", "gemm", "llama3-8b-decode", "gpt2-medium-train"]
OPTIONS = {
    "bert": {"dtype": "fp16,bf16"},
    "gpt2-medium-train": {"backend": "cublaslt,best", "fusion": "full"},
}


@pytest.fixture(scope="module")
def result():
    return engine.profile(small("encoder"), device="h100")


def test_a_saved_result_opens_whole(result, tmp_path):
    result.save(tmp_path / "new" / "r.json")
    assert engine.Result.load(tmp_path / "new" / "r.json") == result


def test_the_stored_workload_is_a_workload(tmp_path):
    for name in ("decoder", "conv", "latent_decode", "translator", "vision"):
        stored = engine.profile(small(name), device="h100", error=False).workload
        (tmp_path / "w.json").write_text(json.dumps(stored))
        assert engine.load(tmp_path / "w.json") == small(name)


def test_unknown_fields_survive(result, tmp_path):
    data = result.model_dump()
    data["variants"][0]["steps"][0]["later"] = [1]
    (tmp_path / "r.json").write_text(json.dumps(data))
    engine.Result.load(tmp_path / "r.json").save(tmp_path / "r.json")
    assert json.loads((tmp_path / "r.json").read_text()) == data


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"type": "result", "format": 3}', "is a result of format 3"),
        ('{"type": "sweep", "format": 1}', "is not a result file: its type is sweep; `gemmscope run"),
        ('{"type": "result", "form', "cut short"),
        ('{"type": "result", "format": 1, "variants": [{"id": "a"}]}', "variants.0.source"),
        ('{"type": "result", "format": 1, "variants": [{"id": "a", "source": "traced", "error": NaN}]}', "finite"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, content, message):
    (tmp_path / "r.json").write_text(content)
    with pytest.raises(engine.InputError, match=message):
        engine.Result.load(tmp_path / "r.json")


def test_a_failed_save_leaves_the_old_file_and_nothing_else(result, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "r.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError):
        result.save(tmp_path / "r.json")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("r.json", "old")]


def test_the_frame_has_a_row_for_each_step(result):
    totals = result.to_frame().groupby("variant").time_us.sum()
    assert totals.to_dict() == pytest.approx({variant.id: variant.steps_time_us for variant in result.variants})


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_are_measured_runs_of_the_bundled_workloads(name):
    recorded = engine.Result.load(ROOT / "traces" / f"{name}.json")
    options = {"device": "h100"} | OPTIONS.get(name, {})
    planned = engine.profile(name, error=False, **options)
    assert recorded.workload == planned.workload
    assert options["device"].upper() in recorded.environment["gpu"]
    for measured, predicted in zip(recorded.variants, planned.variants, strict=True):
        assert (measured.id, measured.source, measured.status) == (predicted.id, "measured", "ok")
        assert [op for s in measured.steps for op in s.covers] == [op for s in predicted.steps for op in s.covers]
        if measured.backend != "best":  # whose steps follow the times
            assert [(s.ops, s.bytes) for s in measured.steps] == [(s.ops, s.bytes) for s in predicted.steps]
        assert measured.kernels == sum(len(step.kernel_names) for step in measured.steps)
