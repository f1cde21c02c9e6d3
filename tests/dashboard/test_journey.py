"""A newcomer's visit, in Chromium."""

import csv
import json
import os
import re
from urllib.parse import parse_qs, urlparse

import pytest
from playwright.sync_api import expect

from benchmarks import browser
from tests.dashboard.test_what_if import CONFIG

NAME = "=<img src=/planted>![x](/planted)"
TITLES = {
    "Layers": "Timeline, measured",
    "Kernels": "Kernels per layer, measured",
    "Fusion": "Rule by rule, against PyTorch's fusions, measured alone",
    "Precision": "Speed against error, measured",
    "Roofline": "Steps that multiply matrices, measured",
    "Compare": "B against A, measured",
    "HGEMM": "The ladder, measured",
}

pytestmark = pytest.mark.skipif(
    not (browser.find_chromium() or os.environ.get("GEMMSCOPE_CHROMIUM")), reason="needs Chromium on the PATH"
)


def shows(page, text):
    expect(page.get_by_text(text).first).to_be_visible(timeout=120_000)


def upload(page, name, content):
    with browser.redrawn(page):
        file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
        page.locator("input[type=file]").set_input_files(file)


def place(page):
    url = urlparse(page.url)
    return url.path, *parse_qs(url.query)["result"]


def answers_fit_the_window(page):
    page.set_viewport_size({"width": 1440, "height": 900})
    expect(page.locator(".st-key-card_advice").get_by_test_id("stText")).to_be_visible(timeout=120_000)
    for card in ("time", "kernels", "fusion", "error", "advice"):
        expect(page.locator(f".st-key-card_{card}")).to_be_in_viewport(ratio=1)


def test_from_the_example_to_ones_own_model(tmp_path):
    with browser.served(browser.GEMMSCOPE, tmp_path) as url, browser.laptop() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        browser.visit(page, url)
        answers_fit_the_window(page)
        assert place(page) == ("/", "bert (example)")
        for title, chart in TITLES.items():
            browser.turn_to(page, title)
            shows(page, chart)

        browser.choose(page, "Result", "gpt2 (example)")
        browser.turn_to(page, "Layers")
        assert place(page) == ("/layers", "gpt2 (example)")
        browser.visit(page, page.url)
        shows(page, "gpt2, measured on")
        shows(page, "Timeline, measured")

        upload(page, "broken.json", b'{"type": "result", "for')
        shows(page, "broken.json:1: is not a result file, or is cut short")

        upload(page, "config.json", json.dumps(CONFIG).encode())
        time = page.get_by_test_id("stMetricValue").first
        before = time.inner_text()
        browser.enter(page, "Batch", "64")
        expect(time).not_to_have_text(before)
        after = time.inner_text()
        browser.turn_to(page, "Compare")
        browser.turn_to(page, "What if")
        browser.visit(page, page.url)
        expect(time).to_have_text(after)
        browser.enter(page, "Batch", "2")
        with browser.redrawn(page):
            page.go_back()
        expect(time).to_have_text(after)
        assert place(page) == ("/what_if", "gpt2 (example)")
        browser.enter(page, "Values", "1,2,4")
        page.get_by_role("button", name="Predict sweep").click()
        shows(page, "Throughput, predicted")

        upload(page, "shapes.csv", f"name,m,n,k\n{NAME},64,64,64\n".encode())
        shows(page, "shapes, predicted for h100")
        page.get_by_role("button", name="Save and open").click()
        shows(page, f"Slowest layer: {NAME}")
        answers_fit_the_window(page)
        expect(page).to_have_url(re.compile(r"/\?result=shapes\.json"))
        browser.turn_to(page, "Layers")
        area = page.locator(".treemap .slice").last
        area.hover(force=True)
        expect(page.locator(".hoverlayer").first).to_contain_text(NAME)
        with page.expect_download() as download:
            page.locator(".st-key-download_steps").get_by_role("button").click()
        (row,) = csv.DictReader(download.value.path().read_text(encoding="utf-8-sig").splitlines())
        assert (row["step"], row["source"]) == (f"'{NAME}", "predicted")

        assert not page.get_by_test_id("stException").count()
        assert [each for each in requests if "planted" in each or not each.startswith((url, "blob:", "data:"))] == []
