"""`gemmscope dashboard` runs Streamlit in this process."""

import os
from importlib import import_module

from engine.base.errors import InputError, MachineError
from engine.base.files import bundled
from engine.result.reference import open_reference, split_reference

GIVEN = "GEMMSCOPE_DASHBOARD_OPENS"
"""The variable through which the pages learn of the command's argument."""

# Imported before the address is printed, so that the first page need not wait for them.
_SLOW_IMPORTS = ("pandas", "pyarrow", "plotly.graph_objects", "engine.tools.advice.advise")


def serve(reference: str | None, port: int | None) -> None:
    if reference is not None:
        path, variant = split_reference(reference)
        if not os.path.isfile(path):  # noqa: PTH113 - Path's raises on a name too long
            raise InputError(f"{path}: is no file; give a saved result, sweep, sizing or benchmark, or a trace")
        if variant:
            open_reference(reference)
        os.environ[GIVEN] = reference
    for module in _SLOW_IMPORTS:
        import_module(module)
    from streamlit.web.cli import main

    options = [f"--server.port={port}"] if port else []
    try:
        main(["run", str(bundled("dashboard") / "app.py"), *options], prog_name="streamlit")
    except SystemExit as stop:
        if stop.code != 1:
            raise
        # Streamlit has logged why. Its status would read as a wrong kernel.
        raise MachineError("the dashboard could not be served; if its port is taken, give another --port") from None
