"""Widgets that keep their choice in the URL, and links that carry the choices to another page.

Draw every choice with `select`, `several`, `toggle`, `integer`, `span` or `text`. The `key` is the parameter's name and
the widget's key. It is shared by all pages, so two widgets have the same key only if they mean the same. Other keywords
go to Streamlit's widget, and `resets` names the parameters that a change makes meaningless. Link to a page with `link`,
never with `st.page_link`, which drops the parameters.

    view = url.select("Layers", "view", {"folded": "Repeats folded", "all": "Every layer"}, width=260)
    url.link("fusion", "Fusion", variant=best.id)

The URL is the only copy of a choice, so a reload, a shared link and the Back button all give the same page. It is
written only when the user acts. A parameter is untrusted: one that the widget does not offer gets a notice, and the
default takes its place. No parameter may start a job or change a file.

Streamlit's `bind="query-params"` is not used, since it drops a bad value in silence, drops a page's parameters on
leaving it, and writes an option's label in place of its name.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import streamlit as st

Value = TypeVar("Value")

_NOTICES, _SEEN = "url_notices", "url_seen"
_MOST_SHOWN = 200


def place_notices() -> None:
    """Mark the place on the page where notices about the link go."""
    st.session_state[_NOTICES] = st.container()


def read(key: str, parse: Callable[[str], Value], default: Value) -> Value:
    """Return a parameter's value. `parse` refuses one with a ValueError or a LookupError.

    A value gets no notice if the session has met it before, as with a variant that only some pages offer.
    """
    if (given := st.query_params.get(key)) is None:
        return default
    seen = st.session_state.setdefault(_SEEN, set())
    is_new = (key, given) not in seen
    seen.add((key, given))
    try:
        return parse(given)
    except (ValueError, LookupError):
        if is_new:
            with st.session_state[_NOTICES]:
                st.warning(f"The link's `{key}` is not available here, so the default is shown.")
                st.text(f"{key}={given[:_MOST_SHOWN]}")
        return default


def choices(**changes: str | None) -> dict[str, str]:
    """Return the URL's parameters with some changed. None removes one."""
    return {key: value for key, value in (st.query_params.to_dict() | changes).items() if value is not None}


def write(**changes: str | None) -> None:
    """Change parameters in one step of the browser's history. Call it from a callback, or rerun after it."""
    st.query_params.from_dict(choices(**changes))


def link(page: str, label: str, icon: str | None = ":material/arrow_forward:", **changes: str | None) -> None:
    """Link to a page, such as `what_if`, with the present choices and any changes. The label is Markdown."""
    st.page_link(f"views/{page}.py", label=label, icon=icon, icon_position="right", query_params=choices(**changes))


def go(page: str, **changes: str | None) -> None:
    """Open a page now, as its `link` would."""
    st.switch_page(f"views/{page}.py", query_params=choices(**changes))


def _bound(
    key: str,
    parse: Callable[[str], Value],
    default: Value,
    resets: Collection[str],
    show: Callable[[Any], str | None] = str,
) -> dict[str, Any]:
    """Give a widget the URL's value, and return the keywords with which it writes the next one."""

    def remember() -> None:
        value = st.session_state[key]
        write(**dict.fromkeys(resets) | {key: None if value is None else show(value)})

    st.session_state[key] = read(key, parse, default)
    return {"key": key, "on_change": remember}


def select(
    label: str,
    key: str,
    options: Iterable[str] | Mapping[str, str],
    default: str | None = None,
    resets: Collection[str] = (),
    **keywords: Any,
) -> str:
    """Draw a select box of at least one name, or of names with their labels. The default is the first unless given."""
    labels = dict(options) if isinstance(options, Mapping) else {name: name for name in options}
    names = list(labels)
    start = default if default in labels else names[0]
    bound = _bound(key, lambda given: names[names.index(given)], start, resets)
    chosen: str = st.selectbox(label, names, format_func=lambda name: labels.get(name, name), **bound, **keywords)
    return chosen


def several(label: str, key: str, options: Sequence[str], default: Iterable[str], **keywords: Any) -> list[str]:
    """Draw a box for any number of names, which the URL joins by commas. Defaults that are no options are left out."""

    def parse(given: str) -> list[str]:
        return [options[options.index(name)] for name in dict.fromkeys(given.split(",")) if name]

    bound = _bound(key, parse, [name for name in default if name in options], (), ",".join)
    chosen: list[str] = st.multiselect(label, options, **bound, **keywords)
    return chosen


def toggle(label: str, key: str, default: bool = False, resets: Collection[str] = (), **keywords: Any) -> bool:
    bound = _bound(key, {"true": True, "false": False}.__getitem__, default, resets, lambda on: str(on).lower())
    return st.toggle(label, **bound, **keywords)


def integer(label: str, key: str, default: int, least: int, most: int, **keywords: Any) -> int:
    def parse(given: str) -> int:
        if not least <= (value := int(given)) <= most:
            raise ValueError(given)
        return value

    value: int = st.number_input(label, least, most, **_bound(key, parse, default, ()), **keywords)
    return value


def span(
    label: str, key: str, default: tuple[float, float], least: float, most: float, **keywords: Any
) -> tuple[float, float]:
    """Draw a slider with two ends, which the URL holds as `START:END`."""

    def parse(given: str) -> tuple[float, float]:
        start, end = map(float, given.split(":"))
        if not least <= start <= end <= most:
            raise ValueError(given)
        return start, end

    bound = _bound(key, parse, default, (), lambda ends: "{:g}:{:g}".format(*ends))
    ends: tuple[float, float] = st.slider(label, least, most, **bound, **keywords)
    return ends


def text(label: str, key: str, default: str = "", is_optional: bool = False, **keywords: Any) -> str:
    """Draw a text box. Its caller checks the text, as it would if the user had typed it.

    A box that is cleared goes back to its default, unless it `is_optional`.
    """
    bound = _bound(key, str, default, (), lambda typed: typed if typed or is_optional else None)
    typed: str = st.text_input(label, **bound, **keywords)
    return typed
