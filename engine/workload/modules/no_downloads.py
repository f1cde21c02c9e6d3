"""transformers fetches backbones and kernels from the Hub for some families, and runs the kernels' code on import."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import transformers


def _no_kernel(*args: Any, **kwargs: Any) -> NoReturn:
    raise FileNotFoundError("gemmscope loads no kernels from the Hub")  # which transformers takes as their absence


@contextmanager
def no_downloads() -> Iterator[None]:
    """Within this, the Hub is offline, and not even a kernel in its cache is loaded."""
    with ExitStack() as stack:
        stack.enter_context(patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
        if transformers.utils.is_kernels_available():
            # The first takes names from the second as it is imported, so it must not see the stand-in.
            for module in list(map(importlib.import_module, ("transformers.integrations.hub_kernels", "kernels"))):
                stack.enter_context(patch.object(module, "get_kernel", _no_kernel))
        yield
