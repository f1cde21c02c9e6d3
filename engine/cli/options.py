"""The arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


_WORKLOADS = "A YAML, CSV or config.json file, a model's folder, hf:org/name, or a bundled workload such as bert."

WorkloadName = Annotated[str, typer.Argument(help=_WORKLOADS)]
Backends = Annotated[list[str] | None, typer.Option(metavar="A,B", help="cublas, cublaslt, hgemm, best.")]
Fusions = Annotated[list[str] | None, typer.Option(metavar="A,B", help="none, framework, epilogues, full.")]
DTypes = Annotated[list[str] | None, typer.Option(metavar="A,B", help="fp32, tf32, fp16, bf16, fp8, fp8_row.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a workload's field; repeatable.")
]
Style = Annotated[Format, typer.Option("--format", help="What goes to stdout.")]
ResultFile = Annotated[Path | None, typer.Option(metavar="FILE", help="The saved result; default under results/.")]


def joined(repeated: list[str] | None) -> str | None:
    return ",".join(repeated) if repeated else None
