"""The Size page searches for the cheapest server of a language model, and shows an open sizing."""

import streamlit as st

from dashboard import files, library, sizing_form, sizing_view
from engine.result.sizing import Sizing

path = library.chosen_path()
found = library.open_file(path) if path and files.type_of(path) == "sizing" else None
if isinstance(found, Sizing):
    with st.expander("Change the search"):
        sizing_form.draw(found)
    sizing_view.draw(found)
else:
    st.caption(
        "This predicts each GPU, split and dtype under more and more users, and finds the cheapest server that fits "
        "and meets your limits. It needs no GPU."
    )
    sizing_form.draw(None)
