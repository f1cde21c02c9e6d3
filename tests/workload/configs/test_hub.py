"""`hf:` names, through the real client and a hub of our own on the loopback."""

import hashlib
import json
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

import engine
from tests.workload.configs.tiny import TINY

FILES = {
    "/org/tiny/resolve/main/config.json": TINY["llama"],
    "/org/tiny/resolve/v2/config.json": TINY["llama"] | {"num_hidden_layers": 5},
    "/org/narrow/resolve/main/config.json": TINY["llama"],
    "/org/narrow/resolve/main/hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}},
    "/org/broken/resolve/main/config.json": TINY["llama"] | {"hidden_size": None},
}
FAILURES = {
    "gated": (401, "GatedRepo"),
    "absent": (401, "RepoNotFound"),
    "tiny": (404, "RevisionNotFound"),
    "weights": (404, "EntryNotFound"),
    "forbidden": (403, ""),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.add(self.path)
        body = json.dumps(FILES[self.path]).encode() if self.path in FILES else b""
        status, code = (200, "") if body else FAILURES.get(self.path.split("/")[2], (404, ""))
        code = "EntryNotFound" if self.path.startswith("/org/tiny/resolve/main/") and not body else code
        digest, commit = (hashlib.sha1(each).hexdigest() for each in (body, self.path.rpartition("/")[0].encode()))
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "ETag": f'"{digest}"', "Content-Length": len(body)}
        for header, value in headers.items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache", "token": False}
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **local))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_only_the_config_is_downloaded(hub):
    workload = engine.load("hf:org/tiny", batch=3)
    assert (workload.name, workload.layers, workload.batch) == ("tiny", 2, 3)
    assert hub.paths == {f"/org/tiny/resolve/main/{file}" for file in ("config.json", "hf_quant_config.json")}


def test_modelopts_file_is_downloaded_too(hub):
    assert engine.load("hf:org/narrow").dtype == "nvfp4"


def test_offline_a_file_that_was_never_asked_for_is_a_notice(hub, monkeypatch):
    huggingface_hub.hf_hub_download("org/narrow", "config.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="hf_quant_config.json.*the sizes here are wrong"):
        assert engine.load("hf:org/narrow").dtype != "nvfp4"


def test_a_yaml_names_a_revision(hub, tmp_path):
    (tmp_path / "w.yaml").write_text("config: hf:org/tiny@v2")
    assert engine.load(tmp_path / "w.yaml").layers == 5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf:org/gated", "is gated"),
        ("hf:org/absent", "no such model"),
        ("hf:org/forbidden", "no access"),
        ("hf:org/tiny@v3", "no such branch"),
        ("hf:org/weights", "has no config.json"),
        ("hf:org/broken", "hidden_size (null)"),
        ("hf:org/tiny/config.json", "must be hf:org/name"),
        ("org/tiny", "write hf:org/tiny"),
    ],
)
def test_a_wrong_name_is_bad_input(hub, name, message):
    with pytest.raises(engine.InputError) as error:
        engine.load(name)
    assert str(error.value).startswith((f"{name}: ", f"{name}:1: ")) and message in str(error.value)


def test_offline_only_the_cache_serves(hub, monkeypatch):
    online = engine.load("hf:org/tiny")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert engine.load("hf:org/tiny") == online
    with pytest.raises(engine.MachineError, match="cannot be downloaded"):
        engine.load("hf:org/tiny@v2")


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(engine.MachineError, match="install the extra hf"):
        engine.load("hf:org/tiny")
