"""Make users' names safe to print, to tell apart and to name a file after."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence


def printable(text: str) -> str:
    """Return the text on one line, and with nothing that a terminal would obey."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


class UniqueNames:
    """This hands out names, adding `~2`, `~3` and so on to one that is taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._uses = set(taken), Counter[str]()

    def of(self, wanted: str, suffixes: Sequence[str] = ("",)) -> str:
        """The name that is returned is taken with all the suffixes."""
        name = wanted
        while not self._taken.isdisjoint(names := [name + suffix for suffix in suffixes]):
            self._uses[wanted] += 1
            name = f"{wanted}~{self._uses[wanted] + 1}"
        self._taken.update(names)
        return name


def told_apart(wanted_names: Iterable[str], suffixes: Sequence[str] = ("",)) -> Iterator[str]:
    names = UniqueNames()
    return (names.of(wanted, suffixes) for wanted in wanted_names)


def first_of(names: Sequence[str], most: int = 1) -> str:
    """List the first few names, and count the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def file_stem(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name).strip("-")[:40] or "workload"
