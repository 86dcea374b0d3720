"""Reads compressed files, and decodes text."""

import os
import zipfile
from pathlib import Path

import charset_normalizer
from fsspec.compression import compr
from fsspec.utils import infer_compression

type FilePath = str | os.PathLike[str]


class FormatError(ValueError):
    """A file is damaged or ambiguous. The message is one line that names the file and, if there is one, the row."""

    def __init__(self, path: FilePath, message: str, row: int | None = None) -> None:
        super().__init__(path, message, row)

    def __str__(self) -> str:
        path, message, row = self.args
        return f"{path}: {message}" if row is None else f"{path}, row {row}: {message}"


def read_bytes(path: Path) -> bytes:
    """Return the file's content, decompressed according to its suffix."""
    with path.open("rb") as file:
        try:
            if (compression := infer_compression(path.name)) != "zip":
                return compr[compression](file, mode="rb").read()
            archive = zipfile.ZipFile(file)  # fsspec would read the first of several members
            names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
            if len(names) == 1:
                return archive.read(names[0])
        except MemoryError:
            raise
        except Exception as error:  # each decompressor has its own exception types
            raise FormatError(path, f"cannot be read to its end: {error}") from None
    raise FormatError(path, f"holds {len(names)} files ({', '.join(names[:5])}); extract the one to read")


def convert_to_utf8(path: Path, content: bytes) -> bytes:
    """Return the text in UTF-8, with LF line ends and no byte-order mark."""
    if (is_unmarked_utf16 := content[1:4:2] == b"\0\0") or not content.isascii():
        encodings = ["utf_16_le"] if is_unmarked_utf16 else ["utf_8", "utf_16", "utf_32", "cp1252"]
        # Unusual characters are valid in ids, so the threshold on "noise" is disabled and valid UTF-8 always wins.
        matches = charset_normalizer.from_bytes(content, threshold=1e9, cp_isolation=encodings, steps=1)
        if not matches:
            raise FormatError(path, "is not text in UTF-8, UTF-16 or Windows-1252; save it as CSV in UTF-8")
        content = str(min(matches, key=lambda match: match.encoding != "utf_8")).encode()
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (offset := content.find(b"\0")) >= 0:
        raise FormatError(path, "holds a NUL character, so it is not text", content.count(b"\n", 0, offset) + 1)
    return content
