"""The options that apply to every kind of user file. Field metadata holds the arguments for argparse."""

from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from gnnsparse.datasets.dataset import ENCODING_VERSION, Encoding, WeightMode

ARRAY_OPTIONS = ("unweighted", "split_seed", "negative_labels")  # an array directory is always directed


def declare_option(description: str, default: object = MISSING, **metadata: object) -> Any:
    """Return a dataclass field from which train.py generates the option of the same name."""
    return field(default=default, metadata={"help": description, **metadata})


def parse_path(text: str) -> Path:
    return Path(text).expanduser()


def parse_seed(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) < 2**32):
        raise ValueError(f"expected an integer from 0 to 2**32 - 1, got {text!r}")
    return int(text)


def parse_yes_or_no(text: str) -> bool:
    if text.lower() not in ("yes", "no"):
        raise ValueError(f"expected yes or no, got {text!r}")
    return text.lower() == "yes"


@dataclass(frozen=True, kw_only=True)
class GraphOptions:
    """Options for tables, .npz files and array directories.

    Args:
        directed: Pass messages only from source to target.
        unweighted: Do not read edge weights.
        split_seed: The seed for the parts of the split that the source does not give.
        negative_labels: "class" or "missing": the meaning of a negative label where the values leave it ambiguous.
    """

    directed: bool = declare_option("pass messages only from source to target", False)
    unweighted: bool = declare_option("train without the edge weights", False)
    split_seed: int = declare_option("seed for a split that has to be drawn", 0, type=parse_seed, metavar="SEED")
    negative_labels: str | None = declare_option(
        "whether a label such as -1 is a class or marks an unlabelled node", None, choices=("class", "missing")
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value, choices = getattr(self, option.name), option.metadata.get("choices")
            if choices and value is not None and value not in choices:
                raise ValueError(f"{option.name} must be one of {', '.join(choices)}; got {value!r}")


class ReadMode(NamedTuple):
    """What a reader does, given the options and a checkpoint's encoding."""

    directed: bool
    weights: WeightMode | None  # None: decided by the data
    with_labels: bool
    encoding: Encoding | None  # to apply; None if one is to be fitted
    version: int


def select_read_mode(options: GraphOptions, encoding: Encoding | None, resume: bool) -> ReadMode:
    if encoding is not None and not resume:
        return ReadMode(encoding.directed, encoding.weights, False, encoding, encoding.version)
    if encoding is not None and encoding.version < ENCODING_VERSION:
        return ReadMode(options.directed, encoding.weights, True, encoding, encoding.version)
    # A resumed run reads its files afresh, so that the checkpoint's fingerprint detects changed data or options.
    return ReadMode(options.directed, "ignored" if options.unweighted else None, True, None, ENCODING_VERSION)
