"""The options of train.py that are neither hyperparameters nor options of a data reader."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gnnsparse.datasets import catalog
from gnnsparse.datasets.errors import DatasetError, path_exists
from gnnsparse.datasets.options import declare_option, parse_path, parse_seed
from gnnsparse.models.networks import NETWORKS
from gnnsparse.models.option_types import COUNT, NON_NEGATIVE
from gnnsparse.models.training.hardware import ACCELERATORS, PRECISIONS
from gnnsparse.models.training.resume import ExperimentConfig

LARGE_GRAPHS, RESULTS = "large graphs", "results"


def parse_model(text: str) -> str:
    if text.lower() in NETWORKS:
        return text.lower()
    if ":" in text:
        return text
    raise ValueError(f"expected one of {', '.join(NETWORKS)}, or package.module:Class, got {text!r}")


def parse_dataset(text: str) -> str | Path:
    names = {name.lower(): name for name in catalog.NAMES}
    if text.lower() in names:
        return names[text.lower()]
    try:
        if text.lower().endswith(".npz") or path_exists(parse_path(text) / "rowptr.npy"):
            return parse_path(text)
    except DatasetError as error:
        raise ValueError(str(error)) from error
    raise ValueError(
        f"expected a .npz file, a directory with rowptr.npy or one of {', '.join(catalog.NAMES)}, got {text!r}"
    )


@dataclass(frozen=True)
class RunOptions:
    """Besides argparse's keys, field metadata has the `group` in `--help`, and `is_training_only`."""

    model: str = declare_option(
        f"{', '.join(NETWORKS)}, or package.module:Class for your own network or layer", "gcn", type=parse_model
    )
    dataset: str | Path = declare_option(
        f"a .npz file, a directory of arrays, or {', '.join(catalog.NAMES)}", "digits", type=parse_dataset
    )
    config: Path | None = declare_option(
        "a TOML, YAML or JSON file of options, which the command line overrides", None, type=parse_path, metavar="FILE"
    )
    precision: str = declare_option("bf16 and fp16 are mixed precision; bf16-true is not", "32", choices=PRECISIONS)
    accelerator: str = declare_option("auto selects a CUDA GPU if there is one", "auto", choices=ACCELERATORS)
    root: Path = declare_option("where data sets are stored", catalog.get_default_root(), type=parse_path)
    seed: int = declare_option("seed of the first run", 0, type=parse_seed, is_training_only=True)
    runs: int = declare_option("number of runs, with consecutive seeds", 1, type=COUNT, is_training_only=True)

    keep_on: str = declare_option(
        "with --fanout or --predict: where the graph and the features stay; auto selects the device if they fit",
        "auto",
        choices=("auto", "device", "host"),
        group=LARGE_GRAPHS,
    )
    devices: int | None = declare_option(
        "processes on this machine, each with a GPU or a share of the cores (default: 1, or as torchrun started)",
        None,
        type=COUNT,
        group=LARGE_GRAPHS,
        is_training_only=True,
    )
    num_nodes: int | None = declare_option(
        "machines, each with MASTER_ADDR, MASTER_PORT and NODE_RANK set (default: 1, or as torchrun started)",
        None,
        type=COUNT,
        group=LARGE_GRAPHS,
        is_training_only=True,
    )

    out: Path | None = declare_option(
        "the output directory (default: a new one in runs/)", None, type=parse_path, group=RESULTS
    )
    overwrite: bool = declare_option("replace an earlier run's files in OUT", False, group=RESULTS)
    resume: bool = declare_option(
        "continue the run in OUT; repeat its options", False, group=RESULTS, is_training_only=True
    )
    checkpoint_seconds: float = declare_option(
        "time between checkpoints",
        ExperimentConfig.checkpoint_seconds,
        type=NON_NEGATIVE,
        metavar="SECONDS",
        group=RESULTS,
        is_training_only=True,
    )
    logger: str | None = declare_option(
        "also log each epoch to OUT/tensorboard", None, choices=("tensorboard",), group=RESULTS, is_training_only=True
    )
    predict: Path | None = declare_option(
        "write predictions.csv with this checkpoint, without training",
        None,
        type=parse_path,
        metavar="CHECKPOINT",
        group=RESULTS,
    )


@dataclass(frozen=True)
class Command:
    """The options that the user gave, by the dataclass that declares them."""

    run_options: Mapping[str, Any] = field(default_factory=dict)  # RunOptions
    data_options: Mapping[str, Any] = field(default_factory=dict)  # Tables
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)  # Hyperparameters
