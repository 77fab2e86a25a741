"""`prepare` retries through an outage of the server that hosts its corpus."""

import http.server
import json
import threading
import types

import pytest

from jaxmtp import UserError
from jaxmtp.data import prepare
from jaxmtp.utils import retries
from tests.data_helpers import format_documents, prepare_store

TEXTS = [f"document {index} " * 20 for index in range(200)]
CONTENTS = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


@pytest.fixture
def clock(monkeypatch):
    """Simulated seconds, which only the retries' sleeps advance."""
    state = types.SimpleNamespace(seconds=0)

    def sleep(seconds):
        state.seconds += seconds

    monkeypatch.setattr(retries, "time", types.SimpleNamespace(sleep=sleep))
    # From 2027.1, fsspec also retries each read, with real sleeps.
    monkeypatch.setattr("fsspec.implementations.http._RETRY_MAX_WAIT", 0, raising=False)
    return state


@pytest.fixture
def start_server(clock, monkeypatch):
    """Serves `CONTENTS` on loopback. Reads of its second half fail until `outage_seconds`."""
    monkeypatch.setattr("fsspec.implementations.http.DEFAULT_BLOCK_SIZE", 4096)
    monkeypatch.setattr("fsspec.implementations.http.HTTPFileSystem.cachable", False)
    monkeypatch.setattr(prepare, "_BATCH_CHARACTERS", 2000)
    servers = []

    def start(status, outage_seconds):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                first, last = map(int, self.headers.get("Range", "bytes=0-999999")[6:].split("-"))
                if first > len(CONTENTS) // 2 and clock.seconds < outage_seconds:
                    if status:
                        self.send_error(status)
                    return  # Without a status, the connection closes.
                body = CONTENTS[first : last + 1]
                self.send_response(206 if "Range" in self.headers else 200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        servers.append(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}/{status}-{outage_seconds}.jsonl"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize("status", [429, 503, None])
def test_prepare_resumes_reading_after_an_outage(status, start_server, clock):
    prepared = prepare_store(start_server(status, outage_seconds=30))
    assert format_documents(prepared) == [f"⟦{text}<|endoftext|>⟧" for text in TEXTS]
    assert 30 <= clock.seconds < 45


@pytest.mark.parametrize(("status", "expected_seconds"), [(403, 0), (503, 600)])
def test_prepare_stops_retrying_a_permanent_failure(status, expected_seconds, start_server, clock):
    with pytest.raises(UserError, match=str(status)):
        prepare_store(start_server(status, outage_seconds=10**6))
    assert clock.seconds == expected_seconds
