"""Which reader a file's content calls for. A reader is imported only when a file needs it."""

import io
import re
from collections.abc import Iterable

from engine.workload.csv_file import is_table, read_csv
from engine.workload.document import Document
from engine.workload.log_lines import has_log_line, is_log_file, log_lines
from engine.workload.sources import MAX_FILE_MIB, Source

_TELLING_CHARACTERS = 1 << 20
_YAML_KEY = re.compile(
    r"""(?:^|[{,])[ \t]*+["' ]*+(?:kind|config|weights|gemms)["' \t]*+:""", re.MULTILINE | re.IGNORECASE
)
_TUNABLEOP = re.compile(r"""^[ \t"',;|]*+(?:Validator[ \t"',;|]+[A-Z]+_[A-Z]|\w{1,40}(?i:TunableOp_))""", re.MULTILINE)


def read_log_file(source: Source) -> Document | None:
    """None if it is no log. A log is never held whole, so this comes before the file's text is read."""
    return _read_log(log_lines(source.path), source) if is_log_file(source.path, MAX_FILE_MIB) else None


def read_document(text: str, source: Source) -> Document:
    """Where the content tells nothing, the suffix chooses the reader whose error will help most."""
    suffix = source.path.suffix.lower()
    if has_log_line(text):
        return _read_log(io.StringIO(text), source)
    is_csv = suffix in (".csv", ".tsv")
    if is_csv or not _YAML_KEY.search(text, 0, _TELLING_CHARACTERS):
        if is_table(text):
            return read_csv(text, source.label)
        if _TUNABLEOP.search(text, 0, _TELLING_CHARACTERS):
            from engine.workload.tunableop_file import read_tunableop

            return read_tunableop(text, source.label)
        if is_csv:
            return read_csv(text, source.label)
        if suffix == ".log":
            return _read_log((), source)
    from engine.workload.yaml_file import read_yaml

    return read_yaml(text, source.label)


def _read_log(lines: Iterable[str], source: Source) -> Document:
    from engine.workload.cublaslt_log import read_log

    return read_log(lines, source.label)
