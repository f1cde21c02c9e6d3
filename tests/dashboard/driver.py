"""The app under Streamlit's AppTest, and ways to read what it draws."""

import io
import json
import re
from itertools import pairwise
from pathlib import Path

import pandas as pd
import streamlit as st
from streamlit.testing.v1 import AppTest

from dashboard.widgets import UNFORESEEN
from engine.base.files import bundled
from engine.result.schema import Result

RESULT_PAGES = ("overview", "layers", "kernels", "fusion", "precision", "roofline", "compare")
PAGES = (*RESULT_PAGES, "what_if", "size", "hgemm")
FUSED = "hgemm/epilogues/fp16"
FUSED_ROW = 3
RECORDED_SWEEP = bundled("traces") / "sweeps" / "bert-batch.json"


class Dashboard:
    """The app, started in an empty folder."""

    def __init__(self, folder: Path, monkeypatch) -> None:
        self.results = folder / "results"
        self.results.mkdir()
        self.downloads = {}
        """What makes each file that the page offers, by its name. AppTest cannot fetch one."""
        button = st.download_button

        def noted(label, data, file_name, *arguments, **options):
            self.downloads[file_name.removesuffix(".csv")] = data
            return button(label, data, file_name, *arguments, **options)

        monkeypatch.setattr(st, "download_button", noted)

    def start(self, result=None, link=None):
        if result is not None:
            result.save(self.results / "result.json")
        self.app = AppTest.from_file(str(bundled("dashboard") / "app.py"), default_timeout=120)
        if link:
            self.app.query_params["result"] = link
        return self.run()

    def visit(self, page, **parameters):
        """Open a link in a new session."""
        self.app = AppTest.from_file(str(bundled("dashboard") / "app.py"), default_timeout=120)
        self.app.query_params.update(parameters)
        self.app.switch_page(f"views/{page}.py")
        return self.run()

    @property
    def url(self):
        return dict(self.app.query_params)

    def example(self, name):
        return self.start().choose(result=f"{name} (example)")

    def page(self, name):
        self.app.switch_page(f"views/{name}.py")
        return self.run()

    def choose(self, **options):
        for key, option in options.items():
            self.app.selectbox(key).select(option)
        return self.run()

    def enter(self, values):
        """Into the fields with those labels."""
        for label, value in values.items():
            self.field(label).set_value(value)
        return self.run()

    def field(self, label):
        boxes = (*self.app.selectbox, *self.app.multiselect, *self.app.number_input, *self.app.text_input)
        (found,) = (box for box in boxes if box.label == label)
        return found

    def click(self, key):
        self.app.button(key).click()
        return self.run()

    def upload(self, name, content):
        self.app.sidebar.file_uploader[0].set_value((name, content, "application/octet-stream"))
        return self.run()

    def run(self, may_fail=False):
        self.downloads.clear()
        assert not self.app.run().exception
        assert may_fail or UNFORESEEN not in self.said("error")
        return self

    @property
    def charts(self):
        """Each figure as the browser gets it, by title."""
        figures = [json.loads(chart.proto.spec) for chart in self.app.get("plotly_chart")]
        return {figure["layout"]["title"]["text"]: figure for figure in figures}

    @property
    def tables(self):
        """By the name of the download that follows each. Times are in microseconds, whatever unit the page shows."""
        pairs = ((node, after) for node, after in pairwise(self.app.main) if node.type == "dataframe")
        return {button.key.removeprefix("download_"): in_microseconds(table) for table, button in pairs}

    @property
    def metrics(self):
        return {metric.label: metric.value for metric in self.app.metric}

    @property
    def cards(self):
        """The figure and the line of each card on the Overview, by its name."""
        blocks = {node.key: node for node in self.app.main if (getattr(node, "key", None) or "").startswith("card_")}
        return {
            key.removeprefix("card_"): (card.markdown[0].value.strip("*"), " ".join(text.value for text in card.text))
            for key, card in blocks.items()
        }

    @property
    def helps(self):
        return "\n".join(each.help or "" for each in (*self.app.markdown, *self.app.metric))

    def traces(self, title):
        return {trace.get("name"): trace for trace in reversed(self.charts[title]["data"])}

    def csv(self, name):
        return pd.read_csv(io.BytesIO(self.downloads[name]()))

    def said(self, *kinds):
        return "\n".join(element.value for kind in kinds for element in getattr(self.app, kind))

    def says(self, *facts):
        """Return whether one text on the page has all the facts, in their order."""
        pattern = ".*".join(rf"(?<![\d.]){re.escape(fact)}" for fact in facts)
        return any(re.search(pattern, text.value) for text in self.app.text)


def in_microseconds(table):
    rows = table.value
    for field, column in json.loads(table.proto.columns).items():
        unit = column.get("type_config", {}).get("format", "").rpartition(" ")[2]
        if unit in ("ms", "s"):
            rows[field] *= 1e3 if unit == "ms" else 1e6
    return rows


def example(name):
    return Result.load(bundled("traces") / f"{name}.json")


def variant_of(result, variant_id):
    return next(variant for variant in result.variants if variant.id == variant_id)


def labels(figure):
    """The text beside the bars, for each panel."""
    return [[text.strip() for text in trace["text"]] for trace in figure["data"] if trace.get("mode") == "text"]


def unit_us(figure):
    """Return the microseconds in the unit that the x axis names."""
    return {"(us)": 1, "(ms)": 1e3, "(s)": 1e6}[figure["layout"]["xaxis"]["title"]["text"].split()[-1]]


def stack_heights(figure, along="x", across="y"):
    heights = {}
    for trace in figure["data"]:
        for name, value in zip(trace[along], trace[across], strict=True):
            heights[name] = heights.get(name, 0) + value
    return heights


def result_json(*variants, **fields):
    return json.dumps({"type": "result", "format": 1, "variants": variants, **fields}).encode()
