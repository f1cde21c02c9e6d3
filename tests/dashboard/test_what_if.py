"""The What if page: its predictions, the workloads that are uploaded for it, and what it saves."""

import json
import warnings
from pathlib import Path

import pytest

import engine
from dashboard.style import speedup_text
from engine.base.files import bundled
from engine.base.units import time_text
from tests.dashboard.driver import example
from tests.formats.kinds import FORMAT_2

DATA = Path(__file__).parents[1] / "data"
CONFIG = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4,
          "num_hidden_layers": 2, "vocab_size": 256}  # fmt: skip


@pytest.fixture
def page(dashboard):
    return dashboard.visit("what_if", result="bench (example)", workload="mlp")


def times(page):
    return list(page.csv("prediction")["time_us"])


def engines_times(workload, device="h100", **options):
    return pytest.approx([v.time_us for v in engine.profile(workload, device=device, error=False, **options).variants])


def test_changes_give_the_engines_prediction_with_its_interval(page):
    page.choose(workload="llama3-8b-prefill")
    page.enter(
        {"Mode": "decode", "Batch": 4, "Seq length": 100, "Dtype": "fp8", "GPU": "h200", "Other fields": "layers=3"}
    )
    workload = engine.load("llama3-8b-prefill", mode="decode", batch=4, seq_len=100, dtype="fp8", layers=3)
    result = engine.profile(workload, device="h200", error=False)
    bars, usual = page.charts["Total time, predicted"]["data"][0], result.variants[0]
    assert bars["x"] == [variant.time_us for variant in result.variants]
    assert bars["error_x"]["array"] == pytest.approx([v.prediction.high_us - v.time_us for v in result.variants])
    assert (
        page.app.metric[0].delta
        == f"90%: {time_text(usual.prediction.low_us)} to {time_text(usual.prediction.high_us)}"
    )
    assert f"{result.skipped[0].id} cannot run" in page.said("text")
    (before,) = engine.profile(
        "llama3-8b-prefill", device="h100", backend="cublaslt", fusion="framework", error=False
    ).variants
    assert page.metrics["Against unchanged"] == speedup_text(usual.time_us, before.time_us)
    assert time_text(before.time_us) in page.app.metric[1].delta

    assert "llama3-8b-prefill, predicted for h200" in page.click("save").said("text")
    assert page.url["result"] == "llama3-8b-prefill,decode,batch=4,seq_len=100,layers=3,fp8,h200.json"
    assert [v.time_us for v in engine.Result.load(page.results / page.url["result"]).variants] == bars["x"]


def test_saving_twice_keeps_both(page):
    for name in ("mlp.json", "mlp-2.json"):
        assert page.page("what_if").click("save").url["result"] == name


def test_the_memory_shows_what_is_reserved_beside_the_tensors(dashboard):
    page = dashboard.visit("what_if", workload="llama3-8b-decode", gpu="a10g", set="layers=1 tensor_parallel=2")
    memory = page.app.metric[-1]
    assert (memory.label, memory.delta) == ("Memory, of 22.0 GiB", "+2.0 GiB reserved")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"set": "hidden=770"}, "must be a multiple of heads"),
        ({"set": "hiden=768"}, "did you mean hidden?"),
        ({"set": "layers"}, "must be KEY=VALUE"),
        ({"set": "name='open"}, "closing quotation"),
        ({"set": "Batch=1"}, "batch has a box of its own"),
        ({"gpu": "t4", "precision": "bf16"}, "no variant can run"),
    ],
)
def test_a_change_that_cannot_be_gets_a_message(dashboard, values, message):
    assert message in dashboard.visit("what_if", result="bench (example)", **values).said("text")
    assert dashboard.app.error and not dashboard.charts and dashboard.field("Dtype")


def test_the_open_results_workload_keeps_its_dtype_and_gpu(dashboard, small_bert):
    result = engine.profile(small_bert, device="a100", dtype="bf16", error=False)
    dashboard.start(result).page("what_if").choose(workload="That of the open result")
    assert dashboard.charts["Total time, predicted"]["data"][0]["x"] == [variant.time_us for variant in result.variants]
    assert "Against unchanged" not in dashboard.metrics
    assert dashboard.enter({"Values": "1,2,3"}).enter({"Batch": 64}).field("Values").value == "1,2,3"
    assert dashboard.click("save").url["result"] == "result,batch=64.json"


def test_a_model_too_large_says_so(dashboard):
    assert "does not fit" in dashboard.visit("what_if", workload="llama3-8b-decode", gpu="l4", batch="64").said(
        "warning"
    )


def test_every_upload_is_predicted_as_its_file_is_and_none_replaces_another(dashboard, tmp_path):
    texts = [
        ("config.json", json.dumps(CONFIG)),
        ("my net.yaml", "kind: mlp\nwidths: [64, 32]\n"),
        ("net.json", '{"kind": "mlp", "widths": [8, 32]}'),
        ("é.csv", "m;n;k\n8;16;32\n"),
        ("é.csv", "m;n;k\n4096;4096;64\n"),
        *((name, (DATA / name).read_text()) for name in ("cublaslt_level2.log", "tunableop_untuned.csv")),
    ]
    dashboard.start(link="bench (example)")
    found = {}
    for name, text in texts:
        (tmp_path / name).write_text(text)
        with warnings.catch_warnings(action="ignore"):
            assert times(dashboard.upload(name, text.encode())) == engines_times(tmp_path / name)
        found[dashboard.url["workload"]] = times(dashboard)
    assert len([label for label in dashboard.field("Workload").options if "upload" in label]) == len(texts)
    first_csv = list(found)[3]
    assert times(dashboard.visit("what_if", workload=first_csv)) == found[first_csv]


