import re

from engine.base.patterns import possessive
from tests.helpers import ROOT


def test_a_repeat_ends_after_its_last_whole_match_and_keeps_it():
    assert re.match(possessive("ab?c"), "acabca").end() == 5
    assert re.match(possessive("ab?c", "{2}"), "acab") is None
    assert re.match(possessive("a|b") + "b", "ab") is None


def test_no_group_is_repeated_possessively_without_it():
    """Such a pattern passes every other test, unless Python is older than 3.11.5."""
    repeat = re.compile(r"(?<!\\)\)(?:[*+?]|\{+[\w,]+\}+)\+")
    sources = (path for path in (ROOT / "engine").rglob("*.py") if path.name != "patterns.py")
    assert [path.name for path in sources if repeat.search(path.read_text())] == []
