import hashlib
import random

import pytest
import requests

from gnnsparse.datasets import download
from gnnsparse.datasets.download import DownloadError, download_file

CONTENT = random.Random(0).randbytes(10_000)
ATTEMPT_COUNT = download.RETRY_POLICY.total + 1


@pytest.fixture
def download_content(server, tmp_path):
    server.files["file"] = CONTENT

    def download_and_read(sha256=None):
        download_file(f"{server.url}/file", tmp_path / "file", "offline hint", sha256)
        return (tmp_path / "file").read_bytes()

    return download_and_read


@pytest.mark.parametrize("sends_etag", [True, False])
def test_dropped_connections_resume_at_the_last_byte_without_exhausting_retries(server, download_content, sends_etag):
    server.max_response_bytes, server.sends_etag = 700, sends_etag

    assert download_content(hashlib.sha256(CONTENT).hexdigest()) == CONTENT
    assert server.offsets == list(range(0, len(CONTENT), 700))
    assert len(server.offsets) > ATTEMPT_COUNT


def test_download_restarts_if_the_server_ignores_ranges(server, download_content):
    server.supports_ranges = False
    server.on_request = lambda: setattr(server, "max_response_bytes", 700 if len(server.requests) < 3 else None)

    assert download_content() == CONTENT
    assert server.offsets == [0, 0, 0]


def test_attempts_without_progress_are_limited(server, download_content):
    server.supports_ranges, server.max_response_bytes = False, 700

    with pytest.raises(DownloadError, match=r"/file: the connection closed 9,300 bytes early; offline hint$"):
        download_content()
    assert len(server.requests) == ATTEMPT_COUNT


@pytest.mark.parametrize(
    ("honours_if_range", "sends_etag", "new_content"),
    [(True, True, CONTENT[::-1]), (False, True, CONTENT[::-1]), (True, False, CONTENT[5:])],
    ids=["If-Range", "ETag only", "size only"],
)
def test_download_restarts_if_the_remote_file_changes(
    server, download_content, honours_if_range, sends_etag, new_content
):
    server.max_response_bytes, server.honours_if_range, server.sends_etag = 6000, honours_if_range, sends_etag
    server.on_request = lambda: server.files.update(file=new_content if server.offsets else CONTENT)

    assert download_content() == new_content


def test_transient_http_errors_are_retried(server, download_content):
    server.error_statuses = [503, 429, 500]

    assert download_content() == CONTENT


@pytest.mark.parametrize(("status", "request_count"), [(403, 1), (404, 1), (503, ATTEMPT_COUNT)])
def test_persistent_http_error_is_reported(server, download_content, status, request_count):
    server.error_statuses = [status] * 100

    with pytest.raises(DownloadError, match=f"HTTP error {status} .*; offline hint$"):
        download_content()
    assert len(server.requests) == request_count


def test_connection_failure_is_reported_in_one_line(server, download_content):
    server.shutdown()
    server.server_close()

    with pytest.raises(DownloadError, match=r"^cannot download \S+: Connection refused; offline hint$"):
        download_content()


def test_digest_mismatch_removes_the_file(download_content, tmp_path):
    with pytest.raises(DownloadError, match=f"its SHA-256 is {hashlib.sha256(CONTENT).hexdigest()}, expected 000"):
        download_content("0" * 64)
    assert not (tmp_path / "file").exists()


def test_redirect_from_https_to_http_is_rejected(server):
    response, session = requests.Response(), download._HttpsPreservingSession()
    response.status_code, response.url = 302, server.url.replace("http:", "https:")
    response.headers["Location"] = "/other"
    assert session.get_redirect_target(response) == "/other"

    response.headers["Location"] = server.url
    with pytest.raises(requests.RequestException, match="not HTTPS"):
        session.get_redirect_target(response)
