"""Read YAML or JSON into a `Document`, and write YAML. Only the structure is YAML's: scalars stay text."""

import json
import re
from contextlib import suppress
from typing import Any

import yaml
from yaml.reader import ReaderError

from engine.base.errors import InputError
from engine.base.patterns import possessive
from engine.base.values import shown
from engine.workload.document import Document
from engine.workload.json_text import is_json_object, strict_json
from engine.workload.yaml_events import Builder

_OUTLINED_FROM = 1 << 18
_TAB_INDENT = re.compile(r"^\t[ \t]*+[^\s#]", re.MULTILINE)
_SPACE_INDENT = re.compile(r"^ [ \t]*+[^\s#]", re.MULTILINE)
_TABBED_START = re.compile(r"^ *+(?:- *+)?\t" + possessive(r"[ \t]|-(?=[ \t])"), re.MULTILINE)
_LINE_START = re.compile(r"^(?=[^\n\xa0]*+\xa0)[- \xa0]*+(?:\w++:[ \xa0]++)?", re.MULTILINE)
_SYNTAX = re.compile(r"[][{}&*]")
_SURROGATE_PAIR = re.compile(r"\\\\|\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}", re.IGNORECASE)


def read_yaml(text: str, source: str) -> Document:
    document = Document(source)
    fields = parse_value(text, document)
    if not isinstance(fields, dict):
        raise InputError(f"{source}: holds no fields; a workload starts like `kind: transformer`")
    document.fields = fields
    return document


def parse_value(text: str, document: Document) -> Any:
    """Parse any YAML value, and note the lines of its parts in `document`."""
    if len(text) > _OUTLINED_FROM:
        from engine.workload.yaml_outline import outline

        with suppress(yaml.YAMLError):  # the outline is read for its limits; only the whole text can be invalid
            _built(outline(text, document.source), Document(document.source))
    try:
        return _built(text, document)
    except yaml.MarkedYAMLError as error:
        # An unclosed bracket or quote is noticed lines after the place to mend it.
        is_unclosed = any(word in str(error.context) for word in ("flow", "quoted", "simple key"))
        mark = error.context_mark if is_unclosed else error.problem_mark
        line = mark.line + 1 if mark else 1
        detail = ", ".join(part for part in (error.context, error.problem) if part)
        written = "".join(text.split("\n", line)[line - 1 : line]).strip()
        raise InputError(f"{document.source}:{line}: is not valid YAML: {detail}, at `{shown(written)}`") from None
    except ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise InputError(f"{document.source}:{line}: holds a control character; remove it") from None
    except UnicodeError:
        raise InputError(f"{document.source}: is not valid Unicode; write it in UTF-8") from None


def _built(text: str, document: Document) -> Any:
    if is_json_object(text):  # YAML has neither JavaScript's comments nor its way to write an emoji
        text = _SURROGATE_PAIR.sub(_joined_pair, strict_json(text))
    if "\xa0" in text:  # text that is copied from a web page has no-break spaces
        text = _LINE_START.sub(lambda start: start[0].replace("\xa0", " "), text)
    try:
        return Builder(text, document).build()
    except yaml.MarkedYAMLError as error:
        if not _is_at_tab(error, text):
            raise
    if (tabbed := _TAB_INDENT.search(text)) and (spaced := _SPACE_INDENT.search(text)):
        tab_line, space_line = (text.count("\n", 0, found.start()) + 1 for found in (tabbed, spaced))
        raise InputError(
            f"{document.source}:{tab_line}: is indented with a tab, and line {space_line} with spaces; use one of them"
        )
    # Two columns are what a dash takes, so a row's later fields line up whether a tab or spaces follow the indent.
    return Builder(_TABBED_START.sub(lambda start: start[0].expandtabs(2), text), document).build()


def _joined_pair(found: re.Match[str]) -> str:
    """Return the character of a surrogate pair. An escaped backslash is matched only so that it starts no pair."""
    return found[0] if len(found[0]) == 2 else str(json.loads(f'"{found[0].lower()}"'))


def _is_at_tab(error: yaml.MarkedYAMLError, text: str) -> bool:
    return "\t" in text and ("tab character" in str(error.problem) or "cannot start any token" in str(error.problem))


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote special text.

        Only double quotes keep every control character, and tell `outline` that a bracket is text.
        """
        is_plain = text.isprintable() and not _SYNTAX.search(text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def yaml_text(fields: dict[str, Any], is_table: bool = False) -> str:
    """Return YAML that `read_yaml` reads back. In a table, each innermost mapping or list takes one line."""
    flow_style = None if is_table else False
    return yaml.dump(
        fields, None, _Dumper, width=4096, default_flow_style=flow_style, sort_keys=False, allow_unicode=True
    )
