"""The operator that PyG's NeighborLoader calls for a homogeneous graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gnnsparse.kernels.sample import sample_hop
from gnnsparse.pattern import expand_rowptr
from gnnsparse.sampling.arrays import validate_graph
from gnnsparse.structure.sample import draw_seed, find_induced_entries, validate_count, validate_nodes


def neighbor_sample(
    colptr: Tensor, row: Tensor, input_node: Tensor, num_neighbors: Sequence[int], replace: bool, directed: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return ``(node, source, target, edge)``. A node's neighbours are sampled once, in the hop after it is reached."""
    graph = validate_graph((colptr.contiguous(), row.contiguous())).adjacency
    nodes, first_target = validate_nodes(input_node, graph.row_count, row.device), 0
    hops = [[nodes.new_empty(0)] * 3]
    for count in num_neighbors:
        hop = sample_hop(graph, nodes, first_target, validate_count("num_neighbors", count, -1), replace, draw_seed())
        hops.append([hop.col, expand_rowptr(hop.rowptr, hop.col.size(0)) + first_target, hop.entry_ids])
        nodes, first_target = hop.nodes, nodes.size(0)
    if not directed:
        rowptr, col, entry_ids = find_induced_entries(graph, nodes)
        hops[1:] = [[col, expand_rowptr(rowptr, col.size(0)), entry_ids]]
    source, target, edge = (torch.cat(parts) for parts in zip(*hops, strict=True))
    return nodes, source, target, edge
