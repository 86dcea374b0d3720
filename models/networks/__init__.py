"""The networks that train.py offers, and the construction of a network from a name or a class."""

import inspect
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from gnnsparse.models.errors import TrainingError
from gnnsparse.models.networks.appnp import APPNPNetwork
from gnnsparse.models.networks.gat import GAT, GATv2
from gnnsparse.models.networks.gcn import GCN
from gnnsparse.models.networks.gin import GIN
from gnnsparse.models.networks.sage import SAGE
from gnnsparse.models.networks.stack import ConvStack
from gnnsparse.nn import MessagePassing

NETWORKS: dict[str, type[ConvStack]] = {
    "gcn": GCN,
    "sage": SAGE,
    "gat": GAT,
    "gatv2": GATv2,
    "gin": GIN,
    "appnp": APPNPNetwork,
}
# PyG's names for two of the options, which a constructor may use instead.
PARAMETER_ALIASES = {"hidden_channels": "hidden", "num_layers": "layers"}


def import_network_class(model: str) -> type[nn.Module]:
    """Return the class for a key of `NETWORKS`, or import `package.module:Class`.

    The working directory is searched last. Never pass a name that was read from a checkpoint: importing runs code.
    """
    if model in NETWORKS:
        return NETWORKS[model]
    if ":" not in model:
        raise TrainingError(f"model must be one of {', '.join(NETWORKS)}, or package.module:Class; got {model!r}")
    if (directory := str(Path.cwd())) not in sys.path:  # a console script's path does not include it
        sys.path.append(directory)
    try:
        network_class = pkgutil.resolve_name(model)
    except (ImportError, AttributeError, ValueError) as error:
        raise TrainingError(f"cannot import model {model}: {error}") from error
    if not (isinstance(network_class, type) and issubclass(network_class, nn.Module)):
        raise TrainingError(f"model {model} must be a subclass of torch.nn.Module; got {network_class!r}")
    return network_class


def get_constructor_defaults(network_class: type[nn.Module]) -> dict[str, Any]:
    """Return the constructor's parameters with their defaults, under the names of the options that set them."""
    return {PARAMETER_ALIASES.get(name, name): default for name, default in _list_parameters(network_class).items()}


def _list_parameters(network_class: type[nn.Module]) -> dict[str, Any]:
    """Return the named constructor parameters with their defaults, following `**kwargs` into the base classes."""
    defaults: dict[str, Any] = {}
    for base in (ConvStack if issubclass(network_class, MessagePassing) else network_class).__mro__:
        if "__init__" not in vars(base) or base is nn.Module:
            continue
        parameters = inspect.signature(vars(base)["__init__"]).parameters
        defaults = {name: parameter.default for name, parameter in parameters.items()} | defaults
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
    return defaults


def build_network(
    network_class: type[nn.Module], in_channels: int, out_channels: int, options: Mapping[str, Any]
) -> nn.Module:
    """Construct a network.

    Args:
        network_class: A network, constructed as `network_class(in_channels, out_channels, **options)`, or a
            `MessagePassing` layer, which becomes the convolution of a `ConvStack`. A constructor may also have PyG's
            parameters `(in_channels, hidden_channels, num_layers, out_channels)`, in any order.
        in_channels: The width of the input features.
        out_channels: The width of the output.
        options: Keyword arguments. Those that the constructor does not name are omitted.

    Returns:
        The network, on the default device.
    """
    parameters, sizes = _list_parameters(network_class), [in_channels, out_channels]
    arguments = {name: options[key] for name in parameters if (key := PARAMETER_ALIASES.get(name, name)) in options}
    is_layer = issubclass(network_class, MessagePassing)
    if not is_layer and {"in_channels", "out_channels"} <= inspect.signature(network_class).parameters.keys():
        sizes, arguments = [], arguments | {"in_channels": in_channels, "out_channels": out_channels}
    try:
        inspect.signature(network_class).bind(*sizes, **({} if is_layer else arguments))
    except TypeError as error:
        raise TrainingError(
            f"{network_class.__name__} cannot be constructed from (in_channels, out_channels, **settings): {error}"
        ) from error
    if is_layer:
        return ConvStack(in_channels, out_channels, conv=network_class, **arguments)
    return network_class(*sizes, **arguments)


def is_capturable(network: nn.Module) -> bool:
    """Return whether the class of `network` itself declares that a CUDA graph may replay it.

    The declaration is not inherited, because a replay would skip any Python logic that a subclass adds.
    """
    return bool(vars(type(network)).get("is_capturable"))
