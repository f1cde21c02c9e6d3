"""Profile files, descriptions, and the prediction beside a measured run."""

import json
import re
from dataclasses import replace

import pytest

import engine
from benchmarks.simulator import FROM_TABLES
from engine.base.progress import silent
from engine.passes.precision import decompose
from engine.result.profile import Profile
from engine.result.specs import peak_tflops
from engine.runner.assemble import assemble
from engine.runner.predictor import Predictor
from engine.simulate.catalogue import load_profile, named_profile, read_profile, shipped, shipped_files
from engine.simulate.overlay import PredictionOverlay
from tests.formats.kinds import fixture
from tests.helpers import ROOT, small
from tests.workload.messages import names

A10 = re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / "methods.md").read_text(), re.DOTALL)[1]


def written(tmp_path, text, name="gpu.yaml"):
    (tmp_path / name).write_text(text)
    return str(tmp_path / name)


def test_the_profiles_that_ship_say_what_they_rest_on():
    sources = {name: shipped(name).source for name in shipped_files()}
    assert sources == (
        dict.fromkeys(("h100", "h200"), "calibrated")
        | dict.fromkeys(FROM_TABLES, "table")
        | dict.fromkeys(("t4", "l4", "rtx3090", "rtx4090", "a6000"), "specifications")
    )
    assert all("aiconfigurator" in shipped(name).credit for name in FROM_TABLES)
    assert all(shipped(name).name == name for name in sources)


def test_the_manuals_description_predicts_with_a_label_and_wider_intervals(tmp_path):
    described, calibrated = (
        engine.profile("mlp", device=device, backend="cublas", error=False).variants[0]
        for device in (written(tmp_path, A10), "h100")
    )
    assert described.device == "a10" and any("specifications alone" in note for note in described.notes)
    assert described.prediction.outside_share == 1 and calibrated.prediction.outside_share == 0
    widths = [each.prediction.high_us / each.prediction.low_us for each in (described, calibrated)]
    assert widths[0] > 1.5 * widths[1]
    assert 40 < described.tflops < 125


def test_a_description_may_be_json_in_other_spellings(tmp_path):
    fields = shipped("t4").specs.model_dump() | {"capability": "sm_75", "peak_tflops": {"float32": 8.1, "Half": "65"}}
    assert load_profile(written(tmp_path, json.dumps(fields), "gpu.json")).specs == shipped("t4").specs


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sms: 72", "sms: 7.5", "gpu.yaml:4: sms (7.5) must be a whole number"),
        ("sms: 72", "sm: 72", "gpu.yaml:4: sm ... sms?"),
        ("power_w: 150\n", "", "power_w is missing"),
        ("clock_mhz: 1695", "clock_mhz: 1.695", "clock_mhz (1.695) ... 100 to 10,000"),
        ("8.6", "7.0", "capability (7.0) ... 7.5"),
        ("8.6", "9", "capability (9) ... 9.0"),
        ("8.6", "7.5", "peak_tflops.tf32 ... sm_80"),
        ("bf16:", "int8:", "peak_tflops (int8) is not known"),
        ("bf16:", "half:", "peak_tflops ... twice"),
        (A10, "- 1", "is not a profile"),
    ],
)
def test_a_wrong_description_is_explained(tmp_path, old, new, message):
    with pytest.raises(engine.InputError) as error:
        load_profile(written(tmp_path, A10.replace(old, new)))
    assert "gpu.yaml" in str(error.value) and names(error.value, message)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda fit: fit["constants"].update(launch_us=-1), "constants.launch_us"),
        (lambda fit: fit["correction"].append(["__class__", 1, 0, 0]), r"correction\.\d+ .*__class__"),
        (lambda fit: fit.update(kernels=["m", 1, 1, ["odd", 1, 1, 2]]), "kernels .*odd"),
        (lambda fit: fit["correction"].append(["m", 1, 0]), r"correction\.\d+"),
        (lambda fit: fit["constants"].update(overlap=1e-6), r"constants\.overlap \(1e-06\)"),
        (lambda fit: fit.update(kernels=0), "kernels"),
        (lambda fit: fit["interval"].update(low=2), "interval.low"),
    ],
)
def test_a_damaged_profile_is_refused(tmp_path, spoil, message):
    data = json.loads(shipped_files()["h100"].read_text())
    spoil(data["fits"]["vendor"])
    with pytest.raises(engine.InputError, match=rf"gpu\.json: fits\.vendor\.{message}"):
        load_profile(written(tmp_path, json.dumps(data), "gpu.json"))


def test_a_profile_is_saved_as_it_was_read(tmp_path):
    shipped("h100").save(tmp_path / "copy.json")
    assert load_profile(str(tmp_path / "copy.json")) == shipped("h100")


def test_on_a_t4_the_vendors_run_and_hgemm_and_bf16_are_refused():
    result = engine.profile(small("mlp"), device="t4", dtype="fp16,bf16", error=False)
    assert {(v.backend, v.dtype) for v in result.variants} == {(b, "fp16") for b in ("cublas", "cublaslt", "best")}
    assert not any(step.backend == "hgemm" for step in result.variants[-1].steps)
    assert len(result.skipped) == 6 and all("sm_80" in skipped.reason for skipped in result.skipped)


