"""Several commands share these arguments and options."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


_ADDRESS = re.compile(r"auto|local|(?!-|hf:).*:.*")
_WORKLOADS = (
    "A YAML, CSV or config.json file, a model's folder, hf:org/name, a bundled workload such as bert, or a PyTorch "
    "module: model.py:build, a .pt2, timm:NAME or a saved program."
)

WorkloadName = Annotated[str, typer.Argument(help=_WORKLOADS)]
Backends = Annotated[list[str] | None, typer.Option(metavar="A,B", help="{backends}; torch for a program.")]
Fusions = Annotated[
    list[str] | None,
    typer.Option(
        metavar="A,B", help="none, framework (PyTorch's fusions on our kernels), epilogues, full; eager for a program."
    ),
]
DTypes = Annotated[list[str] | None, typer.Option(metavar="A,B", help="{dtypes}.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a workload's field; repeatable.")
]
NoError = Annotated[bool, typer.Option("--no-error", help="Skip the error pass.")]
Details = Annotated[bool, typer.Option("--details", help="Print every table and note, not one screen.")]
Style = Annotated[Format, typer.Option("--format", help="What goes to stdout.")]
ResultFile = Annotated[Path | None, typer.Option(metavar="FILE", help="The saved result; default under results/.")]


class ListingCommand(TyperCommand):
    """This command fills `{backends}` and `{dtypes}` into its help only as it shows it, since both load slowly."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        from engine.backends import offered_names
        from engine.base.weight_formats import WORKLOAD_DTYPES

        for option in self.params:
            if isinstance(option, TyperOption) and option.help:
                option.help = option.help.format(backends=", ".join(offered_names()), dtypes=", ".join(WORKLOAD_DTYPES))
        super().format_help(ctx, formatter)


class AddressCommand(ListingCommand):
    """This command reads a bare `--ray` as `--ray=local`, since Typer has no option whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pairs = zip(args, [*args[1:], ""], strict=False)
        filled = ["--ray=local" if word == "--ray" and not _ADDRESS.fullmatch(then) else word for word, then in pairs]
        return super().parse_args(ctx, filled)


def joined(repeated: list[str] | None) -> str | None:
    return ",".join(repeated) if repeated else None
