import io
import json
import shutil
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import psutil
import pytest
import torch

from gnnsparse.datasets import ogb, ogb_raw, staging
from gnnsparse.datasets.array_cache import map_array, write_array
from gnnsparse.datasets.errors import DatasetError
from gnnsparse.datasets.node_data import UNLABELLED
from gnnsparse.kernels import host_memory
from gnnsparse.models.training import hardware

# Not importorskip: importing ogb queries PyPI for updates.
pytestmark = pytest.mark.skipif(find_spec("ogb") is None, reason="needs ogb")

NODE_COUNT, EDGE_COUNT, ARXIV = 90, 300, "ogbn-arxiv"


@pytest.fixture(autouse=True)
def small_chunks_and_temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(ogb_raw, "ELEMENTS_PER_CHUNK", 500)
    monkeypatch.setattr(ogb_raw, "ENTRIES_PER_BLOCK", 130)
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("prompted"))


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_csv(path, header=False, index=False)


def write_fake_dataset(name, root):
    entry, rng, directory = ogb.read_catalog_entry(name), np.random.default_rng(0), root / name.replace("-", "_")
    edges, x = rng.integers(NODE_COUNT - 1, size=(EDGE_COUNT, 2)), rng.random((NODE_COUNT, 8), dtype=np.float32)
    y = rng.integers(min(entry.class_count, 3), size=(NODE_COUNT, entry.task_count))
    for part, node_ids in zip(("train", "valid", "test"), rng.permutation(81).reshape(3, -1), strict=True):
        write_table(directory / f"split/{entry.split_name}/{part}.csv.gz", node_ids)
    (directory / entry.release_file).touch()
    (raw := directory / "raw").mkdir()
    if entry.is_binary:
        lists = {"num_nodes_list": [NODE_COUNT], "num_edges_list": [EDGE_COUNT]}
        np.savez_compressed(raw / "data.npz", edge_index=edges.T, node_feat=x, **lists)
        np.savez_compressed(raw / "node-label.npz", node_label=np.where(np.arange(NODE_COUNT)[:, None] < 81, y, np.nan))
        return directory
    tables = {"edge": edges, "num-node-list": [NODE_COUNT], "num-edge-list": [EDGE_COUNT], "node-label": y}
    tables |= {"node-feat": x} if entry.has_node_features else {"edge-feat": rng.random((EDGE_COUNT, 8))}
    extra = {ARXIV: "node_year", "ogbn-proteins": "node_species"}.get(name)
    for table, rows in (tables | ({extra: np.arange(NODE_COUNT)} if extra else {})).items():
        write_table(raw / f"{table}.csv.gz", rows)
    return directory


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def archive_url(server, tmp_path):
    """The URL of arxiv.zip on the loopback server."""
    directory = write_fake_dataset(ARXIV, tmp_path / "origin")
    directory.rename(directory.with_name("arxiv"))
    archive = shutil.make_archive(tmp_path / "archive", "zip", directory.parent, "arxiv")
    server.files["arxiv.zip"] = Path(archive).read_bytes()
    return f"{server.url}/arxiv.zip"


@pytest.mark.parametrize("name", ogb.NAMES)
def test_fake_dataset_matches_ogb_reader(name, root, monkeypatch):
    write_fake_dataset(name, root)
    data = ogb.load_ogb(name, root).data
    monkeypatch.setitem(sys.modules, "outdated", None)  # disables ogb's update check
    monkeypatch.setitem(sys.modules, "ogb.nodeproppred.dataset_pyg", None)  # and its import of PyG
    from ogb.nodeproppred import NodePropPredDataset

    (root / name.replace("-", "_") / "processed").mkdir()
    reference = NodePropPredDataset(name, str(root))
    (graph, labels), split = reference[0], reference.get_idx_split()
    source, target = graph["edge_index"]
    adj = np.zeros((NODE_COUNT, NODE_COUNT))
    adj[source, target] = adj[target, source] = 1
    x = graph["node_feat"]
    if x is None:
        x = pd.DataFrame(graph["edge_feat"]).groupby(target).mean().reindex(range(NODE_COUNT), fill_value=0)

    np.testing.assert_array_equal(data.adj.to_dense(), adj)
    np.testing.assert_allclose(data.x, x, rtol=1e-6)
    np.testing.assert_array_equal(data.y, np.nan_to_num(labels, nan=UNLABELLED).squeeze())
    assert [part.tolist() for part in data.split] == [sorted(split[part]) for part in data.split._fields]
    assert data.num_classes == max(reference.num_classes, reference.num_tasks)


@pytest.mark.parametrize(("name", "metric"), [(ARXIV, "accuracy"), ("ogbn-proteins", "rocauc")])
def test_reported_scores_come_from_the_evaluator(command, root, device, monkeypatch, name, metric):
    official_scores = []
    score = ogb.compute_official_score
    monkeypatch.setattr(
        ogb, "compute_official_score", lambda *inputs: official_scores.append(score(*inputs)) or official_scores[-1]
    )
    write_fake_dataset(name, root)
    command("--dataset", name.upper(), "--root", root, "--epochs", 8, "--accelerator", device, "--out", "out")
    result, curves = json.loads(Path("out/result.json").read_text()), pd.read_csv("out/metrics.csv")

    assert (result["metric"], [result["valid"], result["test"]]) == (metric, official_scores)
    assert curves.loc[curves["valid"].idxmax(), ["valid", "test"]].tolist() == pytest.approx(official_scores)
    assert [result["settings"][key] for key in ("layers", "hidden", "lr")] == [3, 256, 0.01]


