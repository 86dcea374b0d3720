"""The hyperparameters of a run, and their defaults for each data set."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from gnnsparse.datasets import generated, ogb, planetoid
from gnnsparse.datasets.options import declare_option
from gnnsparse.models.networks import NETWORKS, get_constructor_defaults
from gnnsparse.models.networks.stack import HEADS, NORMS, SKIPS
from gnnsparse.models.option_types import COUNT, DEPTH, FANOUT, FRACTION, NON_NEGATIVE, POSITIVE

LR_SCHEDULES = ("constant", "cosine", "linear", "plateau")


def _declare_network_option(description: str, *default: Any, **metadata: Any) -> Any:
    """Declare a hyperparameter that is passed to the network's constructor under its own name."""
    return declare_option(description, *default, is_network_option=True, **metadata)


@dataclass(frozen=True)
class Hyperparameters:
    """The settings of a run. Each field is the train.py option of the same name; docs/training.md lists them.

    Start from `defaults()`, and change fields with `dataclasses.replace`. Checkpoints store the field names, so a new
    field needs the default that reproduces the behaviour of older checkpoints.
    """

    layers: int = _declare_network_option("number of convolutions; for appnp, of linear layers", type=DEPTH)
    hidden: int = _declare_network_option("width between convolutions", type=COUNT)
    dropout: float = _declare_network_option("dropout between convolutions", type=FRACTION)
    input_dropout: float = _declare_network_option("dropout on the input features", type=FRACTION)
    lr: float = declare_option("Adam's learning rate", type=POSITIVE)
    weight_decay: float = declare_option("L2 penalty on all parameters", type=NON_NEGATIVE)
    epochs: int = declare_option("passes over the training set", type=COUNT)
    norm: str = _declare_network_option("normalisation after each hidden convolution", "none", choices=NORMS)
    skip: str = _declare_network_option("add each convolution's input to its output", "none", choices=SKIPS)
    head: str = _declare_network_option(
        "the output layer: the last convolution, or a linear layer", "conv", choices=HEADS
    )
    fanout: tuple[int, ...] = declare_option(
        "train on mini-batches: the neighbours to sample for each hop, starting at the seeds; -1 takes all "
        "(default: full batch)",
        (),
        type=FANOUT,
        nargs="+",
        metavar="K",
    )
    batch_size: int = declare_option("with --fanout: seeds of each process in a step", 1024, type=COUNT)
    # These four are None unless the network's constructor takes them.
    heads: int | None = _declare_network_option("attention heads, which share the width --hidden", None, type=COUNT)
    attention_dropout: float | None = _declare_network_option("dropout on the attention weights", None, type=FRACTION)
    hops: int | None = _declare_network_option("propagation steps", None, type=DEPTH)
    teleport: float | None = _declare_network_option("teleport probability of each step", None, type=FRACTION)
    early_stopping_epochs: int | None = declare_option(
        "stop after N epochs without a better validation score (default: never)", None, type=COUNT, metavar="N"
    )
    lr_schedule: str | None = declare_option(
        "cosine and linear decay to 0 over --epochs; plateau halves the rate when the validation score stalls "
        "(default: constant)",
        None,
        choices=LR_SCHEDULES,
    )
    clip_norm: float | None = declare_option(
        "maximum L2 norm of all gradients together (default: no clipping)", None, type=POSITIVE
    )

    def get_network_options(self) -> dict[str, Any]:
        """Return the constructor arguments among the fields, without those that are None."""
        return {name: value for name in NETWORK_OPTIONS if (value := getattr(self, name)) is not None}


NETWORK_OPTIONS = [option.name for option in fields(Hyperparameters) if option.metadata.get("is_network_option")]
MODEL_SPECIFIC_OPTIONS = [
    option.name for option in fields(Hyperparameters) if option.name in NETWORK_OPTIONS and option.default is None
]

