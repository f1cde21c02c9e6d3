"""Make JSON strict, after people have edited it. Every line keeps its number."""

import re

from engine.base.patterns import possessive

STRING = '"' + possessive(r'[^"\\\n]++|\\.') + '"?+'
_COMMENT = r"(?://|\#)[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)"
GAP = possessive(rf"\s++|{_COMMENT}")
"""The pattern of what may stand between two tokens."""

_THOUSANDS, _UNDERSCORED = possessive(r",\d{3}", "+"), possessive(r"_\d++", "+")
_LAX_NUMBER = rf"(?:[1-9]\d{{0,2}}{_THOUSANDS}(?:\.\d++)?|\d++,\d++|0\d++|\d++{_UNDERSCORED})(?![\w.])"
_LAX_WORD = rf"(?:True|TRUE|False|FALSE|None|NULL)(?={GAP}[],}}])"
# YAML's own text, which a file that starts as JSON may go on to hold.
_YAML_TEXT = r"""'[^'\n]*+'|(?!(?:true|false|null)\b)[^\W\d][\w.-]*+[/\#][^\s,\]}]*+"""
_STRICT = rf"""{STRING}|[^"/\#,:]++|/(?![/*])|,(?!{GAP}[]}}])(?:\s*+(?:{_YAML_TEXT}))?
    |:(?!\s*+(?:{_LAX_NUMBER}|{_LAX_WORD}))(?:\s*+(?:{_YAML_TEXT}))?"""
# Each match first passes over all that is strict, so that the cost is one call for each mend.
_MEND = re.compile(
    rf"""{possessive(_STRICT)}
    (?:(?P<comment>{_COMMENT})|(?P<comma>,)|:\s*+(?:(?P<number>{_LAX_NUMBER})|(?P<word>{_LAX_WORD}))|\Z)""",
    re.VERBOSE,
)
_OBJECT = re.compile(rf'{GAP}\{{{GAP}"')


def is_json_object(text: str) -> bool:
    return bool(_OBJECT.match(text))


def strict_json(text: str) -> str:
    """Mend comments, trailing commas and Python's `True`. A number such as 4,096 is quoted, for `values.py` to read."""
    return _MEND.sub(_mended, text)


def _mended(match: re.Match[str]) -> str:
    if not (kind := match.lastgroup):
        return match[0]
    before, found = match.string[match.start() : match.start(kind)], match[kind]
    if kind == "number":
        return f'{before}"{found}"'
    if kind == "word":
        return before + found.lower().replace("none", "null")
    return before + (" " * len(found) if "\n" not in found else "\n" * found.count("\n"))