def test_loading_and_scoring_import_neither_ogb_nor_pyg_nor_the_update_check(root):
    write_fake_dataset(ARXIV, root)
    script = f"""
import sys, torch
from gnnsparse.datasets.ogb import load_ogb
print(load_ogb({ARXIV!r}, {str(root)!r}).official_score(torch.eye(2), torch.tensor([0, 0])))
print(sorted({{"ogb", "outdated", "torch_geometric"}} & set(sys.modules)))
"""
    process = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)

    assert process.stdout.split() == ["0.5", "[]"], process.stderr


def test_second_load_neither_downloads_nor_parses(server, archive_url, root, monkeypatch, capsys):
    first = ogb.load_ogb(ARXIV, root, archive_url).data
    monkeypatch.setattr(ogb, "_parse_raw_files", lambda *_: pytest.fail("parsed again"))
    x = first.x.clone()
    first.x.zero_()

    assert "arxiv.zip: 100%" in capsys.readouterr().err
    assert torch.equal(ogb.load_ogb(ARXIV, root, archive_url).data.x, x)
    assert all(isinstance(array, np.memmap) for array in ogb.open_arrays(ARXIV, root).values())
    assert server.requests == ["arxiv.zip"]
    assert [path.name for path in root.iterdir()] == ["ogbn_arxiv"]


def test_cache_is_rebuilt_if_stale_or_corrupt(root, tmp_path):
    directory = write_fake_dataset(ARXIV, root)
    ogb.load_ogb(ARXIV, root)
    write_table(directory / "raw/node-feat.csv.gz", np.full((NODE_COUNT, 2), 7))

    assert ogb.load_ogb(ARXIV, root).data.x.unique().tolist() == [7]
    (cached,) = (tmp_path / "cache").rglob("x.npy")
    cached.write_bytes(cached.read_bytes()[:200])
    assert ogb.load_ogb(ARXIV, root).data.x.unique().tolist() == [7]


def test_archive_in_root_is_used_without_download(server, archive_url, root):
    root.mkdir()
    (root / "arxiv.zip").write_bytes(server.files["arxiv.zip"])

    assert len(ogb.load_ogb(ARXIV, root, archive_url).data.y) == NODE_COUNT
    assert server.requests == []
    assert (root / "arxiv.zip").exists()


def create_zip(name):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, "text")
    return content.getvalue()


def corrupt_member(server):
    server.files["arxiv.zip"] = create_zip("arxiv/raw/edge.csv.gz").replace(b"text", b"test")


@pytest.mark.parametrize(
    ("inject_failure", "message"),
    [
        (corrupt_member, "Bad CRC-32"),
        (lambda server: server.files.update({"arxiv.zip": b"<html>"}), "not a zip file"),
        (
            lambda server: server.files.update({"arxiv.zip": create_zip("arxiv/../../../x")}),
            "outside the target directory",
        ),
        (lambda server: server.files.update({"arxiv.zip": create_zip("arxiv/raw/edge.csv.gz")}), "lacks raw/num-node"),
    ],
)
def test_invalid_archive_leaves_no_files(server, archive_url, root, inject_failure, message):
    inject_failure(server)

    with pytest.raises(DatasetError, match=f"{message}.* save that file as {root}/arxiv.zip"):
        ogb.load_ogb(ARXIV, root, archive_url)
    assert list(root.iterdir()) == []


def test_only_abandoned_staging_directories_are_removed(archive_url, root):
    with staging.create_staging_directory(root / "other") as running:
        (killed := root / f"{staging.STAGING_PREFIX}killed").mkdir()
        (killed / staging.LOCK_FILE).touch()
        ogb.load_ogb(ARXIV, root, archive_url)

        assert running.exists()
        assert not killed.exists()


def test_full_disk_is_detected_before_the_transfer(archive_url, root, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))

    with pytest.raises(DatasetError, match="GB are needed in"):
        ogb.load_ogb(ARXIV, root, archive_url)


def test_catalog_urls_use_https():
    assert all(ogb.read_catalog_entry(name).url.startswith("https://snap.stanford.edu/") for name in ogb.NAMES)


def test_failed_download_names_the_offline_archive_and_the_next_load_resumes(server, archive_url, root):
    server.truncated_files.add("arxiv.zip")
    with pytest.raises(DatasetError, match=f"closed 4 bytes early; to work offline, save .* as {root}/arxiv.zip$"):
        ogb.load_ogb(ARXIV, root, archive_url)
    server.truncated_files.clear()

    assert len(ogb.load_ogb(ARXIV, root, archive_url).data.y) == NODE_COUNT
    assert server.offsets[-1] == len(server.files["arxiv.zip"]) - 4
    assert [path.name for path in root.iterdir()] == ["ogbn_arxiv"]