def test_a_dtype_that_the_description_leaves_out_is_refused(tmp_path):
    with pytest.raises(engine.MachineError, match="has no fp16"):
        engine.profile(small("mlp"), device=written(tmp_path, A10.replace("fp16: 125, ", "")))


@pytest.mark.parametrize("gpu", ["t4", "l4", "rtx3090", "rtx4090", "a6000", "a100", "l40s", "b200"])
def test_peaks_worked_out_from_a_card_are_its_datasheets(gpu):
    profile, specs = shipped(gpu), shipped(gpu).specs
    found = peak_tflops(profile.gpu, specs.capability, specs.sms, specs.clock_mhz)
    assert found == pytest.approx(specs.peak_tflops, rel=0.09)


def test_a_run_warns_when_the_libraries_have_changed(tmp_path, monkeypatch):
    shipped("h100").save(tmp_path / "mine.json")
    for cublas, warns in (("13.1.0", False), ("13.4.1", True), (None, False)):
        monkeypatch.setattr("engine.runner.devices.timed_versions", lambda cublas=cublas: {"cublas": cublas})
        (variant,) = engine.profile("mlp", device=tmp_path / "mine.json", backend="cublas", error=False).variants
        assert any("cublas 13.1.0 (here 13.4.1)" in note for note in variant.notes) == warns


def as_if_measured(gpu, installed=None):
    """A variant whose every step took 100 us on the GPU that CUDA calls so."""
    device = Predictor(shipped("h100"))
    plan = device.plan(decompose(engine.load("mlp")), "cublas", "none")
    timing = device.time(plan, silent)
    steps = {step: replace(timed, time_us=100.0) for step, timed in timing.steps.items()}
    timing = replace(timing, source="measured", steps=steps, whole=None, predictions={}, prediction=None)
    card = Profile(name="card", gpu=gpu, source="specifications", specs=shipped("l4").specs)
    return assemble(plan, PredictionOverlay(card, installed or {}).added_to(timing, plan), None)


def test_a_measured_run_has_its_gpus_prediction_beside_each_step():
    variant = as_if_measured("NVIDIA H200", {"cudnn": "10.0.0"})
    assert (variant.prediction.profile, variant.prediction.second_stream_us) == ("h200", None)
    assert all(step.time_us == 100 != step.prediction.time_us for step in variant.steps)
    assert any("cudnn 9.19.0 (here 10.0.0)" in note for note in variant.notes)
    assert as_if_measured("An unknown GPU").prediction.profile_source == "specifications"


def test_the_terminal_shows_how_far_off_each_prediction_was():
    from engine.cli.output import drawn
    from engine.cli.report import print_report

    variant = as_if_measured("NVIDIA H200")
    text = drawn(lambda console: print_report(engine.Result(variants=[variant]), console))
    found_us = variant.steps[0].prediction.time_us
    assert re.search(rf"100 us +{found_us:.1f} us +{found_us - 100:.0f}%", text) and "the profile h200" in text


def test_the_users_newest_calibration_comes_first_and_a_broken_one_is_named(kept_profiles):
    for name, created in (("old", "2026-01-01"), ("new", "2026-02-01")):
        profile = shipped("h200").model_copy(update={"name": name, "environment": {"created": created}})
        profile.save(kept_profiles / f"{name}.json")
    (kept_profiles / "broken.json").write_text('{"type": "profile"')
    variant = as_if_measured("NVIDIA H200")
    assert variant.prediction.profile == "new" and any("broken.json" in note for note in variant.notes)
    assert load_profile("OLD").name == "old"


@pytest.mark.parametrize("name", shipped_files())
def test_a_profile_that_ships_passes_the_checks_that_a_run_skips(name):
    assert read_profile(shipped_files()[name]) == shipped(name)


@pytest.mark.parametrize(("name", "is_users"), [("b300", True), ("rtxpro6000", True), ("h100", False)])
def test_a_profile_that_ships_later_does_not_displace_the_users(name, is_users, kept_profiles, cli):
    shipped("h200").model_copy(update={"name": name}).save(kept_profiles / f"{name}.json")
    gpu = shipped("h200" if is_users else name).gpu
    assert load_profile(name).gpu == load_profile(name.upper()).gpu == named_profile(name).gpu == gpu
    listed = json.loads(cli("devices", "--format", "json")[1])["profiles"]
    assert [row["gpu"] for row in listed if row["name"] == name] == [gpu]
    status, _, _ = cli("calibrate", "--from", fixture("measurements"), "--name", name)
    assert status == (0 if is_users else 2)


def test_a_kept_description_cannot_be_like_the_profile_that_it_hides(kept_profiles):
    kept_profiles.mkdir(parents=True)
    (kept_profiles / "b300.json").write_text('{"like": "b300"}')
    with pytest.raises(engine.InputError, match="b300"):
        load_profile("b300")
