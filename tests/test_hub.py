"""`hub.fetch_model_files` with the real client, against a mock hub server on loopback."""

import hashlib
import http.server
import json
import socket
import threading
import types

import pytest
from huggingface_hub import constants, hf_api

from jaxmtp import UserError
from jaxmtp.utils import hub, retries

NAME = "owner/model"
COMMIT = "a" * 40
FILES = (
    "config.json",
    "model.safetensors",
    "model_old/model.safetensors",
    "chat.jinja",
    "templates/tools.jinja",
    "templates/old/tools.jinja",
)


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Each file's content is its name. `server.failures` lists the first responses' statuses."""

    def do_GET(self):
        self.server.request_count += 1
        status = self.server.failures.pop(0) if self.server.failures else 200
        if status == "stall":
            self.rfile.read()  # Returns when the client times out and disconnects.
        if status in ("disconnect", "stall"):
            return
        if "/resolve/" in self.path:
            body = self.path.split(f"{COMMIT}/")[1]
        elif "/tree/" in self.path:
            body = json.dumps(
                [{"type": "file", "path": f, "size": len(f), "oid": f} for f in FILES]
            )
        else:
            body = json.dumps({"id": NAME, "sha": COMMIT})
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body.encode()).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.failures = []
    server.request_count = 0
    server.delays = []
    server.warnings = []
    endpoint = f"http://127.0.0.1:{server.server_port}"
    overrides = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in overrides.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(retries, "time", types.SimpleNamespace(sleep=server.delays.append))
    for module in (hub, retries):
        monkeypatch.setattr(module.logger, "warning", server.warnings.append)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def list_files(directory):
    return {name for name in FILES if (directory / name).exists()}


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["model*.safetensors", "*.jinja"], {"model.safetensors", "chat.jinja"}),
        (["model*.safetensors", "templates/*"], {"model.safetensors", "templates/tools.jinja"}),
        (["*.jinja", "templates/*.jinja"], {"chat.jinja", "templates/tools.jinja"}),
    ],
)
def test_fetch_matches_in_a_subdirectory_only_if_a_pattern_names_it(server, patterns, expected):
    assert list_files(hub.fetch_model_files(NAME, patterns)) == expected


def test_fetch_accepts_a_timeout_that_epoll_cannot_represent(server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert (hub.fetch_model_files(NAME, ["config.json"]) / "config.json").exists()


def test_fetch_retries_transient_errors_and_logs_each(server, monkeypatch):
    monkeypatch.setattr(hub, "_REQUEST_TIMEOUT_SECONDS", 0.3)
    server.failures = [429, 500, "disconnect", "stall", 200, 503]
    assert (
        hub.fetch_model_files(NAME, ["config.json"]) / "config.json"
    ).read_text() == "config.json"
    assert len(server.warnings) == len(server.delays) >= 5
    assert all(NAME in warning and "Retrying" in warning for warning in server.warnings)


def test_fetch_stops_retrying_after_a_minute(server):
    server.failures = [503] * 100
    with pytest.raises(UserError, match="503"):
        hub.fetch_model_files(NAME, ["config.json"])
    assert sum(server.delays) == 60


@pytest.mark.parametrize("status", [401, 403, 404])
def test_fetch_does_not_retry_client_errors(server, status):
    server.failures = [status]
    with pytest.raises(UserError, match=f"(?s){NAME}.*{status}"):
        hub.fetch_model_files(NAME, ["config.json"])
    assert (server.request_count, server.delays) == (1, [])


def test_fetch_fails_within_seconds_without_a_network(server, monkeypatch):
    def fail_resolution(*_, **__):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    monkeypatch.setattr(socket, "getaddrinfo", fail_resolution)
    with pytest.raises(UserError, match=r"not a local path.*name resolution"):
        hub.fetch_model_files(NAME, ["config.json"])
    assert sum(server.delays) == 3


@pytest.mark.parametrize("has_file_listing", [True, False])
def test_fetch_uses_the_cache_only_for_files_that_it_has(server, has_file_listing):
    directory = hub.fetch_model_files(NAME, ["config.json"])
    if not has_file_listing:  # As in a cache that transformers filled.
        (directory.parent.parent / "trees").rmtree(missing_ok=True)
    server.failures = [503, 503]
    assert hub.fetch_model_files(NAME, ["config.json"]) == directory
    assert not server.delays
    assert "model.safetensors" in list_files(hub.fetch_model_files(NAME, ["model*.safetensors"]))
    assert len(server.delays) == 1
