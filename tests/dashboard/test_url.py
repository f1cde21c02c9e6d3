"""The URL holds every choice, and whatever is in it is safe to open."""

from urllib.parse import parse_qsl

import pytest

from dashboard.job_panel import jobs as servers_jobs
from tests.dashboard.driver import PAGES

CHOICES = {
    "what_if": {"Workload": "gpt2", "Other fields": "layers=1", "Mode": "decode", "Batch": 3, "Seq length": 64,
                "Dtype": "bf16", "GPU": "a100", "Backend": "cublas", "Sweep": "hidden", "Values": "64,128"},
    "compare": {"Variant A": "best/full/fp16", "B is from": "gpt2 (example)", "Variant B": "cublas/none/fp16"},
    "overview": {"Result": "bert sweep (example)", "Latency limit": "2 ms", "X axis": "dtype", "Second chart": "error"},
}  # fmt: skip


@pytest.mark.parametrize("name", CHOICES)
def test_the_url_alone_gives_the_same_page_and_every_link_carries_it(dashboard, name):
    dashboard.visit(name, result="mlp (example)", workload="mlp")
    for label, value in CHOICES[name].items():
        dashboard.enter({label: value})
    url, charts = dashboard.url, dashboard.charts
    links = [dict(parse_qsl(link.proto.query_string)) for link in dashboard.app.sidebar.get("page_link")]
    assert links == len(PAGES) * [url]
    assert dashboard.visit(name, **url).charts == charts and not dashboard.app.warning
    assert {label: dashboard.field(label).value for label in CHOICES[name]} == CHOICES[name]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("what_if", {"workload": "mlp"}, {"batch": "0", "precision": "fp7", "gpu": "../gpu.json", "backend": "my.py:f",
                                          "runs_as": "", "over": "weights", "swept": "../private.json"}),
        ("what_if", {"set": "layers=1"}, {"workload": "../../private.json", "batch": "1e3", "seq_len": "9" * 5000}),
        ("compare", {}, {"variant": "![x](y)", "other": "/etc/hostname", "other_variant": "gone"}),
    ],
)  # fmt: skip
def test_a_stale_or_malformed_parameter_gets_a_notice_and_the_default(dashboard, name, good, bad):
    charts = dashboard.visit(name, result="mlp (example)", **good).charts
    assert dashboard.visit(name, result="mlp (example)", **good, **bad).charts == charts
    assert {notice.value.split("`")[1] for notice in dashboard.app.warning} == set(bad)
    assert "![x]" not in dashboard.said("warning") and not dashboard.app.error


def test_a_link_presses_no_button(dashboard, predicted):
    predicted.save(dashboard.results / "mine.json")
    keys = ("save", "emulate", "measure", "sweep", "delete", "confirm", "managing")
    dashboard.visit("what_if", result="mine.json", workload="mlp", **dict.fromkeys(keys, "true"))
    assert servers_jobs().last is None and [file.name for file in dashboard.results.iterdir()] == ["mine.json"]


def test_another_workload_starts_from_its_own_fields(dashboard):
    dashboard.visit("what_if", result="mlp (example)", workload="mlp", batch="3", set="widths=[8,8]", gpu="l4")
    assert dashboard.choose(workload="gemm").url == {"result": "mlp (example)", "workload": "gemm", "gpu": "l4"}
