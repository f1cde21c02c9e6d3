"""YAML into a `Document`. Only the structure is YAML's: scalars stay text, and no tag builds an object."""

import io
import warnings
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from engine.errors import InputError, first_line
from engine.workload.document import Document
from engine.workload.fields import FieldPath
from engine.workload.values import keyword

MAX_DEPTH = 16
MAX_ALIAS_VALUES = 100_000


def read_yaml(text: str, source: str) -> Document:
    document = Document(source)
    fields = parse_value(text, document)
    if not isinstance(fields, dict):
        raise InputError(f"{source}: holds no fields; a workload starts like `kind: transformer`")
    document.fields = fields
    return document


def parse_value(text: str, document: Document) -> Any:
    """Any YAML value. The lines of its parts are noted in `document`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            root = YAML(typ="safe", pure=True).compose(text)
    except MarkedYAMLError as error:
        # An unclosed bracket is noticed lines after the place to mend it.
        mark = error.context_mark if "flow" in str(error.context) and error.context_mark else error.problem_mark
        problem = "a tab cannot indent or separate; use spaces" if "'\\t'" in str(error.problem) else error.problem
        detail = ", ".join(part for part in (error.context, problem) if part)
        raise InputError(f"{document.source}:{mark.line + 1}: is not valid YAML: {detail}") from None
    except (YAMLError, AssertionError, ValueError) as error:  # ruamel asserts on a bad %YAML directive
        raise InputError(f"{document.source}: is not valid YAML: {first_line(error)}") from None
    except RecursionError:
        raise InputError(f"{document.source}: nests deeper than {MAX_DEPTH} levels") from None
    return None if root is None else _Converter(document, len(text) + MAX_ALIAS_VALUES).convert(root, ())


class _Converter:
    def __init__(self, document: Document, max_values: int) -> None:
        self._document = document
        self._values_left = max_values

    def convert(self, node: Node, path: FieldPath, depth: int = 0) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise InputError(f"{self._document.source}: its aliases expand to over {MAX_ALIAS_VALUES:,} values")
        if depth > MAX_DEPTH:
            raise InputError(f"{self._document.source}: nests deeper than {MAX_DEPTH} levels")
        if isinstance(node, ScalarNode):
            return "" if str(node.tag).endswith(":null") else node.value
        if isinstance(node, MappingNode):
            return self._mapping(node, path, depth + 1)
        for index, item in enumerate(node.value):
            self._document.lines[(*path, index)] = item.start_mark.line + 1
        return [self.convert(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]

    def _mapping(self, node: MappingNode, path: FieldPath, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = keyword(key_node.value) if isinstance(key_node, ScalarNode) else "?"
            self._document.lines[(*path, key)] = key_node.start_mark.line + 1
            if key in own:
                raise self._document.error((*path, key), "is given twice; remove one")
            value = self.convert(value_node, (*path, key), depth)
            if key != "<<":
                own[key] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise self._document.error((*path, key), "must name a mapping to merge, as in `<<: *base`")
                merged = base | merged
        return merged | own


def yaml_text(fields: dict[str, Any], is_table: bool = False) -> str:
    """That `read_yaml` reads back. In a table, each innermost mapping or list takes one line."""
    writer, text = YAML(), io.StringIO()
    writer.width, writer.default_flow_style = (4096, None) if is_table else (120, False)
    writer.dump(fields, text)
    return text.getvalue()
