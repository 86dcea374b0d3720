"""Builds an adjacency matrix from raw edges."""

import numpy as np
import torch
from torch import Tensor

from gnnsparse import SparseTensor
from gnnsparse.datasets.dataset import WeightMode
from gnnsparse.datasets.errors import DatasetError

FP32 = torch.finfo(torch.float32)
WEIGHT_REQUIREMENT = "but an edge weight must be finite and at least 0; correct it, or train with --unweighted"


def build_undirected_adjacency(source: Tensor, target: Tensor, num_nodes: int) -> SparseTensor:
    """Return the (N, N) pattern with both directions of each of the (E,) edges, without repeats or self-loops."""
    return SparseTensor(row=target, col=source, sparse_sizes=(num_nodes, num_nodes)).remove_diag().to_symmetric()


def find_invalid_weights(weights: np.ndarray) -> np.ndarray:
    """Return a mask of the weights that are negative, NaN or too large for float32."""
    return ~((weights >= 0) & (weights <= np.float32(FP32.max)))


def select_weight_mode(mode: WeightMode | None, has_weights: bool, is_binary: bool, source: object) -> WeightMode:
    """Return `mode`, or infer it if it is None. `is_binary` says that all weights are 0 or 1."""
    if mode == "values" and not has_weights:
        raise DatasetError(f"{source}: has no edge weights, but the checkpoint was trained with them")
    return mode or ("values" if has_weights and not is_binary else "binary")


def merge_edges(
    adj: SparseTensor, directed: bool, mode: WeightMode | None, source: object
) -> tuple[SparseTensor, WeightMode, str]:
    """Return the adjacency to train on, its weight mode, and a note that accounts for every edge.

    A weight of 0 is no edge. The weights of repeated edges are summed. Unless the graph is `directed`, both directions
    of an edge get the larger of their sums, so that listing an edge once or in both directions gives the same graph.

    Args:
        adj: An entry `[target, source]` for each edge, with valid float64 weights or without values.
        directed: Whether to leave the edges unmirrored.
        mode: The weight mode of a checkpoint, or None to infer it.
        source: The file, for error messages.
    """
    note = f"Edges: {adj.nnz():,}, {'directed' if directed else 'used in both directions'}"
    weights = None if mode == "ignored" else adj.storage.value()
    is_binary = weights is None or bool(((weights == 0) | (weights == 1)).all())
    mode = select_weight_mode(mode, weights is not None, is_binary, source)
    if weights is not None and (zero_count := int((weights == 0).sum())):
        adj = adj.masked_select_nnz(weights != 0, layout="coo")
        note += f"; {zero_count:,} of weight 0 dropped"
    merged = (adj if mode == "values" else adj.set_value(None, layout="coo")).coalesce()
    row, col, sums = merged.coo()
    if repeat_count := adj.nnz() - merged.nnz():
        note += f"; {repeat_count:,} repeats {'count once' if sums is None else 'add their weights'}"
    if loop_count := int((row == col).sum()):
        note += f"; {loop_count:,} self-loops kept"
    if sums is not None:
        if (sums > FP32.max).any():
            raise DatasetError(f"{source}: the weights of a repeated edge sum to {float(sums.max())}, beyond float32")
        merged = merged.set_value(sums.clamp(min=FP32.tiny).float(), layout="coo")
        note += f"; weights from {float(sums.min()):g} to {float(sums.max()):g}" if len(sums) else ""
    return merged if directed else merged.to_symmetric("max"), mode, note
