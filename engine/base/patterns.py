"""A part of the regular expressions that scan large files."""


def possessive(pattern: str, repeat: str = "*") -> str:
    """Return a repeat of the pattern that never gives back what it has matched, and so needs no memory.

    Before 3.11.5, as in Debian 12, Python goes on from wherever the last, failed repetition stopped (CPython's
    gh-100061). A final alternative that cannot match takes it back to where that repetition began.
    """
    return f"(?:{pattern}|(?!)){repeat}+"
