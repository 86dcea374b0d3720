import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

from gnnsparse import SparseTensor
from gnnsparse.io import FormatError, read_matrix_market, write_matrix_market

REAL = "coordinate real general\n"


@pytest.fixture
def read(tmp_path):
    def read(content, start="%%MatrixMarket matrix "):
        (tmp_path / "a.mtx").write_bytes((start + content).encode())
        return read_matrix_market(tmp_path / "a.mtx")

    return read


@pytest.mark.parametrize(
    ("content", "dtype", "expected"),
    [
        (REAL + "% é\r\n\r\n1 2 1\r\n\r\n 1\t2  0.1234567890123456 ", torch.float64, [[0, 0.1234567890123456]]),
        (REAL + "1 1 2\n1 1 1\n1 1 2e0\n", torch.float64, [[3]]),
        (REAL + "1 2 2\n1 1 1.5D+03\n1 2 2d-1\n", torch.float64, [[1500, 0.2]]),
        (REAL + "1 2 0\n", torch.float64, [[0, 0]]),
        (
            "coordinate integer skew-symmetric\n2 2 1\n2 1 9007199254740993\n",
            torch.int64,
            [[0, -(2**53) - 1], [2**53 + 1, 0]],
        ),
        ("coordinate complex hermitian\n2 2 1\n2 1 1 2\n", torch.complex128, [[0, 1 - 2j], [1 + 2j, 0]]),
        ("coordinate pattern symmetric\n2 2 2\n1 1\n2 1\n", None, [[1, 1], [1, 0]]),
        ("array real general\n2 2\n1\n2\n0\n4\n", torch.float64, [[1, 0], [2, 4]]),
        ("array real symmetric\n2 2\n1\n\n2\n3", torch.float64, [[1, 2], [2, 3]]),
        ("array integer skew-symmetric\n2 2\n+5\n", torch.int64, [[0, -5], [5, 0]]),
        ("array integer general\n0 2\n", torch.int64, []),
        ("coordinate complex general\n1 1 1\n+1 1 +1.5e+1\t+2\n", torch.complex128, [[15 + 2j]]),
    ],
)
def test_read_forms_fields_and_symmetries(read, content, dtype, expected):
    matrix = read(content, start="\ufeff%%MatrixMarket matrix ")

    assert (matrix.dtype() if matrix.has_value() else None) == dtype
    assert matrix.to_dense().tolist() == expected


@pytest.mark.parametrize(
    "banner", ["%%matrixmarket matrix coordinate real general", "%%MATRIXMARKET MATRIX COORDINATE REAL GENERAL"]
)
def test_banner_is_case_insensitive(read, banner):
    assert read("\n1 1 1\n1 1 2\n", start=banner).to_dense().tolist() == [[2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (REAL + "% c\n2 2 2\n1 1 1\n2 2 1,5\n", r"a.mtx, row 5: '2 2 1,5' is not an entry"),
        (REAL + "2 2 1\n1 2.0 3\n", "row 3: .* is not an entry"),
        ("coordinate integer general\n2 2 1\n1 1 1.5\n", "row 3: .* is not an entry"),
        ("coordinate pattern general\n2 2 1\n1 1 5\n", "row 3: .* is not an entry"),
        ("coordinate real symmetric\n2 2 2\n1 2 1\n2 1 1\n", r"stores both \(2, 1\) and its mirror image"),
        (REAL + "2 2 2\n1 1 1\n", "Truncated"),
        (REAL + "2 2 1\n3 1 1\n", "Line 3: Row index out of bounds"),
        (REAL + f"2 2 {10**12}\n1 1 1\n", "cannot hold"),
        (REAL + f"{10**12} 2 1\n1 1 1\n", "at most 2,147,483,647 rows"),
        ("array real general\n1000000 1000000\n1\n", "cannot hold"),
        ("array real symmetric\n2 2\n1\n2\n", "has 2 values, but a symmetric array of its size has 3"),
        ("array real skew-symmetric\n1 1\n7\n", "has 1 values, but .* has 0"),
        ("array real general\n0 2\n7\n", "has 1 values, but .* has 0"),
        ("array real symmetric\n2 3\n1\n2\n3\n4\n", "is declared symmetric, but is 2 x 3"),
        ("table\n1 2\n", "a.mtx: "),
    ],
)
def test_files_that_scipy_would_misread_are_rejected(read, content, message):
    with pytest.raises(FormatError, match=message):
        read(content)


@pytest.mark.parametrize(("name", "nnz"), [("a.txt", 40), ("a.mtx.gz", 40), ("empty.mtx", 0)])
@pytest.mark.parametrize("dtype", [None, torch.float64, torch.float32, torch.bfloat16, torch.complex128, torch.int64])
def test_write_and_read_round_trip_exactly(tmp_path, device, name, nnz, dtype):
    row, col = torch.randint(5, (2, nnz))  # with repeats
    value = dtype and (torch.randint(2**62, (nnz,)) if dtype is torch.int64 else torch.randn(nnz, dtype=dtype))
    matrix = SparseTensor(row=row, col=col, value=value, sparse_sizes=(6, 9))
    write_matrix_market(tmp_path / name, matrix.to(device), comment="three\nshort\rlines")
    restored = read_matrix_market(tmp_path / name)

    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert restored.sparse_sizes() == (6, 9)
    assert dtype is None or restored.dtype() == torch.promote_types(
        dtype, torch.int64 if dtype is torch.int64 else torch.float64
    )
    for actual, expected in zip(restored.coo(), matrix.coo(), strict=True):
        assert actual is expected is None or actual.tolist() == expected.tolist()


def test_failed_write_keeps_the_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(stream, *_, **__):
        stream.write(b"%%Matrix")
        raise OSError("No space left on device")

    (tmp_path / "a.mtx").write_text("existing")
    monkeypatch.setattr(scipy.io, "mmwrite", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_matrix_market(tmp_path / "a.mtx", SparseTensor.from_dense(torch.eye(2)))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.mtx": "existing"}


def test_write_keeps_permissions_and_symbolic_links(tmp_path):
    (tmp_path / "private.mtx").touch(mode=0o600)
    (tmp_path / "link.mtx").symlink_to("private.mtx")
    write_matrix_market(tmp_path / "link.mtx", SparseTensor.eye(2))

    assert read_matrix_market(tmp_path / "private.mtx").nnz() == 2
    assert (tmp_path / "private.mtx").stat().st_mode & 0o777 == 0o600


def test_real_files_equal_scipys(real_data):
    paths = sorted((real_data / "matrix_market").iterdir())

    assert len(paths) > 20
    for path in paths:
        expected = scipy.sparse.coo_array(scipy.io.mmread(path, spmatrix=False)).toarray()
        np.testing.assert_array_equal(read_matrix_market(path).to_dense().numpy(), expected, err_msg=path.name)
