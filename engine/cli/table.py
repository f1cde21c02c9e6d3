"""One table in the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

Row = Sequence[str]


def number(value: float | None, form: str = ",.1f") -> str:
    return "-" if value is None else format(value, form)


def print_table(
    console: Console,
    title: str,
    headers: Row,
    rows: Sequence[Row],
    text_columns: int,
    dispensable: Row = (),
    unshown: int = 0,
) -> None:
    """`dispensable` are the columns that a narrow terminal loses, in order."""
    widths = {header: max(map(len, column)) + 2 for header, *column in zip(headers, headers, *rows, strict=True)}
    dropped = []
    for header in (header for header in dispensable if header in widths):
        if sum(widths.values()) > console.width:
            dropped.append(header)
            del widths[header]
    shown = [index for index, header in enumerate(headers) if header in widths]

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0))
    for index in shown:
        is_text = index < text_columns
        table.add_column(headers[index], justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text)
    for row in rows:
        table.add_row(*(row[index] for index in shown))
    console.print(title, style="bold")
    console.print(table)
    if unshown:
        console.print(f"{unshown:,} smaller rows are in the saved result.")
    if dropped:
        console.print(f"A wider terminal adds {', '.join(dropped)}.", style="dim")
    console.print()
