"""Rejects an extension built from other C++ sources than the checkout's: its argument layouts could differ."""

import hashlib
from importlib import import_module
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
_SOURCE_GLOBS = ("csrc/common/*.h", "csrc/cpu/*.h", "csrc/cpu/*.cpp")


def compute_source_digest(checkout: Path) -> str:
    """Must match SOURCE_DIGEST in CMakeLists.txt."""
    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for glob in _SOURCE_GLOBS for path in checkout.glob(glob)]
    return hashlib.sha256(";".join(sorted(digests)).encode()).hexdigest()


def check_extension() -> None:
    if (
        CHECKOUT / "gnnsparse" / "csrc"
    ).is_dir():  # an installed wheel, whose extension and sources were built together
        return
    try:
        extension = import_module("gnnsparse.kernels._cpu")
    except ModuleNotFoundError:
        raise ImportError(f"gnnsparse's extension is not built; run: pip install {CHECKOUT}") from None
    if getattr(extension, "source_digest", None) != compute_source_digest(CHECKOUT):
        raise ImportError(
            f"{extension.__file__} was built from other C++ sources than those in {CHECKOUT}; "
            f"rebuild it with: pip install {CHECKOUT} (with -e for an editable install)"
        )
