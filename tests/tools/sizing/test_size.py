"""`gemmscope size`, from the terminal and from Python."""

import csv
import io
import json
from pathlib import Path

import pytest

import gemmscope
from gemmscope import InputError, MachineError
from tests.formats.kinds import FORMAT_2

MODEL, LENGTHS = "llama3-8b-decode", {"prompt": 1024, "output": 256}
OPTIONS = (MODEL, "--prompt", 1024, "--output", 256)
LARGE = {"layers": 80, "hidden": 8192, "heads": 64, "ffn": 28672}
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2


def size(workload=MODEL, **arguments):
    return gemmscope.size(workload, **LENGTHS | arguments)


@pytest.fixture(scope="module")
def limited():
    return size(device="h100,a100", gpus=[1, 2], max_ttft="0.4s", max_tpot="15 ms")


def test_the_first_point_has_the_most_tokens_within_the_limits(limited):
    usable = [p for p in limited.points if p.ttft_us <= 4e5 and p.tpot_us <= 15e3]
    assert usable == limited.points[: len(usable)] and len(usable) < len(limited.points)
    assert all(point.meets_limits == (point in usable) for point in limited.points)
    assert usable[0].tokens_per_s_per_gpu == max(point.tokens_per_s_per_gpu for point in usable)
    assert all(p.tpot_low_us < p.tpot_us < p.tpot_high_us and p.cost_per_million_tokens is None for p in usable)


def test_the_search_comes_near_the_most_users_that_keep_to_the_limits(limited):
    best = limited.points[0]
    more = size(device=best.device, gpus=best.gpus, concurrency=round(1.03 * best.concurrency) + 1, max_tpot="15ms")
    assert not more.points[0].meets_limits


def test_prices_can_make_a_slower_gpu_the_best():
    asked = {"device": ["h100", "a100"], "gpus": 1, "concurrency": 32}
    fastest, (cheapest, _) = size(**asked).points[0], size(**asked, price={"H100": 10, "a100": 1.8, "l4": 1}).points
    assert (fastest.device, cheapest.device) == ("h100", "a100")
    assert cheapest.cost_per_million_tokens == pytest.approx(1.8 / 3600 / cheapest.tokens_per_s_per_gpu * 1e6)


def test_requests_beyond_the_caches_capacity_wait():
    capacity = size(gpus=1, concurrency=1).points[0].capacity
    assert capacity == pytest.approx((79.2 - 15 - 0.75) * 2**30 / (1280 * TOKEN_BYTES), rel=0.01)
    full, double = size(gpus=1, concurrency=[capacity, 2 * capacity]).points
    assert (full.concurrency, double.tpot_us) == (capacity, full.tpot_us) and full.memory_bytes <= full.device_bytes
    assert double.ttft_us == pytest.approx(2 * full.ttft_us + 255 * full.tpot_us)
    assert double.tokens_per_s_per_gpu == pytest.approx(full.tokens_per_s_per_gpu)
    halved = size(gemmscope.load(MODEL, kv_dtype="fp8"), gpus=1, concurrency=1).points[0]
    assert halved.capacity == pytest.approx(2 * capacity, abs=3)


@pytest.mark.parametrize("output", [1, 2, 4, 64])
def test_no_server_answers_faster_than_it_reads_prompts(output):
    workload = gemmscope.load(MODEL, mode="prefill", batch=1, seq_len=2048)
    (prefill,) = gemmscope.profile(workload, device="h100", backend="best", error=False).variants
    for point in size(prompt=2048, output=output, gpus=1, concurrency=[1, 16, 200, 2000]).points:
        assert point.tokens_per_s_per_gpu / output <= 1.01e6 / prefill.time_us


def test_one_copys_prompt_gives_the_experts_only_its_own_rows():
    workload = gemmscope.load("mixtral-8x7b", expert_parallel=8, mode="prefill", batch=1, seq_len=4096)
    (every_copy,) = gemmscope.profile(workload, device="h100", backend="best", error=False).variants
    points = size(workload, prompt=4096, gpus=8, concurrency=1).points
    assert next(point for point in points if point.tensor_parallel == 1).ttft_us < 0.6 * every_copy.time_us


def test_what_a_sizing_assumes_is_noted(tmp_path):
    (config := tmp_path / "config.json").write_text('{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}')
    assert "1,024" in " ".join(size(config, gpus=1, concurrency=1).notes)
    notes = " ".join(
        size(gemmscope.load("mixtral-8x7b", expert_parallel=2), dtype="fp8_block", gpus=2, concurrency=1).notes
    )
    assert "would first expand" in notes and "evenly loaded" in notes


def test_a_model_is_given_the_gpus_that_it_needs():
    found = size(gemmscope.load(MODEL, **LARGE), device="l4", concurrency=1)
    assert {point.gpus: point.fits for point in found.points} == {1: False, 2: False, 4: False, 8: True}
    huge = size(gemmscope.load(MODEL, **LARGE | {"layers": 160}), device="l4", concurrency=1)
    assert huge.points[0].gpus == 16 and "between nodes are unchecked" in " ".join(huge.notes)
    assert huge.points[0].tpot_high_us / huge.points[0].tpot_us > 1.5


def test_experts_are_split_in_every_way_unless_the_workload_says_how():
    def splits(**fields):
        found = size(gemmscope.load("mixtral-8x7b", **fields), gpus=4, concurrency=8)
        return {(point.tensor_parallel, point.expert_parallel) for point in found.points}

    assert splits() == {(4, 1), (4, 2), (4, 4), (1, 4)}
    assert splits(tensor_parallel=4, expert_parallel=2) == {(4, 2)}
    assert splits(tensor_parallel=2) == {(2, 4)}
    assert splits(**{"experts.routing": "real"}) == splits()


