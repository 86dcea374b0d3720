"""HTTP downloads that retry, resume and verify.

requests handles proxies, redirects and TLS. urllib3 detects truncated responses and provides the retry policy.
"""

import hashlib
import json
import re
import shutil
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import requests
import urllib3
from filelock import FileLock

from gnnsparse.datasets.errors import DatasetError
from gnnsparse.datasets.staging import CHUNK_BYTES, DiskSpaceError, create_progress_bar, require_disk_space

TIMEOUT_SECONDS = 30
# Counts consecutive attempts without progress, so a large file survives any number of dropped connections.
RETRY_POLICY = urllib3.Retry(total=4, backoff_factor=0.5, status_forcelist=(408, 429, 500, 502, 503, 504))
DOWNLOAD_PREFIX = ".gnnsparse-download-"
_RANGE_STATUSES = (HTTPStatus.PARTIAL_CONTENT, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
_NETWORK_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)
_TRANSIENT_ERRORS = (requests.ConnectionError, requests.Timeout, urllib3.exceptions.HTTPError)


class DownloadError(DatasetError):
    """A transfer failed. The bytes received so far are valid, and a later call resumes after them."""


class _RemoteFile(NamedTuple):
    """Identifies the version of the remote file that a partial download belongs to."""

    url: str
    size: int | None
    validator: str | None  # a strong ETag or the Last-Modified date, for the If-Range header


class _HttpsPreservingSession(requests.Session):
    def get_redirect_target(self, response: requests.Response) -> str | None:
        target = super().get_redirect_target(response)
        if target and response.url.startswith("https:") and target.strip().lower().startswith("http:"):
            raise requests.RequestException(f"it redirects to {target}, which is not HTTPS")
        return target


def download_file(url: str, path: Path, offline_hint: str, sha256: str | None = None) -> None:
    """Download ``url`` to ``path``, resuming a partial download of the same remote file.

    Args:
        url: An HTTP or HTTPS address.
        path: The output file. ``<path>.json`` is written too, and identifies the remote file for a later call.
        offline_hint: Ends every error message: how to provide the file without network access.
        sha256: The expected digest in hexadecimal, if one is known. The size is always compared with the server's.
    """
    try:
        with _HttpsPreservingSession() as session:
            session.verify = ssl.get_default_verify_paths().cafile or True  # prefer the system's certificates
            _transfer_with_retries(session, url, path)
    except _NETWORK_ERRORS as error:
        raise DownloadError(f"cannot download {url}: {_describe_error(error)}; {offline_hint}") from error
    if sha256 is not None:
        with path.open("rb") as file:
            actual = hashlib.file_digest(file, "sha256").hexdigest()
        if actual != sha256:
            path.unlink()
            raise DownloadError(f"cannot download {url}: its SHA-256 is {actual}, expected {sha256}; {offline_hint}")


@contextmanager
def lock_download_directory(root: Path, name: str) -> Iterator[Path]:
    """Yield a locked directory in ``root`` for the download ``name``, so that concurrent processes download once.

    It outlives a failed transfer, a full disk and an interrupt, so that the next call resumes. It is removed on
    success, and on any other ``DatasetError``, which means that the content is invalid.
    """
    directory = root / f"{DOWNLOAD_PREFIX}{name}"
    with FileLock(lock_path := root / f"{directory.name}.lock"):
        directory.mkdir(exist_ok=True)
        is_resumable = False
        try:
            yield directory
        except BaseException as error:
            is_invalid = isinstance(error, DatasetError) and not isinstance(error, DownloadError | DiskSpaceError)
            is_resumable = not is_invalid and _get_file_size(directory / name) > 0
            raise
        finally:
            if not is_resumable:
                shutil.rmtree(directory, ignore_errors=True)
            with suppress(OSError):
                lock_path.unlink()  # a waiting process creates and locks a new file


def _transfer_with_retries(session: requests.Session, url: str, path: Path) -> None:
    retry, max_size = RETRY_POLICY, _get_file_size(path)
    while True:
        try:
            return _transfer(session, url, path)
        except _NETWORK_ERRORS as error:
            if (size := _get_file_size(path)) > max_size:
                retry, max_size = RETRY_POLICY, size
            response = error.response if isinstance(error, requests.HTTPError) else None
            if response is not None:
                is_transient = retry.is_retry("GET", response.status_code)
            else:
                is_transient = isinstance(error, _TRANSIENT_ERRORS)
            if not is_transient or not retry.total:
                raise
            retry = retry.increment("GET", url)
            retry.sleep(None if response is None else response.raw)


def _transfer(session: requests.Session, url: str, path: Path) -> None:
    """One request, for the bytes that ``path`` lacks."""
    remote_file = _read_metadata(path, url)
    offset = _get_file_size(path) if remote_file else 0
    headers = {"Accept-Encoding": "identity"}  # byte offsets must refer to the file, not to a compressed stream
    if remote_file and offset:
        if offset == remote_file.size:
            return
        headers["Range"] = f"bytes={offset}-"
        if remote_file.validator:
            headers["If-Range"] = remote_file.validator
    with session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if not (remote_file and offset and response.status_code in _RANGE_STATUSES):
            response.raise_for_status()
            offset, remote_file = 0, _RemoteFile(url, response.raw.length_remaining, _get_validator(response))
            path.unlink(missing_ok=True)  # first, so that the new metadata never describes the old bytes
            _get_metadata_path(path).write_text(json.dumps(remote_file))
        elif not _continues_file(response, remote_file, offset):
            path.unlink()
            raise requests.ConnectionError("the remote file changed during the download")
        require_disk_space(path.parent, (remote_file.size or offset) - offset)
        with path.open("ab") as file, create_progress_bar(path.name, remote_file.size, offset) as progress_bar:
            while chunk := response.raw.read1(CHUNK_BYTES):
                progress_bar.update(file.write(chunk))
    if remote_file.size not in (None, size := _get_file_size(path)):
        raise requests.ConnectionError(f"received {size:,} of {remote_file.size:,} bytes")


def _continues_file(response: requests.Response, remote_file: _RemoteFile, offset: int) -> bool:
    content_range = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    return (
        content_range is not None
        and tuple(map(int, content_range.groups())) == (offset, remote_file.size)
        and _get_validator(response) in (None, remote_file.validator)  # some servers ignore If-Range
    )


def _get_validator(response: requests.Response) -> str | None:
    etag = response.headers.get("ETag")
    return etag if etag and not etag.startswith("W/") else response.headers.get("Last-Modified")


def _get_metadata_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _read_metadata(path: Path, url: str) -> _RemoteFile | None:
    """None if ``path`` cannot be resumed."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        remote_file = _RemoteFile(*json.loads(_get_metadata_path(path).read_text()))
        if remote_file.url == url and remote_file.size is not None:
            return remote_file
    return None


def _get_file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _describe_error(error: BaseException) -> str:
    """The root cause, without the wrappers that requests and urllib3 add."""
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP error {error.response.status_code} {error.response.reason}"
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, urllib3.exceptions.IncompleteRead):
        return f"the connection closed {error.expected:,} bytes early"
    return str(getattr(error, "strerror", None) or error)
