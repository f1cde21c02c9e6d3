"""`streamlit run dashboard/app.py`"""

import sys
from pathlib import Path

import streamlit as st

# Streamlit puts only this folder on the path, and in a wheel it lies inside the engine package.
if (root := str(Path(__file__).resolve().parent.parent)) not in sys.path:
    sys.path.insert(0, root)

from dashboard.library import choose_result

PAGES = ("Overview", "Layers", "Kernels", "Fusion", "Precision")

st.set_page_config(page_title="gemmscope", layout="wide", initial_sidebar_state="expanded")
st.html("<style>.stMainBlockContainer {padding: 3rem 1.75rem}</style>")
page = st.navigation([st.Page(f"views/{title.lower()}.py", title=title) for title in PAGES])
st.header(page.title, anchor=False)
if choose_result():
    page.run()
