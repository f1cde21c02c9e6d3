"""Jobs run a `gemmscope` command in a child process, so that no crash or GPU fault can end the dashboard."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from engine.base.errors import MachineError
from engine.cuda import require_driver
from engine.runner.runs import stored_workload
from engine.workload.schema import Workload

_GEMMSCOPE = (sys.executable, "-P", "-c", "from engine.cli import main; main()")
_PROGRESS = re.compile(r"(.+): (\d+) of (\d+)")
_KEPT_LINES = 8


def why_no_gpu() -> str | None:
    try:
        require_driver()
    except MachineError as error:
        return str(error)
    return None


@dataclass(frozen=True)
class Task:
    """A `gemmscope` command to run. Its workload, if it has one, goes to the command as a temporary file."""

    title: str
    command: str
    options: tuple[str, ...]
    out: Path
    workload: Workload | None = None


class Job:
    """A job runs on if its browser goes away, and saves its file as the command would."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.progress = ("Starting", 0, 0)
        self.started = time.monotonic()
        self.was_stopped = False
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._folder = tempfile.TemporaryDirectory(prefix="gemmscope-")
        arguments = [*task.options, "--format=csv", f"--out={task.out}"]
        if task.workload:
            file = Path(self._folder.name, "workload.yaml")
            fields = stored_workload(task.workload)
            if fields.get("tensor_parallel") == 1:  # if it is spelt out, `size` tries no other split
                del fields["tensor_parallel"]
            file.write_text(json.dumps(fields, indent=1), encoding="utf-8")
            arguments.insert(0, str(file))
        self._process = subprocess.Popen(
            [*_GEMMSCOPE, task.command, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            text=True,
            errors="replace",
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        with self._folder, self._process as process:
            assert process.stderr
            for line in filter(None, map(str.strip, process.stderr)):
                if said := _PROGRESS.fullmatch(line):
                    self.progress = said[1], int(said[2]), int(said[3])
                else:
                    self._lines.append(line)

    @property
    def is_running(self) -> bool:
        return self._listener.is_alive()

    @property
    def failure(self) -> str | None:
        """The reason why the job failed, once it has ended."""
        if not (status := self._process.returncode):
            return None
        if status < 0:
            return f"Its process was ended by a signal: {signal.strsignal(-status)}."
        errors = [line.removeprefix("error: ") for line in self._lines if line.startswith("error: ")]
        return next(reversed(errors or self._lines), f"Its process ended with status {status}.")

    def stop(self) -> None:
        """Kill the process, as a hung kernel ignores gentler signals. Files are written atomically, so none is cut."""
        self.was_stopped = True
        self._process.kill()
        self._listener.join(timeout=10)


class Jobs:
    """The server runs one job at a time for all browsers, since two on one GPU would spoil each other's times."""

    def __init__(self) -> None:
        self.last: Job | None = None
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return (job := self.last) is not None and job.is_running

    def is_writing(self, path: Path) -> bool:
        """Return whether the running job writes the file, or keeps its unfinished figures in it."""
        if (job := self.last) is None or not job.is_running:
            return False
        return path == job.task.out or path.name.startswith(f"{job.task.out.stem[:50]}.unfinished-")

    def dismiss(self, job: Job) -> None:
        with self._lock:
            if self.last is job and not job.is_running:
                self.last = None

    def start(self, task: Task) -> Job:
        with self._lock:
            if self.is_busy:
                raise MachineError("another run is under way; wait for it, or stop it")
            # The command's own refusal would ask for another --out, which a page cannot give.
            folder = next(parent for parent in task.out.absolute().parents if parent.exists())
            if not os.access(folder, os.W_OK):
                raise MachineError(f"{folder} is read-only; start the dashboard in a folder that can hold results")
            try:
                self.last = Job(task)
            except OSError as failure:
                raise MachineError(f"its process could not be started: {failure.strerror}") from None
            return self.last
