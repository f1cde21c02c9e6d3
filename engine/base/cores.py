"""This counts the processor's cores that this process may use."""

import os


def usable_cores() -> int:
    """In a container these can be few of the host's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
