import re

import pytest
from rich.console import Console

import engine
from engine.base.units import time_text
from engine.cli.report import print_report
from engine.result.schema import ConvolutionResult


@pytest.fixture(scope="module")
def workload():
    return engine.load("mixtral-8x7b", layers=4, tensor_parallel=2)


@pytest.fixture(scope="module")
def predicted(workload):
    return engine.profile(workload, device="h100", error=False)


@pytest.fixture
def result(predicted):
    return predicted.model_copy(deep=True)


def report(result, width=200):
    console = Console(width=width, record=True, markup=False)
    print_report(result, console)
    return console.export_text()


def rows(text, title):
    """The words and times of each row of the one table whose title starts so."""
    (table,) = (part for part in text.split("\n\n") if part.startswith(title))
    return [re.findall(r"\S+ (?:us|ms)\b|\S+", line) for line in table.rpartition("─\n")[2].splitlines()]


@pytest.mark.parametrize("baseline", ["none", "framework"])
def test_a_total_saving_is_the_difference_from_the_baselines_own_run(workload, result, baseline):
    def saved(variant):
        base = engine.profile(workload, device="h100", backend=variant.backend, fusion=baseline, error=False)
        return base.variants[0].steps_time_us - variant.steps_time_us

    expected = [saved(variant) for variant in result.variants if variant.fusion not in ("none", baseline)]
    text = report(result)
    *rules, total = rows(text, f"Time saved against {baseline}")
    assert total[1:] == [time_text(saved_us) for saved_us in expected]
    assert {"attention", "gate", "rotary_cache"} < {row[0] for row in rules}
    totals = [row[2] for row in rows(text, "Fusion savings of best/full") if row[0] == "all"]
    assert totals[baseline == "framework"] == total[-1]


def test_a_site_is_counted_once_and_forgone_attention_is_a_loss(result):
    sites = {row[1]: row for row in rows(report(result), "Fusion savings of hgemm/epilogues")}
    assert sites["gate"][2:4] == ["faster", "4"] and sites["gate"][4] == sites["gate"][5]
    assert sites["attention"][2] == "SLOWER"


def test_best_names_each_steps_backend(result):
    text = report(result)
    steps = {row[0]: row for row in rows(text, "Steps of best/full")}
    chosen = next(step.backend for step in result.variants[-1].steps if step.name == "layer0.attn.qkv")
    assert (steps["attn.qkv"][2], steps["attn.scores"][2]) == (chosen, "cudnn")
    assert not any("cublas" in row for row in rows(text, "Steps of cublas/none"))


def test_layers_are_matched_by_name(result):
    result.variants = [result.variants[-1], result.variants[0]]
    best, unfused = result.variants
    best.layers = [layer for layer in best.layers if layer.name != "final"]
    *_, final, head = rows(report(result), "Each layer")
    assert final == ["final", time_text(unfused.layers[-2].time_us), "1"]
    kernels = "2"  # the GEMM and the all-gather of its logits
    assert head == ["head", time_text(best.layers[-1].time_us), kernels, time_text(unfused.layers[-1].time_us), kernels]


def test_equal_layers_share_a_row_until_their_errors_differ(result):
    result.variants = result.variants[:1]
    assert rows(report(result), "Each layer")[0][:3] == ["layer0", "to", "layer3"]
    result.variants[0].layers[0].accumulated_error = 0.002
    first, rest, *_ = rows(report(result), "Each layer")
    assert (first[0], first[-1], rest[:3], rest[-1]) == ("layer0", "2.0e-03", ["layer1", "to", "layer3"], "-")


def test_eighty_columns_keep_the_rate_the_memory_and_the_summed_label(result):
    first = result.variants[0]
    first.summed_blocks, first.memory.fits = 3, False
    text = report(result, 80)
    summed, whole, *_ = rows(text, "mixtral-8x7b")
    interval = [f"{end / first.time_us - 1:+.0%}" for end in (first.prediction.low_us, first.prediction.high_us)]
    assert summed[1:6] == ["summed", time_text(first.time_us), *interval, f"{2048e6 / first.time_us:,.0f}"]
    assert "summed" not in whole and "…" not in text
    memory = rows(text, "Memory, computed")
    assert memory[0][3:5] == ["16.0", "MiB"] and [row[-1] for row in memory[:2]] == ["NO", "yes"]


def test_convolutions_are_printed_once_with_the_fastest_gemms(result):
    assert "against cuDNN" not in report(result)
    for variant in result.variants:
        times = {"im2col_us": 4, "gemm_us": 5 if variant.backend == "hgemm" else 7}
        variant.convolutions = [
            ConvolutionResult(site=site, layer=site, kernel=[3, 3], source="measured", cudnn_us=us, **times)
            for site, us in (("[b]a", 6), ("b", 10), ("c", 6))
        ]
    assert rows(report(result), "im2col + GEMM") == [
        ["[b]a", "3x3", "loses", "2", "4.00 us", "5.00 us", "6.00 us", "-6.00 us"],
        ["b", "3x3", "pays", "1", "4.00 us", "5.00 us", "10.0 us", "1.00 us"],
    ]
