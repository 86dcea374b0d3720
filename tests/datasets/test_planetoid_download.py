import hashlib
import shutil

import pytest

from gnnsparse.datasets import planetoid
from gnnsparse.datasets.errors import DatasetError
from gnnsparse.datasets.planetoid import load_planetoid


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def server(server, fake_planetoid):
    server.files = read_files(fake_planetoid.directory)
    return server


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cache" / "datasets"


def test_default_url_uses_https():
    assert planetoid.URL.startswith("https://raw.githubusercontent.com/kimiyoung/planetoid/")


def test_missing_files_are_downloaded_once(server, root):
    first = load_planetoid("cora", root, server.url)
    second = load_planetoid("cora", root, server.url)

    assert sorted(server.requests) == sorted(server.files)
    assert list(root.iterdir()) == [root / "cora"]
    assert read_files(root / "cora") == server.files
    assert first.y.tolist() == second.y.tolist()


def test_download_fills_an_empty_directory(server, root):
    (root / "cora").mkdir(parents=True)

    load_planetoid("cora", root, server.url)
    assert read_files(root / "cora") == server.files


@pytest.mark.parametrize(
    ("inject_failure", "message"),
    [
        (
            lambda server: server.files.pop("ind.cora.graph"),
            r"ind\.cora\.graph: HTTP error 404 .* offline, save the 8 files ind\.cora\.\* in \S+cora$",
        ),
        (lambda server: server.truncated_files.add("ind.cora.test.index"), "closed 4 bytes early"),
        (lambda server: server.files.update({"ind.cora.tx": b"<html>"}), r"cannot read .*ind\.cora\.tx"),
    ],
    ids=["not found", "connection dropped", "wrong content"],
)
def test_failed_download_leaves_no_files(server, root, inject_failure, message):
    inject_failure(server)

    with pytest.raises(DatasetError, match=message):
        load_planetoid("cora", root, server.url)
    assert list(root.iterdir()) == []


def test_interrupted_download_leaves_no_files(server, root, monkeypatch):
    download_file = planetoid.download_file

    def download_then_interrupt(*arguments):
        download_file(*arguments)
        assert not (root / "cora").exists()  # so a kill, which skips the clean-up, is harmless too
        if len(server.requests) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(planetoid, "download_file", download_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        load_planetoid("cora", root, server.url)
    assert list(root.iterdir()) == []


def test_download_succeeds_if_another_process_finishes_first(server, root, fake_planetoid, monkeypatch):
    download_file = planetoid.download_file

    def download_concurrently(*arguments):
        download_file(*arguments)
        shutil.copytree(fake_planetoid.directory, root / "cora", dirs_exist_ok=True)

    monkeypatch.setattr(planetoid, "download_file", download_concurrently)
    assert load_planetoid("cora", root, server.url).num_classes == 3
    assert list(root.iterdir()) == [root / "cora"]


def test_incomplete_directory_is_reported_and_not_modified(server, fake_planetoid):
    (fake_planetoid.directory / "ind.cora.ty").unlink()
    before = read_files(fake_planetoid.directory)

    with pytest.raises(DatasetError, match=r"lacks ind\.cora\.ty:"):
        load_planetoid("cora", fake_planetoid.root, server.url)
    assert server.requests == []
    assert read_files(fake_planetoid.directory) == before


def test_directory_with_other_files_is_not_modified(server, root):
    (root / "cora").mkdir(parents=True)
    (root / "cora" / "cora.cites").write_text("1 2")

    with pytest.raises(DatasetError, match="contains other files"):
        load_planetoid("cora", root, server.url)
    assert server.requests == []
    assert read_files(root / "cora") == {"cora.cites": b"1 2"}


def test_root_that_is_a_file_is_reported(server, tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(DatasetError, match="cannot download into"):
        load_planetoid("cora", tmp_path / "file", server.url)


def test_files_from_the_default_url_are_compared_with_the_digests(server, root, monkeypatch):
    monkeypatch.setattr(planetoid, "URL", server.url)

    with pytest.raises(DatasetError, match=r"ind\.cora\.x: its SHA-256 is \w{64}, expected \w{64}"):
        load_planetoid("cora", root)
    assert list(root.iterdir()) == []


def test_digests_are_those_of_the_published_files(real_data):
    files = read_files(real_data / "cora") | read_files(real_data / "citeseer")

    assert planetoid.read_digests() == {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
