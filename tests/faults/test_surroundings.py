"""A home that cannot be written, and other runs at the same time."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import engine
from engine.files import home, write_atomically
from engine.gpu.cupy_cache import spare_unwritable_cache
from tests.faults.child import finish, start

QUICK = ("run", "mlp", "--device", "h100", "--no-error")


def test_a_run_needs_no_home(tmp_path):
    nowhere = {"HOME": os.devnull, "XDG_DATA_HOME": "", "XDG_CACHE_HOME": ""}  # which not even root can write under
    assert finish(start(tmp_path, *QUICK, "--out", "r.json", **nowhere))[0] == 0
    assert len(engine.Result.load(tmp_path / "r.json").variants) == 5


def test_a_user_without_a_home_gets_no_folder_elsewhere(monkeypatch):
    monkeypatch.setattr("os.path.expanduser", lambda path: path)
    with pytest.raises(NotADirectoryError):
        write_atomically(home() / ".cache" / "file", b"")


@pytest.mark.parametrize("fault", [None, "read-only", "full"])
def test_cupy_keeps_its_kernels_in_memory_only_if_it_must(tmp_path, monkeypatch, fault):
    variables = {"HOME": os.devnull if fault == "read-only" else str(tmp_path)}
    monkeypatch.setattr(os, "environ", variables)
    if fault == "full":
        monkeypatch.setattr("engine.gpu.cupy_cache._ROOM_BYTES", 1 << 60)
    spare_unwritable_cache()
    assert variables.get("CUPY_CACHE_IN_MEMORY") == (fault and "1")
    assert os.path.isdir(variables.get("CUPY_CACHE_DIR", tmp_path / ".cupy" / "kernel_cache"))  # noqa: PTH112


def test_runs_at_once_each_save_their_own(tmp_path):
    processes = [start(tmp_path, *QUICK, "--set", f"batch={batch}") for batch in (1, 2, 3)]
    assert [finish(process)[0] for process in processes] == [0, 0, 0]
    assert sorted(engine.Result.load(path).workload["batch"] for path in (tmp_path / "results").iterdir()) == [1, 2, 3]


def test_writers_of_one_file_never_mix(tmp_path):
    path, contents = tmp_path / "new" / "file", [bytes([byte]) * (100_000 + byte) for byte in range(4)]

    def write_and_read(content):
        write_atomically(path, content)
        return path.read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, 10 * contents)) <= set(contents)
    assert list(path.parent.iterdir()) == [path]


def test_a_private_file_stays_private(tmp_path):
    (path := tmp_path / "r.json").touch(0o600)
    write_atomically(path, b"new")
    assert (stat.S_IMODE(path.stat().st_mode), path.read_bytes()) == (0o600, b"new")