def test_a_saved_program_is_predicted_in_any_dtype_and_keeps_its_sizes(page):
    file = FORMAT_2 / "program.json"
    assert times(page.upload("net.json", file.read_bytes())) == engines_times(file)
    assert times(page.enter({"Dtype": "fp16"})) == engines_times(file, dtype="fp16")
    assert "batch is fixed" in page.enter({"Other fields": "batch=4"}).said("text")
    assert "cut short" in page.upload("cut.json", file.read_bytes()[:900]).said("text")


def test_an_upload_is_never_recorded_or_unpickled(page, tmp_path):
    for name, text, way_out in (
        ("model.py", "open('ran', 'w').close()", "gemmscope record"),
        ("model.pt2", "PK", "gemmscope record"),
        ("model.pt", "weights", "pickled checkpoint"),
        ("config.json", '{"model_type": "olmo2"}', "gemmscope record"),
    ):
        assert way_out in page.upload(name, text.encode()).said("text")
    page.upload("config.json", json.dumps(CONFIG).encode())
    assert "gemmscope record" in page.enter({"Other fields": "implementation=transformers"}).said("text")
    assert not (tmp_path / "ran").exists()


def test_a_bad_upload_keeps_the_loaded_model_and_gives_its_name_and_line(page):
    before = times(page.upload("config.json", json.dumps(CONFIG).encode()).enter({"Batch": 7}))
    assert page.upload("my net.yaml", b"kind: mlp\nwidths: [64, -1]\n").says("my net.yaml:2: widths")
    assert times(page) == before and page.field("Batch").value == 7


def test_an_uploaded_profile_is_a_gpu_to_predict_for(page):
    profile = bundled("workloads").parent / "engine/simulate/profiles/h200.json"
    assert times(page.upload("mine.json", profile.read_bytes())) == engines_times("mlp", "h200")


def test_where_nothing_can_be_saved_an_upload_is_still_predicted(page):
    (page.results / "uploads").touch()
    page.upload("a.csv", b"m,n,k\n8,8,24\n")
    assert page.app.sidebar.warning and times(page) == engines_times(
        engine.load("gemm", gemms=[{"m": 8, "n": 8, "k": 24}])
    )


@pytest.mark.parametrize(("dtypes", "shown"), [(("fp32", "fp32"), "fp32"), (("fp32", "bf16"), "fp32 + bf16")])
def test_the_dtype_box_shows_what_a_lists_rows_run_in(page, tmp_path, dtypes, shown):
    file = tmp_path / "rows.csv"
    file.write_text("m,n,k,dtype\n" + "".join(f"4096,4096,4096,{dtype}\n" for dtype in dtypes))
    box = page.upload(file.name, file.read_bytes()).field("Dtype")
    assert box.options[box.index] == shown and times(page) == engines_times(file)
    assert times(page.enter({"Dtype": "fp16"})) == engines_times(file, dtype="fp16")


def test_a_config_too_deep_to_copy_gets_a_message(page):
    text = '{"model_type": "bert", "x": ' + "[" * 600 + "]" * 600 + "}"
    assert "nests too deeply" in page.upload("config.json", text.encode()).said("text")


@pytest.fixture
def no_other_file(monkeypatch):
    """Fails the test if a file that a workload names is looked for."""

    def refuse(*arguments):
        pytest.fail(f"it looked for {arguments}")

    for function in ("configs.hub.download", "checkpoints.real_values.with_real_values", "loading.locate_config"):
        monkeypatch.setattr(f"engine.workload.{function}", refuse)


@pytest.mark.usefixtures("no_other_file")
def test_an_upload_or_a_field_cannot_name_another_file(page, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    for text in (f"config: {tmp_path}\n", "weights: hf:org/name\n"):
        assert "names another file" in page.upload("a.yaml", text.encode()).said("text")
    assert "names another file" in page.choose(workload="gpt2").enter({"Other fields": "weights=hf:org/name"}).said(
        "text"
    )


@pytest.mark.usefixtures("no_other_file")
@pytest.mark.parametrize("source", ["measured", "traced"])
def test_nor_can_a_result(dashboard, tmp_path, source):
    (tmp_path / "gpu.json").write_bytes(
        (bundled("workloads").parent / "engine/simulate/profiles/h100.json").read_bytes()
    )
    result = example("gpt2")
    result.workload["weights"] = "hf:org/name"
    for variant in result.variants:
        variant.source = source
    assert "1. Save" in dashboard.start(result).said("text")
    assert "weights and input are left out" in dashboard.page("what_if").choose(
        workload="That of the open result"
    ).said("text")

    for variant in result.variants:
        variant.options["profile"] = str(tmp_path / "gpu.json")
    assert dashboard.start(result).page("kernels").metrics["Launch cost, predicted"] == "unknown"
