"""How long work tells its caller where it is."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the activity, the units done and the units in all."""


def silent(activity: str, done: int, total: int) -> None:
    """The `Progress` of a caller that does not listen."""
