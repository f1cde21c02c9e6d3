"""Whatever a file holds, a reader gives a result or a one-line error."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import engine
from engine.workload.document import Document
from engine.workload.json_text import strict_json
from engine.workload.yaml_file import parse_value, yaml_text
from tests.workload.readers import READERS

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)

PIECES = [*"[]{}:,;=-&*!?|>'\"#%@\\/. \n\t\r019aeé~\0\x1b\x85\xa0\u2028\ufeff٣²", "//", "/*", "<<: ", "&a ", "*a",
          "---\n", "null", "1e999", "9" * 5000, "\\ud800", "rope_theta", "\n  - "]  # fmt: skip
EDITS = st.lists(st.tuples(st.integers(0, 1200), st.integers(0, 8), st.sampled_from(PIECES)), min_size=1, max_size=3)
TEXTS = st.text('ab"\\/*#,:]}T\n é😀', max_size=8)


def nests(leaves, keys):
    return st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=8)


@pytest.mark.parametrize("name", READERS)
@seeded
@given(edits=EDITS)
def test_a_damaged_file_is_read_or_refused_clearly(tmp_path_factory, name, edits):
    reader = READERS[name]
    text = reader.text()[:1200]
    for place, length, piece in edits:
        start = place % (len(text) + 1)
        text = text[:start] + piece + text[start + length :]
    path = tmp_path_factory.getbasetemp() / f"damaged{reader.suffix}"
    path.write_text(text)
    try:
        assert reader.read(path)
    except engine.InputError as error:
        assert name == "set" or str(error).startswith(str(path))
        assert str(error).isprintable() and len(str(error)) < 1000


@seeded
@given(nests(st.none() | st.booleans() | st.integers() | TEXTS, TEXTS), st.sampled_from([None, 1]))
def test_strict_json_is_left_as_it_is(value, indent):
    text = json.dumps(value, indent=indent, separators=(",", ":"))
    assert strict_json(text) == text


@seeded
@given(nests(TEXTS | st.sampled_from(["null", "1", "024", "a\tb", "a\xa0"]), st.sampled_from("abc")), st.booleans())
def test_what_is_written_as_yaml_is_read_back(value, is_table):
    assert parse_value(yaml_text({"a": value}, is_table), Document("")) == {"a": value}
