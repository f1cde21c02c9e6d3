"""`python -m benchmarks.dashboard [RESULT]` times the dashboard in Chromium.

Each time runs from the request or the click until the script has ended and every chart is drawn, on a new server.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import browser
from engine.base.files import bundled

PAGES = ("Layers", "Kernels", "Fusion", "Precision", "Roofline", "What if", "Size", "Compare", "HGEMM", "Overview")
FIRSTS = {"first paint": "h3", "first figure": ".st-key-figure_time", "first chart": ".gtitle"}


def report(name: str, start: float) -> None:
    print(f"{name:<44}{time.perf_counter() - start:6.2f} s", flush=True)


@contextmanager
def timed(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    report(name, start)


def first_request(name: str, command: tuple[str, ...], folder: Path) -> None:
    with browser.served(command, folder) as url, browser.laptop() as page:
        start = time.perf_counter()
        page.goto(url, wait_until="commit")
        for what, selector in FIRSTS.items():
            page.wait_for_function("selector => document.querySelector(selector)", arg=selector)
            report(f"{name}: {what}", start)


def clicks(result: Path, folder: Path) -> None:
    with browser.served((*browser.GEMMSCOPE, str(result)), folder) as url, browser.laptop() as page:
        with timed(f"opening {result.name}"):
            browser.visit(page, url)
        for visit in ("first", "second"):
            for title in PAGES:
                with timed(f"{title}, {visit} visit"):
                    browser.turn_to(page, title)
        browser.turn_to(page, "What if")
        for workload in ("llama3-8b-prefill", "llama3-8b-decode"):
            browser.choose(page, "Workload", workload)
            for field, value in (("Batch", "3"), ("Batch", "24"), ("Seq length", "4096")):
                with timed(f"{workload}: {field.lower()} {value}"):
                    browser.enter(page, field, value)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        if not sys.argv[1:]:
            first_request("gemmscope dashboard", browser.GEMMSCOPE, Path(empty))
            first_request("streamlit run", browser.STREAMLIT, Path(empty))
        clicks(
            Path(sys.argv[1]).resolve() if sys.argv[1:] else bundled("traces") / "llama3-8b-decode.json", Path(empty)
        )
