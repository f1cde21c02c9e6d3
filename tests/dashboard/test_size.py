"""The Size page shows a sizing, and searches for one."""

import json

import pytest

import engine
import gemmscope
from dashboard.job_panel import jobs
from engine.base.units import time_text
from engine.cli.dashboard_command import GIVEN
from engine.result.sizing import Sizing, best_of_each_server, finding
from tests.dashboard.driver import RESULT_PAGES
from tests.dashboard.test_jobs import finished
from tests.dashboard.test_what_if import CONFIG

THROUGHPUT, COST = (f"Latency against {x} as users are added, predicted" for x in ("throughput", "cost"))
TOKENS = {"prompt": 64, "output": 16}


@pytest.fixture(scope="module")
def model():
    return engine.load("llama3-8b-decode", layers=2)


@pytest.fixture(scope="module")
def priced(model):
    options = {"device": ["h100", "l4"], "gpus": [1, 2], "price": {"h100": 3, "l4": 0.5}}
    return gemmscope.size(model, **TOKENS, max_ttft="1s", max_tpot="2ms", **options)


def shown(dashboard, sizing):
    sizing.save(dashboard.results / "sizing.json")
    return dashboard.visit("size")


def searched(dashboard):
    assert not finished(dashboard.click("search")).said("error")
    return Sizing.load(dashboard.results / dashboard.url["result"])


def test_a_given_sizing_opens_on_its_answer_and_other_pages_point_to_it(dashboard, priced, monkeypatch):
    priced.save("given.json")
    monkeypatch.setenv(GIVEN, "given.json")
    assert dashboard.start().says(finding(priced))
    best = priced.points[0]
    assert dashboard.metrics["Time per output token, predicted"] == time_text(best.tpot_us)
    assert dashboard.app.metric[0].delta == f"90%: {time_text(best.ttft_low_us)} to {time_text(best.ttft_high_us)}"
    for page in RESULT_PAGES:
        assert "the open file is a sizing" in dashboard.page(page).said("info")
        assert [link.proto.page for link in dashboard.app.main.get("page_link")] == ["size"]
    assert "Time, predicted" in dashboard.page("what_if").choose(workload="That of the open result").metrics


def test_the_chart_has_each_servers_loads_the_limits_and_the_best_point(dashboard, priced):
    figure, best = shown(dashboard, priced).charts[COST], priced.points[0]
    assert [line["y0"] for line in figure["layout"]["shapes"]] == [2e3, 1e6]
    assert {point.meets_limits for point in priced.points} == {True, False}
    for server in {point.server for point in priced.points}:
        loads = sorted((point for point in priced.points if point.server == server), key=lambda p: p.concurrency)
        per_token, first_token = (trace for trace in figure["data"] if trace["name"] == server)
        assert (per_token["y"], first_token["y"]) == ([p.tpot_us for p in loads], [p.ttft_us for p in loads])
        assert [1 / x for x in per_token["x"]] == pytest.approx([p.cost_per_million_tokens for p in loads])
        assert [symbol == "circle" for symbol in per_token["marker"]["symbol"]] == [p.tpot_us <= 2e3 for p in loads]
    axis = figure["layout"]["xaxis"]
    assert [1 / tick for tick in axis["tickvals"]] == pytest.approx(list(map(float, axis["ticktext"])))
    ring = dashboard.traces(COST)["best, with 90% interval"]
    assert ring["y"][0] + ring["error_y"]["array"][0] == pytest.approx(best.tpot_high_us)
    assert list(dashboard.csv("points")["ttft_us"]) == pytest.approx([point.ttft_us for point in priced.points])
    assert list(dashboard.tables["servers"]["concurrency"]) == [p.concurrency for p in best_of_each_server(priced)]


def test_of_thirty_servers_the_chart_keeps_each_gpus_best_and_the_table_names_the_rest(dashboard, priced):
    servers = [{"device": "h100", "gpus": gpus} for gpus in range(1, 30)] + [{"device": "l4", "gpus": 1}]
    points = [priced.points[0].model_copy(update=server) for server in servers]
    drawn = shown(dashboard, priced.model_copy(update={"points": points})).traces(COST)
    assert [point.server in drawn for point in points] == [True] * 7 + [False] * 22 + [True]
    assert list(dashboard.tables["servers"]["chart"] != "left out") == [point.server in drawn for point in points]
    assert "8 of 30 servers" in dashboard.said("caption") and len(dashboard.csv("points")) == 30


