"""The dashboard's entry point, which `streamlit run dashboard/app.py` starts."""

import sys
from pathlib import Path

import streamlit as st

# Streamlit puts only this folder on the path, and in a wheel it lies inside the engine package.
if (root := str(Path(__file__).resolve().parent.parent)) not in sys.path:
    sys.path.insert(0, root)

PAGES = {
    "Overview": "What takes the time, and what would help?",
    "Layers": "Where does the time go?",
    "Kernels": "What is launched, and what does launching cost?",
    "Fusion": "What does fusion save?",
    "Precision": "What does each dtype cost?",
    "Roofline": "How near is each step to the GPU's ceilings?",
    "What if": "What if the model or the GPU were different?",
    "Size": "What does it take to serve this model?",
    "Compare": "What changed, step by step?",
    "HGEMM": "How do our kernels do against the vendor's?",
}
STYLE = """<style>
.stMainBlockContainer {padding: 2.5rem 1.75rem 3rem}
[data-testid=stSidebarHeader] {height: 3.5rem; margin-bottom: 0}
[data-testid=stSidebarHeader]::before {content: "gemmscope"; font-size: 1.25rem; font-weight: 700; padding-left: .5rem}
[data-testid=stMetricValue] {font-size: clamp(1.25rem, 2vw, 1.75rem)}
[data-testid=stMetricLabel] :is(div, p) {white-space: normal}
[data-testid=stCaptionContainer] {opacity: 0.8}
.stMain [data-testid=stPageLink-NavLink] {padding-left: 0}
.st-key-menu {gap: .6rem}
[data-trigger=ComboBox]:has([aria-label=Result], [aria-label=Workload], [aria-label="B is from"]) {min-width: 32rem}
.st-key-question [data-testid=stElementContainer]:has([data-testid=stText]) {flex: 1 1 0; min-width: 0}
.st-key-finding [data-testid=stText] * {font-size: 1.1rem; font-weight: 600}
[data-testid=stText] {overflow-wrap: anywhere}
</style>"""


def _name(title: str) -> str:
    return title.lower().replace(" ", "_")


def main() -> None:
    st.set_page_config(layout="wide", initial_sidebar_state=280)
    st.html(STYLE)
    views = [st.Page(f"views/{_name(title)}.py", title=title) for title in PAGES]
    page = st.navigation(views, position="hidden")  # its own links would drop the URL's parameters
    st.set_page_config(page_title=f"{page.title} · gemmscope")
    st.subheader(PAGES[page.title], anchor=False)

    # Only now, so that the browser has something to paint while pandas and the engine load.
    from dashboard import sidebar, url
    from dashboard.widgets import failures_explained

    url.place_notices()
    with failures_explained():
        sidebar.draw(_name(page.title), {_name(title): title for title in PAGES})
        page.run()


main()
