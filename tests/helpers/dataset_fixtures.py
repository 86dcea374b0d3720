"""A fake Planetoid dataset and a loopback HTTP server. tests/conftest.py registers this module as a plugin."""

import collections
import hashlib
import pickle
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest


@pytest.fixture
def fake_planetoid(tmp_path):
    """A small dataset in Planetoid's format at `root/cora`, and the arrays it was written from.

    As in CiteSeer, the test ids are shuffled and skip a node, and the graph has duplicate edges and a self-loop.
    """
    import scipy.sparse

    rng = np.random.default_rng(0)
    node_count, train_count, non_test_count, skipped_node = 530, 6, 510, 520
    test = rng.permutation([node for node in range(non_test_count, node_count) if node != skipped_node])
    x = (rng.random((node_count, 9)) * (rng.random((node_count, 9)) < 0.3)).astype(np.float32)
    x[skipped_node] = 0
    y = rng.integers(3, size=node_count)
    graph = collections.defaultdict(list, {node: [(node + 1) % node_count] for node in range(node_count)})
    graph[0] += [0, 1, 7]

    parts = {"graph": graph}
    for prefix, node_ids in {"": np.arange(train_count), "all": np.arange(non_test_count), "t": test}.items():
        parts[f"{prefix}x"] = scipy.sparse.csr_matrix(x[node_ids])
        parts[f"{prefix}y"] = np.eye(3, dtype=np.int32)[y[node_ids]]

    directory = tmp_path / "data" / "cora"
    directory.mkdir(parents=True)
    for part, content in parts.items():
        (directory / f"ind.cora.{part}").write_bytes(pickle.dumps(content, protocol=2))
    (directory / "ind.cora.test.index").write_text("".join(f"{node}\n" for node in test))
    return SimpleNamespace(
        root=directory.parent, directory=directory, parts=parts, x=x, y=y, test=test, skipped_node=skipped_node
    )


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.lstrip("/")
        server.requests.append(name)
        server.on_request()
        if server.error_statuses or name not in server.files:
            self.send_error(server.error_statuses.pop(0) if server.error_statuses else 404)
            return
        body, start = server.files[name], 0
        etag = f'"{hashlib.sha256(body).hexdigest()}"'
        is_current = self.headers.get("If-Range", etag) == etag or not server.honours_if_range
        if server.supports_ranges and "Range" in self.headers and is_current:
            start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        server.offsets.append(start)
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        if server.sends_etag:
            self.send_header("ETag", etag)
        self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        self.wfile.write(body[: -4 if name in server.truncated_files else None][start:][: server.max_response_bytes])

    def log_message(self, *_):
        pass


class FileServer(HTTPServer):
    """Serves `files`, a dictionary of names and contents. The other attributes inject failures or record requests."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), FileHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.offsets = {}, [], []
        self.truncated_files = set()  # their last 4 bytes are never sent
        self.max_response_bytes = None  # each connection is dropped after this many bytes of the body
        self.error_statuses = []  # the responses to the next requests
        self.supports_ranges = self.honours_if_range = self.sends_etag = True
        self.on_request = lambda: None


@pytest.fixture
def server(monkeypatch):
    from gnnsparse.datasets import download

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "RETRY_POLICY", download.RETRY_POLICY.new(backoff_factor=0))
    with FileServer() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()
