import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from engine.files import bundled


def listening_addresses(port):
    """As the kernel has them, in hexadecimal."""
    tables = [path for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
    sockets = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {
        local.split(":")[0] for _, local, _, state, *_ in sockets if state == "0A" and local.endswith(f":{port:04X}")
    }


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's socket table from /proc")
def test_started_from_any_folder_it_listens_on_loopback_only(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "streamlit", "run", bundled("dashboard") / "app.py", f"--server.port={port}"]
    environment = {"HOME": str(tmp_path), "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(line for line in server.stdout if "URL" in line)
            addresses = listening_addresses(port)
        finally:
            server.kill()
    assert addresses == {"0100007F"}
    # Streamlit prints this form only on the path that does not look up the machine's other addresses.
    assert url.strip() == f"URL: http://127.0.0.1:{port}"


def test_it_sends_no_usage_statistics_and_asks_for_no_email():
    config = tomllib.loads((bundled("dashboard") / ".streamlit" / "config.toml").read_text())
    assert config["browser"]["gatherUsageStats"] is False
    assert config["server"]["headless"] is True
