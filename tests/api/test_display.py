"""What the objects show of themselves, at the prompt and in a notebook."""

from html.parser import HTMLParser

import pytest

import gemmscope
from engine.base.files import bundled
from engine.base.units import time_text
from engine.result.schema import Skipped
from tests.helpers import ROOT

FORMAT1 = ROOT / "tests" / "formats" / "format1"
SAVED = FORMAT1 / "result-measured.json"
MARKUP = "<img src=x onerror=alert(1)>&amp;\x1b[2J\nnext"


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.rows, self.text, self._tag = set(), [], "", None
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self._tag = tag
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_data(self, data):
        self.text += data
        if self._tag in ("td", "th"):
            self.rows[-1][-1] += data

    def column(self, header):
        return [row[self.rows[0].index(header)] for row in self.rows[1:]]


def assert_short(shown):
    text = repr(shown)
    assert str(shown) == text and len(text.splitlines()) <= 10 and len(text) < 1500, text
    assert all(line.isprintable() for line in text.splitlines())


@pytest.mark.parametrize("file", sorted(FORMAT1.glob("result-*")), ids=lambda file: file.stem)
def test_a_result_shows_each_variants_time_and_its_source(file):
    result = gemmscope.Result.load(file)
    page = Page(result)
    for shown in (result, result.variants, *result.variants, result.variants[0].steps[0]):
        assert_short(shown)
    for variant in result.variants:
        assert page.column("time")[page.column("variant").index(variant.id)] == time_text(variant.time_us)
        for text in (repr(result), repr(variant), page.text):
            assert time_text(variant.time_us) in text and variant.source in text


def test_the_fastest_comes_first_and_faults_are_told_even_of_variants_that_are_not_shown():
    result = gemmscope.Result.load(bundled("traces") / "mlp.json")
    result.variants = [
        result.variants[0].model_copy(update={"id": f"v{time_us}", "time_us": time_us}, deep=time_us == 2)
        for time_us in range(40, 0, -1)
    ]
    result.variants[-1].status = "overflow"
    result.variants[-2].memory.fits = False
    assert_short(result)
    assert Page(result).column("variant")[:3] == ["v3", "v4", "v5"]
    assert all(words in repr(result) for words in ("overflow: 1 of 40", "does not fit: 1 of 40", "35 more"))


def test_untimed_all_reduces_are_told():
    stored = gemmscope.Result.load(FORMAT1 / "result-predicted.json")
    assert "all-reduces are not timed" in stored._repr_html_()
    workload = gemmscope.load("bert", layers=1, tensor_parallel=2)
    text = repr(gemmscope.profile(workload, device="h100", backend="cublas", error=False))
    assert "busiest of 2 GPUs" in text and "Communication, predicted" in text and "not timed" not in text


def test_advice_comparisons_and_sweeps_show_their_figures():
    advice = gemmscope.advise(f"{SAVED}#cublas/none/fp16", error=False)
    comparison = gemmscope.compare(f"{SAVED}#cublas/none/fp16", SAVED)
    sweep = gemmscope.Sweep.load(FORMAT1 / "sweep-measured.json")
    assert Page(advice).column("saves") == [time_text(item.saved_us) for item in advice.items] != []
    assert Page(comparison).column("B against A") == [f"{comparison.pairs[0].total.relative:+.1%}"]
    table = sweep.to_frame().sort_values("pareto", ascending=False, kind="stable")
    assert Page(sweep).column("time") == list(map(time_text, table["time_us"]))
    assert Page(sweep).column("Pareto") == ["*" if is_on else "" for is_on in table["pareto"]]
    for shown in (advice, comparison, sweep):
        assert_short(shown)
        assert "measured" in repr(shown)


def test_a_comparison_of_two_variants_names_a_first_and_gives_long_times_in_ms():
    result = gemmscope.profile(gemmscope.load("mlp", batch=65536), device="h100", error=False)
    page = Page(gemmscope.compare((result, "best/full/fp16"), (result, "cublas/none/fp16"), fail_over="1%"))
    assert page.column("variant") == ["best/full/fp16 -> cublas/none/fp16"]
    assert "ms predicted" in page.text


def test_objects_with_nothing_in_them_show_themselves():
    advice = gemmscope.advise(SAVED, error=False).model_copy(update={"items": [], "time_us": None})
    sweep = gemmscope.Sweep.load(FORMAT1 / "sweep.json").model_copy(update={"points": []})
    for shown in (gemmscope.Result(), advice, sweep):
        assert_short(shown)
        assert Page(shown).text and not Page(shown).rows and shown.to_frame().empty


@pytest.mark.parametrize("name", [MARKUP, MARKUP * 1000], ids=["markup", "long"])
def test_users_text_stays_text(name):
    result = gemmscope.Result.load(SAVED)
    advice = gemmscope.advise(result, error=False)
    advice.workload, advice.items[0].change, advice.notes = name, name, [name]
    result.workload["name"], result.variants[0].id, result.warnings = name, name, [name] * 50
    result.skipped = [Skipped(id=name, reason=name)]
    sweep = gemmscope.Sweep.load(FORMAT1 / "sweep.json")
    sweep.workload["name"], sweep.axes[name], sweep.points[2].values[name] = name, [1, 2], name
    for shown in (result, advice, gemmscope.compare(result, result), sweep):
        assert_short(shown)
        page = Page(shown)
        assert page.tags <= {"div", "p", "b", "table", "thead", "tbody", "tr", "th", "td"}
        assert page.text.count("<img src=x onerror=alert(1)>&amp;") >= 2
    assert_short(result.variants)


def test_a_workload_counts_its_rows():
    workload = gemmscope.load("gemm", gemms=[{"m": 8, "n": 8, "k": 8}])
    assert "m=8" in repr(workload)
    long = workload.model_copy(update={"gemms": workload.gemms * 100_000})
    assert_short(long)
    assert "100,000" in repr(long)
