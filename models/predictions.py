"""Predict with a checkpoint."""

from torch import Tensor, nn

from gnnsparse.datasets.dataset import Dataset
from gnnsparse.datasets.node_data import NodeData
from gnnsparse.models.checkpoint import Checkpoint
from gnnsparse.models.errors import TrainingError
from gnnsparse.models.tasks.node import NodeTask
from gnnsparse.models.training.context import SINGLE_PROCESS
from gnnsparse.models.training.hardware import get_feature_dtype


def predict(
    checkpoint: Checkpoint, data: NodeData, precision: str = "32", *, network_class: type[nn.Module] | None = None
) -> Tensor:
    """Compute the logits of every node.

    Args:
        checkpoint: The result of `load_checkpoint`.
        data: A graph whose features are encoded as in training. Its edge weights are used if training used any.
        precision: "32", "bf16", "fp16" or "bf16-true".
        network_class: The class that was trained, unless it is built in.

    Returns:
        `(nodes, classes)` in fp32, on the device of the features. For a streamed graph, `precision` sets the dtype.
    """
    info = checkpoint.info
    if data.num_features != info.num_features:
        raise TrainingError(
            f"the checkpoint takes {info.num_features:,} features, but the graph has {data.num_features:,}"
        )
    if info.is_weighted and not data.is_weighted:
        raise TrainingError("the checkpoint was trained with edge weights, but the graph has none")
    if data.is_weighted and not info.is_weighted:
        data = data._replace(adj=data.adj.set_value(None, layout="coo"))
    dataset = Dataset(info.dataset, data).to(data.y.device, get_feature_dtype(precision), data.is_streamed)
    return NodeTask(dataset).predict(checkpoint.network(network_class), precision, SINGLE_PROCESS)
