"""Matrix Market files, parsed and written by SciPy."""

import io
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse
import torch
from fsspec.compression import compr
from fsspec.utils import infer_compression

from gnnsparse.atomic_write import write_atomically
from gnnsparse.io.files import FilePath, FormatError, read_bytes
from gnnsparse.pattern import MAX_SIZE
from gnnsparse.tensor import SparseTensor, validate_sparse

_INTEGER = rb"-?[0-9]++"
_REAL = rb"-?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?|(?i:inf(?:inity)?|nan))"
_VALUES = {"pattern": [], "integer": [_INTEGER], "unsigned-integer": [_INTEGER], "complex": [_REAL, _REAL]}
_PREAMBLE = re.compile(rb"(?:[ \t]*(?:%.*)?\n)*+.*")  # banner and comments, then the sizes


def read_matrix_market(path: FilePath) -> SparseTensor:
    """Read a Matrix Market file in coordinate or array form, with any field and symmetry.

    Args:
        path: The file, which may be compressed.

    Returns:
        The matrix, with float64, complex128 or int64 values, or none for a pattern. A symmetric matrix has both
        triangles, and a dense array only its non-zeros. A damaged file raises ``FormatError``.
    """
    content = read_bytes(Path(path)).removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\r", b"\n") + b"\n"
    # SciPy rejects a banner in another case and a leading plus sign, and reads Fortran's 1.5D+03 as 1.5.
    preamble = re.sub(rb"(?i)\A%%matrixmarket", b"%%MatrixMarket", next(_PREAMBLE.finditer(content))[0])
    body = content[len(preamble) :].translate(bytes.maketrans(b"dD", b"ee"))
    body = body.replace(b" +", b" ").replace(b"\t+", b"\t").replace(b"\n+", b"\n")
    try:
        *shape, nnz, form, field, symmetry = scipy.io.mminfo(io.BytesIO(content := preamble + body))
        _check_sizes(shape, nnz, len(content), symmetry)
        # SciPy stops at the first unexpected character: it reads "1,5" as 1.
        numbers = [_INTEGER] * (2 if form == "coordinate" else 0) + _VALUES.get(field, [_REAL])
        if match := re.search(rb"\n(?![ \t]*+(?:%s[ \t]*+)?(?:\n|\Z))(.*)" % rb"[ \t]++".join(numbers), body):
            text, line = match[1].strip()[:60].decode("latin-1"), content.count(b"\n", 0, len(preamble) + match.end())
            raise FormatError(path, f"{text!r} is not an entry of {len(numbers)} numbers ({form} {field})", line + 1)
        if form == "array" and (symmetry != "general" or nnz == 0):  # SciPy pads a truncated triangle with zeros
            expected = (nnz - shape[0]) // 2 + shape[0] * (symmetry != "skew-symmetric") if nnz else 0
            if (actual := sum(1 for _ in re.finditer(rb"\n[ \t]*+\S", body))) != expected:
                raise ValueError(f"has {actual:,} values, but a {symmetry} array of its size has {expected:,}")
        if form == "array" and nnz == 0:  # SciPy would divide by its 0 rows, which kills the process
            content = _format_empty_matrix(field, *shape)
        matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(content), spmatrix=False))
        if form == "coordinate" and symmetry != "general":
            _check_one_triangle(matrix.row[:nnz], matrix.col[:nnz], symmetry)
        if matrix.dtype == np.uint64 and matrix.data.max(initial=0) > np.iinfo(np.int64).max:
            raise ValueError(f"the value {matrix.data.max()} does not fit into int64")
        value = torch.from_numpy(matrix.data.astype(np.int64) if matrix.dtype == np.uint64 else matrix.data)
        is_pattern, (row, col) = field == "pattern" and "skew" not in symmetry, map(torch.from_numpy, matrix.coords)
        return SparseTensor(row=row, col=col, value=None if is_pattern else value, sparse_sizes=shape).clone()
    except (ValueError, OverflowError, MemoryError) as error:
        raise error if isinstance(error, FormatError) else FormatError(path, str(error)) from None


def write_matrix_market(path: FilePath, matrix: SparseTensor, comment: str = "") -> None:
    """Write every stored entry in coordinate form, with all the digits of its value.

    Args:
        path: The file, which is replaced atomically. A suffix such as ``.gz`` compresses it.
        matrix: A matrix with scalar values, or a pattern.
        comment: Text for the comment lines.
    """
    path, coo = Path(path), validate_sparse("matrix", matrix).to_scipy("coo")
    field = {"f": "real", "c": "complex"}.get(coo.dtype.kind, "integer") if matrix.has_value() else "pattern"
    # Widened, since the shortest digits of an fp32 value denote another number in fp64.
    coo.data = coo.data.astype(np.promote_types(coo.dtype, np.int64))
    comment, codec = "\n".join(comment.splitlines()), infer_compression(path.name)  # SciPy adds % only after LF
    # Given a file name, SciPy would append ".mtx" to it and ignore a failure to open it.
    with write_atomically(path) as file, compr[codec](file, mode="wb") if codec else nullcontext(file) as stream:
        if coo.nnz:
            scipy.io.mmwrite(stream, coo, comment=comment, field=field, symmetry="general")
        else:  # SciPy would declare the field "real"
            stream.write(_format_empty_matrix(field, *matrix.sparse_sizes(), comment))


def _format_empty_matrix(field: str, row_count: int, column_count: int, comment: str = "") -> bytes:
    comments = "".join(f"%{line}\n" for line in comment.splitlines())
    return f"%%MatrixMarket matrix coordinate {field} general\n{comments}{row_count} {column_count} 0\n".encode()


def _check_sizes(shape: list[int], nnz: int, file_bytes: int, symmetry: str) -> None:
    """SciPy allocates what the header declares before it reads an entry."""
    if max(shape) > MAX_SIZE:
        raise ValueError(f"is {shape[0]:,} x {shape[1]:,}, but a matrix has at most {MAX_SIZE:,} rows and columns")
    if nnz > 2 * file_bytes:
        raise ValueError(f"declares {nnz:,} entries, which its {file_bytes:,} bytes cannot hold")
    if symmetry != "general" and shape[0] != shape[1]:
        raise ValueError(f"is declared {symmetry}, but is {shape[0]:,} x {shape[1]:,}")


def _check_one_triangle(row: np.ndarray, col: np.ndarray, symmetry: str) -> None:
    """An entry that is stored on both sides of the diagonal would be doubled."""
    if (is_below := row > col).any() and (is_above := row < col).any():
        keys = np.maximum(row, col).astype(np.int64) * (MAX_SIZE + 1) + np.minimum(row, col)
        for key in np.intersect1d(keys[is_below], keys[is_above])[:1]:
            entry = tuple(index + 1 for index in divmod(int(key), MAX_SIZE + 1))
            raise ValueError(f"is declared {symmetry}, but stores both {entry} and its mirror image")