# Chosen by mean validation accuracy over GCN and SAGE; for the citation graphs, over Cora and CiteSeer too.
_DIGITS = Hyperparameters(layers=4, hidden=64, dropout=0.5, input_dropout=0.2, lr=0.01, weight_decay=5e-4, epochs=200)
_CITATIONS = replace(_DIGITS, layers=2, dropout=0.8, input_dropout=0.8)
# From Veličković and others (2018) for Cora and CiteSeer, with a fixed epoch count instead of their early stopping.
_CITATION_ATTENTION = replace(
    _CITATIONS, dropout=0.6, input_dropout=0.6, lr=0.005, epochs=500, heads=8, attention_dropout=0.6
)
# OGB's full-batch baselines: examples/nodeproppred/*/gnn.py in its repository. It has none for papers100M.
_OGB = Hyperparameters(layers=3, hidden=256, dropout=0.5, input_dropout=0.0, lr=0.01, weight_decay=0.0, epochs=300)
# The same network as for OGB, so that timings are comparable. Timing needs few epochs.
_GENERATED = replace(_OGB, epochs=50)
# The skip connection preserves a node's features where its neighbours belong to other classes.
USER_DATA_DEFAULTS = replace(_DIGITS, layers=2, input_dropout=0.0, skip="linear", head="linear")

DEFAULTS: dict[str, Hyperparameters] = {
    "digits": _DIGITS,
    **dict.fromkeys(planetoid.NAMES, _CITATIONS),
    "ogbn-arxiv": replace(_OGB, norm="batch", epochs=500),
    "ogbn-products": _OGB,
    "ogbn-proteins": replace(_OGB, dropout=0.0, epochs=1000),
    "ogbn-papers100M": _OGB,
    **dict.fromkeys(generated.SHAPES, _GENERATED),
}


def get_model_defaults(model: str) -> dict[str, Any]:
    """Return the `MODEL_SPECIFIC_OPTIONS` of a built-in `model` with their defaults; empty for any other name."""
    arguments = get_constructor_defaults(NETWORKS[model]) if model in NETWORKS else {}
    return {name: arguments[name] for name in MODEL_SPECIFIC_OPTIONS if name in arguments}


def list_models_with_option(name: str) -> list[str]:
    return [model for model in NETWORKS if name in get_model_defaults(model)]


def describe_default(name: str) -> str | None:
    """Return the defaults of the hyperparameter `name` for `--help`, or None if it is unset by default."""
    if models := list_models_with_option(name):
        return f"{get_model_defaults(models[0])[name]}; for {' and '.join(models)} only"
    if (default := getattr(USER_DATA_DEFAULTS, name)) in (None, ()):
        return None
    exceptions: dict[object, list[str]] = {}
    for dataset, settings in DEFAULTS.items():
        if (value := getattr(settings, name)) != default:
            exceptions.setdefault(value, []).append(dataset)
    parts = [str(default)]
    for value, datasets in exceptions.items():
        for group, members in (("Planetoid", planetoid.NAMES), ("OGB", ogb.NAMES), ("generated", generated.SHAPES)):
            if set(members) <= set(datasets):
                datasets[:] = [*(dataset for dataset in datasets if dataset not in members), group]
        parts.append(f"{value} for {', '.join(datasets)}")
    return "; ".join(parts)


def get_depth_option(model: str) -> str:
    """Return the name of the hyperparameter that sets the number of hops, and so the length of a fanout."""
    return "hops" if "hops" in get_model_defaults(model) else "layers"


def defaults(dataset: str | None, fanout: Sequence[int] = (), model: str = "gcn") -> Hyperparameters:
    """Return the hyperparameters that train.py uses unless options change them.

    Args:
        dataset: A key of `DEFAULTS`, or None for a user's data.
        fanout: The neighbours to sample for each hop. Its length sets the network's depth. Empty for full batch.
        model: A key of `NETWORKS`. Any other name gets the defaults that all models share.

    Returns:
        The hyperparameters.

    >>> settings = defaults("cora", fanout=[10, 5, 5], model="gat")
    >>> settings.layers, settings.heads
    (3, 8)
    """
    settings = replace(USER_DATA_DEFAULTS if dataset is None else DEFAULTS[dataset], **get_model_defaults(model))
    if dataset in planetoid.NAMES and settings.heads:
        settings = _CITATION_ATTENTION
    if model == "appnp":  # its layers are already linear
        settings = replace(settings, skip="none", head="conv")
    if not fanout:
        return settings
    if dataset in (*ogb.NAMES, *generated.SHAPES):  # an epoch has many updates, so it needs fewer and smaller ones
        settings = replace(settings, epochs=20, lr=0.003)
    depth: dict[str, Any] = {get_depth_option(model): len(fanout)}
    return replace(settings, fanout=tuple(fanout), **depth)
