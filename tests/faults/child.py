"""The real command in a process of its own, after any lines that arrange a fault."""

import os
import subprocess
import sys

from tests.helpers import ROOT


def start(folder, *arguments, before="", **variables):
    program = f"{before}\nfrom engine.cli import main; main()"
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {name: value for name, value in (os.environ | {"PYTHONPATH": path} | variables).items() if value}
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    """Its exit status, stdout and stderr."""
    with process:
        try:
            out, err = process.communicate(timeout=200)
        finally:
            process.kill()
    return process.returncode, out, err