def test_what_cannot_run_is_left_out_with_its_reason():
    found = size(device="a100,h100", dtype="fp8", gpus="1,3", concurrency=4)
    assert [point.server for point in found.points] == ["1 x h100 in fp8"]
    assert "on 3 GPUs" in found.notes[0] and "use 1, 2, 4" in found.notes[0]
    assert found.notes[1].startswith("fp8 on a100 is left out")
    with pytest.raises(MachineError, match="no server can run"):
        size(device="a100", dtype="fp8")


def test_a_sizing_shows_itself_and_opens_again(limited, tmp_path):
    limited.save(tmp_path / "sizing.json")
    assert gemmscope.Sizing.load(tmp_path / "sizing.json") == limited
    assert list(limited.to_frame()["tpot_us"]) == [point.tpot_us for point in limited.points]
    assert len(repr(limited).splitlines()) < 10 and "predicted" in repr(limited) and "<table>" in limited._repr_html_()


def test_the_first_format_opens_whole():
    path = FORMAT_2 / "sizing.json"
    found = gemmscope.Sizing.load(path)
    assert found.model_dump(mode="json") == json.loads(path.read_text())
    assert not found.model_extra and not any(point.model_extra for point in found.points)


def test_the_screen_opens_with_the_answer(cli):
    status, out, err = cli(
        "size", *OPTIONS, "--max-tpot", "20ms", "--gpus", "1:2", "--price", "h100=2,99", "--out", "s.json"
    )
    stored = json.loads(Path("s.json").read_text())
    best = stored["points"][0]
    assert status == 0 and (stored["type"], stored["format"], stored["prices"]) == ("sizing", 1, {"h100": 2.99})
    assert out.startswith(f"Serve {MODEL} on {best['gpus']} x h100 in bf16") and "predicted" in out
    assert f"with {best['concurrency']} users" in out and "Prefix caching" in err
    assert len((out + err).splitlines()) <= 40 and max(map(len, out.splitlines())) <= 100


def test_the_nearest_point_names_the_limit_that_it_misses(cli):
    status, out, _ = cli("size", *OPTIONS, "--max-tpot", "1ms", "--max-ttft", "9s", "--out", "s.json")
    points, text = gemmscope.Sizing.load("s.json").points, " ".join(out.split())
    assert status == 0 and points[0].tpot_us == min(point.tpot_us for point in points)
    assert "Nothing meets the limits. The nearest is 8 x h100" in text and "over the limit of 1.00 ms" in text
    _, out, _ = cli("size", *OPTIONS, "--gpus", 1, "--set", "layers=400")
    assert "Nothing fits" in out


def test_every_format_has_every_point(cli):
    asked = ("size", *OPTIONS, "--gpus", "1,2", "--concurrency", "1:4:x2")
    points = json.loads(cli(*asked, "--format", "json")[1])["points"]
    rows = list(csv.DictReader(io.StringIO(cli(*asked, "--format", "csv")[1])))
    assert len(points) == 6 and [float(row["tpot_us"]) for row in rows] == [point["tpot_us"] for point in points]
    assert cli(*asked, "--details")[1].count(" x h100") >= 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--max-ttft", "500"), "must be a time with its unit, such as 500ms"),
        (("--max-tpot", "-3ms"), "max-tpot"),
        (("--price", "2.99"), "must be DEVICE=AMOUNT"),
        (("--price", "h100=free"), "the price of h100"),
        (("--price", "h100=2", "--price", "H100=3"), "has two prices"),
        (("--price", "h100=2", "--device", "h100,b200"), "b200 has no price; add --price b200=AMOUNT"),
        (("--concurrency", "0"), "concurrency (0)"),
        (("--concurrency", "8:1"), "--concurrency 8:1"),
        (("--concurrency", "1:1000"), "the limit is 256"),
        (("--gpus", "3"), "use 1, 2, 4, 8"),
        (("--gpus", "8", "--set", "tensor_parallel=2"), "the workload's own split"),
        (("--device", "cuda"), "give a profile"),
        (("--device", "h101"), "did you mean"),
        (("--dtype", "fp7"), "dtype (fp7)"),
        (("--set", "batch=8"), "give --concurrency instead"),
        (("--set", "pipeline_parallel=2"), "not modelled"),
        (("--output", "1", "--max-tpot", "5ms"), "no meaning for an output of one token"),
        (("--prompt", "0"), "prompt (0)"),
    ],
    ids=str,
)
def test_a_wrong_option_is_refused_with_the_way_out(cli, options, message):
    status, out, err = cli("size", *OPTIONS, *options)
    assert (status, out) == (2, "") and message in " ".join(err.split())
    assert not list(Path().rglob("*.json"))


@pytest.mark.parametrize("workload", ["bert", "mlp", "gemm", FORMAT_2 / "program.json"], ids=str)
def test_only_a_described_language_model_is_sized(workload):
    with pytest.raises(InputError, match="size needs a language model"):
        size(workload)


@pytest.mark.parametrize(
    "arguments",
    [{"price": [2.99]}, {"price": {1: 2}}, {"max_tpot": 30}, {"gpus": [1.5]}, {"concurrency": {}}, {"prompt": None}],
    ids=str,
)
def test_a_wrong_argument_is_an_input_error(arguments):
    with pytest.raises(InputError, match=next(iter(arguments)).replace("_", ".")):
        size(**arguments)