def test_it_says_when_nothing_meets_the_limits_or_fits(dashboard, model):
    shown(dashboard, gemmscope.size(model, **TOKENS, gpus=1, max_tpot="1us"))
    assert dashboard.says("Nothing meets the limits") and "nearest, with 90% interval" in dashboard.traces(THROUGHPUT)
    shown(dashboard, gemmscope.size("mixtral-8x7b", **TOKENS, gpus=1, device="l4"))
    assert dashboard.says("Nothing fits") and not dashboard.metrics
    assert dashboard.traces(THROUGHPUT)["1 x l4 in bf16"]["marker"]["symbol"] == ["x"]


def test_an_uploaded_sizings_text_stays_text(dashboard, priced):
    text = "=1+![x](a.png)<b>"
    fields = priced.model_dump(mode="json") | {"notes": [text]}
    fields["workload"]["name"] = fields["points"][0]["device"] = text
    fields["devices"][text] = fields["devices"]["h100"]
    dashboard.start().upload("theirs.json", json.dumps(fields).encode())
    assert dashboard.says(f"Serve {text} on")
    labels = [each.label for each in (*dashboard.app.metric, *dashboard.app.text_input, *dashboard.app.expander)]
    assert "a.png" not in dashboard.said("markdown", "caption", "info", "warning", "error") + "".join(labels)
    assert "<b>" not in str(dashboard.charts) and "&lt;b&gt;" in str(dashboard.charts)
    assert dashboard.csv("points")["device"][0] == f"'{text}"


def test_a_search_gives_what_the_api_does(dashboard, model, priced):
    dashboard.visit("size", prompt="64", output="16", model_set="layers=2", gpus="1,2")
    dashboard.enter({"GPUs": ["h100", "l4"], "First token within": "1 s", "Each token within": "2ms"})
    assert searched(dashboard.enter({"Price of h100": "3", "Price of l4": "0,5"})).points == priced.points
    assert dashboard.url["result"] == "llama3-8b-decode-sizing.json" and dashboard.says(finding(priced))


def test_the_form_starts_from_the_open_sizing_and_a_limit_can_be_cleared(dashboard, priced):
    shown(dashboard, priced).enter({"Each token within": "", "Other fields": "tensor_parallel=1"})
    again = searched(dashboard)
    assert (again.prompt, again.output, again.limits_us, again.prices) == (64, 16, {"ttft": 1e6}, priced.prices)
    assert again.workload["layers"] == 2 and {point.gpus for point in again.points} == {1}


def test_a_results_own_split_and_training_are_set_aside(dashboard):
    fields = {"layers": 2, "vocab": 50304, "tensor_parallel": 2, "data_parallel": 2, "sharding": "full"}
    workload = engine.load("gpt2", mode="train", recompute="full", **fields)
    engine.profile(workload, device="h100", error=False).save(dashboard.results / "result.json")
    dashboard.visit("size", model="result", prompt="64", output="16", gpus="1,2,4")
    assert dashboard.says("tensor_parallel=2 is set aside")
    assert {point.gpus for point in searched(dashboard).points} == {1, 2, 4}


def test_an_uploaded_config_becomes_the_forms_workload(dashboard):
    dashboard.visit("size").upload("config.json", json.dumps(CONFIG).encode())
    assert dashboard.url["model"].endswith(".json") and "bert" not in dashboard.field("Workload").options
    sizing = searched(dashboard.enter({"Prompt tokens": 64, "Output tokens": 16, "GPUs in a server": "1"}))
    assert sizing.workload["hidden"] == CONFIG["hidden_size"]


@pytest.mark.parametrize(
    ("link", "message"),
    [
        ({"max_tpot": "30"}, "must be a time with its unit"),
        ({"devices": ""}, "at least one GPU"),
        ({"devices": "h100,l4", "price_h100": "3"}, "l4 has no price"),
        ({"price_h100": "cheap"}, "the price of h100"),
        ({"model_set": "weights=model.safetensors"}, "names another file"),
        ({"model_set": "batch=4"}, "batch follows from"),
        ({"model": "result", "result": "bert (example)"}, "no decoder-only model"),
    ],
)
def test_a_wrong_field_is_explained_and_starts_nothing(dashboard, link, message):
    assert dashboard.visit("size", **link).click("search").says(message)
    assert jobs().last is None


def test_neither_a_link_nor_a_sizing_can_name_a_file(dashboard, priced):
    assert dashboard.visit("size", devices="profile.json").field("GPUs").value == ["h100"]
    assert "`devices` is not available" in dashboard.said("warning")
    shown(dashboard, priced.model_copy(update={"workload": priced.workload | {"weights": "model.safetensors"}}))
    assert dashboard.says("names another file") and dashboard.says(finding(priced))