def test_archive_is_not_downloaded_again_after_an_interrupted_extraction(server, archive_url, root, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ogb, "extract_archive", Mock(side_effect=KeyboardInterrupt))
        ogb.load_ogb(ARXIV, root, archive_url)

    assert len(ogb.load_ogb(ARXIV, root, archive_url).data.y) == NODE_COUNT
    assert server.requests == ["arxiv.zip"]


def test_concurrent_loads_download_once(server, archive_url, root):
    server.on_request = lambda: time.sleep(0.3)  # until the other thread waits for the lock
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: ogb.open_arrays(ARXIV, root, archive_url), range(2)))

    assert [len(arrays["y"]) for arrays in results] == [NODE_COUNT, NODE_COUNT]
    assert server.requests == ["arxiv.zip"]


@pytest.mark.parametrize("name", ["arxiv.zip", "ogbn_arxiv"])
def test_unreachable_archive_or_directory_is_an_error_and_starts_no_download(server, archive_url, root, name):
    root.mkdir()
    (root / name).symlink_to(root / name)

    with pytest.raises(DatasetError, match=f"cannot read {root / name}"):
        ogb.load_ogb(ARXIV, root, archive_url)
    assert server.requests == []


@pytest.mark.parametrize(
    ("file", "rows", "message"),
    [
        ("raw/edge", [[0, 1]] * 299 + [[0, 10**12]], "row 300: 1000000000000 is not an integer from 0 to 89"),
        ("raw/edge", [[0, 1]] * 299, "has 299 rows, but the dataset declares 300"),
        ("raw/num-node-list", [10**12], "declares 1,000,000,000,000 nodes"),
        ("raw/num-node-list", [2**31 - 1], "has 90 rows"),
        ("raw/node-feat", [[1, 2], [3, np.nan]] * 45, r"node-feat.csv.gz, row 2: nan is not a finite number"),
        ("raw/node-label", [40] * NODE_COUNT, "row 1: 40.0 is not an integer from 0 to 39"),
        ("split/time/test", range(NODE_COUNT), "in the split more than once"),
    ],
)
def test_invalid_files_are_reported_and_not_cached(root, tmp_path, file, rows, message):
    write_table(write_fake_dataset(ARXIV, root) / f"{file}.csv.gz", rows)

    with pytest.raises(DatasetError, match=message):
        ogb.load_ogb(ARXIV, root)
    assert list((tmp_path / "cache").rglob("*.npy")) == []


def test_graph_larger_than_memory_is_rejected_before_download(command, root, monkeypatch):
    monkeypatch.setattr(hardware, "get_total_memory", lambda _: 128 << 30)
    monkeypatch.setattr(ogb, "download_file", lambda *_: pytest.fail("downloaded"))

    assert "111,059,956 nodes" in command("--dataset", "ogbn-papers100m", "--root", root, fails=True)
    assert not root.exists()


def test_sampling_on_two_ranks_maps_the_cache_and_reports_the_official_score(command, root):
    write_fake_dataset("ogbn-papers100M", root)
    options = "--fanout", 3, 3, "--hidden", 8, "--epochs", 2, "--devices", 2, "--accelerator", "cpu", "--out", "out"
    command("--dataset", "ogbn-papers100m", "--root", root, *options)

    (run,) = json.loads(Path("out/result.json").read_text())["runs"]
    assert run["test"] == pytest.approx(pd.read_csv("out/metrics.csv").test[run["best_epoch"] - 1])
    col = ogb.load_ogb("ogbn-papers100M", root, maps_edges=True).data.adj.storage.pattern.col
    mappings = [entry for entry in psutil.Process().memory_maps(grouped=False) if entry.path.endswith("col.npy")]
    assert any(int(start, 16) <= col.data_ptr() < int(end, 16) for start, end in (m.addr.split("-") for m in mappings))


def test_features_larger_than_memory_are_mapped(tmp_path):
    row_count = 2 * host_memory.get_total_bytes() // 512
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (row_count, 128))[-1] = 3  # a sparse file

    assert map_array(tmp_path / "x.npy")[-1].sum() == 3 * 128
    (tmp_path / "x.npy").unlink()


def test_real_raw_edges_have_their_published_size(real_data, tmp_path, monkeypatch):
    monkeypatch.setattr(ogb_raw, "ELEMENTS_PER_CHUNK", 1 << 19)
    monkeypatch.setattr(ogb_raw, "ENTRIES_PER_BLOCK", 1 << 19)
    raw = real_data / "ogbl_ddi" / "raw"
    node_count, edge_count = ogb_raw.read_declared_sizes(raw)
    edges = write_array(tmp_path / "edges.npy", ogb_raw.read_csv_chunks(raw / "edge.csv.gz", np.int64), np.int32)
    ogb_raw.write_adjacency(edges, node_count, tmp_path)
    degree = np.diff(np.load(tmp_path / "rowptr.npy"))

    assert (node_count, edge_count, degree.max()) == (4_267, 1_067_911, 2_234)
    assert len(np.load(tmp_path / "col.npy")) == degree.sum() == 2 * edge_count
