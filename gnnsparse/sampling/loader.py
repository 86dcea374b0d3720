"""Splits seeds into batches, and samples each batch's neighbourhood hop by hop."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnsparse.block import Block
from gnnsparse.degrees import GraphDegrees
from gnnsparse.kernels.memory import allocate_empty, check_storage_size
from gnnsparse.sampling.arrays import Array, GraphInput, as_tensor, validate_graph
from gnnsparse.sampling.overlap import prefetch_in_thread, produce_on_side_stream
from gnnsparse.structure.arguments import validate_integer, validate_mask
from gnnsparse.structure.build import check_device
from gnnsparse.structure.sample import draw_seed, sample_block, validate_count, validate_nodes
from gnnsparse.tensor import SparseTensor


class Batch(NamedTuple):
    """The sampled neighbourhood of some seeds.

    Attributes:
        adjs: The ``(targets, sources)`` matrix of each layer, first layer first. Its targets are its first sources.
        nodes: The ids of the first layer's sources in the full graph. Those of later layers are prefixes of them.
        seeds: The ids of the last layer's targets.
        x: ``features[nodes]``, or None if the loader has no features.
        blocks: ``adjs`` as blocks, which every layer accepts: ``x = conv(x, block)``.
    """

    adjs: list[SparseTensor]
    nodes: Tensor
    seeds: Tensor
    x: Tensor | None
    blocks: list[Block]

    def get_tensors(self) -> list[Tensor]:
        """Return all tensors that the batch owns."""
        matrix_tensors = [tensor for adj in self.adjs for tensor in adj.storage._get_tensors()]
        return [*matrix_tensors, self.nodes, *([] if self.x is None else [self.x])]


class NeighborLoader:
    """Iterates over batches of seeds with uniformly sampled neighbours.

    Batches depend only on ``seed``, ``epoch``, ``rank`` and ``world_size``. Each iteration adds 1 to ``epoch``.

    Args:
        graph: A square matrix whose rows are targets, or CSR arrays ``(rowptr, col[, value])``, which are read in
            place and may be memory-mapped. Sampling runs on the graph's device.
        fanouts: The number of neighbours for each seed, then for each node sampled so far, and so on; -1 for all.
        seeds: Node ids or a mask; by default all nodes.
        batch_size: The number of seeds in a batch of each rank.
        features: An array of shape ``(nodes, ...)``, on either device or memory-mapped.
        replace: Whether to sample with replacement.
        shuffle: Whether to shuffle the seeds in every epoch.
        seed: The random seed; by default drawn from torch's generator.
        device: The device of the batches; by default that of the graph.
        rank: This process's rank.
        world_size: The number of processes that share each step's seeds.

    Example:
        >>> ring = SparseTensor(row=torch.arange(100), col=torch.arange(100).roll(1))
        >>> batch = next(iter(NeighborLoader(ring, [5, 5], torch.tensor([10, 20]), features=torch.zeros(100, 8))))
        >>> batch.nodes.tolist(), [adj.sparse_sizes() for adj in batch.adjs], batch.x.shape
        ([10, 20, 9, 19, 8, 18], [(4, 6), (2, 4)], torch.Size([6, 8]))
    """

    def __init__(
        self,
        graph: GraphInput,
        fanouts: Sequence[int],
        seeds: Array | None = None,
        batch_size: int = 1024,
        *,
        features: Array | None = None,
        replace: bool = False,
        shuffle: bool = False,
        seed: int | None = None,
        device: torch.device | str | int | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self._graph = validate_graph(graph)
        node_count, self._graph_device = self._graph.adjacency.row_count, self._graph.adjacency.col.device
        if not isinstance(fanouts, Sequence) or not fanouts:
            raise ValueError(f"fanouts must be a list with a number for each layer, such as [15, 10]; got {fanouts!r}")
        self.fanouts = [validate_count("each fan-out", fanout, -1) for fanout in fanouts]
        self.batch_size = validate_count("batch_size", batch_size, 1)
        self.rank, self.world_size = validate_integer("rank", rank), validate_count("world_size", world_size, 1)
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank must be between 0 and {self.world_size - 1}; got {rank}")
        if seed is None and shuffle and self.world_size > 1:
            raise ValueError("with shuffle, every rank must be given the same seed, or some nodes would be left out")
        self.seed = draw_seed() if seed is None else validate_integer("seed", seed)
        self.replace, self.shuffle, self.epoch = bool(replace), bool(shuffle), 0
        self.seeds = _validate_seeds(seeds, node_count, self._graph_device)
        self._has_repeated_seeds = seeds is not None and self.seeds.unique().size(0) < self.seeds.size(0)
        self.features = None if features is None else as_tensor("features", features)
        if self.features is not None and self.features.shape[:1] != (node_count,):
            raise ValueError(
                f"features must have {node_count} rows, one for each node; got {tuple(self.features.shape)}"
            )
        self.device = self._graph_device if device is None else torch.empty(0, device=device).device
        check_device(self.device)
        self._degrees: GraphDegrees | None = None

    def __len__(self) -> int:
        return -(-self.seeds.size(0) // (self.batch_size * self.world_size))

    def __iter__(self) -> Iterator[Batch]:
        epoch, self.epoch = self.epoch, self.epoch + 1
        values = self._graph.gather_values(self.seeds[:0])
        if self._degrees is None or values is not None:  # Weights may have changed since the previous epoch.
            self._degrees = self._graph.create_degrees(self.device)
        batches, inputs = self._iterate_batches(epoch), [values, self.features]
        if self.device.type == "cpu" or any(tensor is not None and tensor.requires_grad for tensor in inputs):
            return batches  # Learned inputs must be read after the previous step's update.
        is_host_work = self._graph_device.type == "cpu" or (self.features is not None and self.features.is_cpu)
        return produce_on_side_stream(
            batches, self.device, Batch.get_tensors, prefetch_in_thread if is_host_work else iter
        )

    def _iterate_batches(self, epoch: int) -> Iterator[Batch]:
        def create_generator(*key: int) -> np.random.Generator:
            return np.random.default_rng([self.seed % 2**64, epoch, *key])

        seeds, seeds_per_step = self.seeds, self.batch_size * self.world_size
        if self.shuffle:
            seeds = seeds.index_select(
                0, torch.from_numpy(create_generator(0).permutation(len(seeds))).to(seeds.device)
            )
        hop_seeds = create_generator(1, self.rank).integers(2**63, size=(len(self), len(self.fanouts)))
        for step in range(len(self)):
            step_seeds = seeds[step * seeds_per_step : (step + 1) * seeds_per_step]
            if self.world_size > 1:
                step_seeds = step_seeds.tensor_split(self.world_size)[self.rank]
            yield self._sample_batch(step_seeds, hop_seeds[step].tolist())

    def _sample_batch(self, seeds: Tensor, hop_seeds: list[int]) -> Batch:
        graph, nodes, adjs = self._graph, seeds, []
        for fanout, seed in zip(self.fanouts, hop_seeds, strict=True):
            pattern, entry_ids, nodes = sample_block(graph.adjacency, nodes, fanout, self.replace, seed)
            adj = SparseTensor._of(pattern, graph.gather_values(entry_ids))
            if self._has_repeated_seeds:
                adj = _move_self_loops_to_diagonal(adj, nodes)
            adjs.append(adj if self.device == self._graph_device else adj.to(self.device))
        x = None if self.features is None else self._gather_features(self.features, nodes)
        sources = nodes = nodes.to(self.device)
        adjs, blocks = adjs[::-1], []
        for adj, fanout in zip(adjs, reversed(self.fanouts), strict=True):
            blocks.append(Block(adj, sources, degrees=self._degrees, is_sampled=fanout >= 0))
            sources = sources[: blocks[-1].target_count]
        return Batch(adjs, nodes, sources, x, blocks)

    def _gather_features(self, features: Tensor, nodes: Tensor) -> Tensor:
        check_storage_size(features)
        nodes, shape = nodes.to(features.device), (nodes.size(0), *features.shape[1:])
        if features.is_cuda or features.requires_grad:
            return features.index_select(0, nodes).to(self.device)
        if self.device.type == "cpu":
            return torch.index_select(
                features, 0, nodes, out=allocate_empty(features, shape, features.dtype, pooled=False)
            )
        pinned = torch.empty(shape, dtype=features.dtype, device="cpu", pin_memory=True)
        return torch.index_select(features, 0, nodes, out=pinned).to(self.device, non_blocking=True)


def _move_self_loops_to_diagonal(adj: SparseTensor, nodes: Tensor) -> SparseTensor:
    """A repeated seed has several columns, and layers recognise its self-loop only in that of the row itself."""
    row, col = adj.storage.row(), adj.storage.col()
    col = torch.where(nodes[row] == nodes[col], row, col)
    return SparseTensor(row=row, col=col, value=adj.storage.read_value(), sparse_sizes=adj.sparse_sizes()).clone()


def _validate_seeds(seeds: Array | None, node_count: int, device: torch.device) -> Tensor:
    if seeds is None:
        return torch.arange(node_count, device=device)
    seeds = as_tensor("seeds", seeds)
    if seeds.dtype is torch.bool:
        return validate_mask(seeds, node_count, device).nonzero().squeeze(1)
    seed_ids = validate_nodes(seeds, node_count, device)
    if seeds.numel() and int(seeds.min()) < 0:
        raise IndexError(f"seeds must not be negative; got {int(seeds.min())}")
    return seed_ids.clone()
