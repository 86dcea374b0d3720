"""A nearest-neighbour graph over scikit-learn's handwritten digits, which needs no download."""

import torch
from sklearn.datasets import load_digits as load_images

from gnnsparse.datasets.adjacency import build_undirected_adjacency
from gnnsparse.datasets.node_data import NodeData
from gnnsparse.datasets.splits import draw_per_class_split

NEIGHBOUR_COUNT = 10
TRAIN_PER_CLASS = 5  # few enough that the graph improves accuracy
VALID_PER_CLASS = 30
MAX_PIXEL = 16


def load_digits() -> NodeData:
    """Load 1,797 images of 8 x 8 pixels in 10 classes, each linked to its 10 nearest neighbours.

    Returns:
        The graph on the CPU, with ``(1797, 64)`` features in [0, 1]. Each class has 5 training and 30 validation nodes.

    >>> load_digits().x.shape
    torch.Size([1797, 64])
    """
    images, labels = load_images(return_X_y=True)
    pixels, y = torch.from_numpy(images), torch.from_numpy(labels).long()

    # Pixels are integers, so many distances tie. A stable sort gives the same graph on every machine.
    distance = torch.cdist(pixels, pixels).fill_diagonal_(torch.inf)
    nearest = distance.argsort(dim=1, stable=True)[:, :NEIGHBOUR_COUNT]
    image_ids = torch.arange(len(y)).repeat_interleave(NEIGHBOUR_COUNT)

    return NodeData(
        adj=build_undirected_adjacency(image_ids, nearest.flatten(), len(y)),
        x=(pixels / MAX_PIXEL).float(),
        y=y,
        num_classes=int(y.max()) + 1,
        split=draw_per_class_split(y, TRAIN_PER_CLASS, VALID_PER_CLASS, seed=0),
    )
