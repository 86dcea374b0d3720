"""Load a graph once on each machine, so that its processes share one copy."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from platformdirs import user_cache_path

from gnnsparse import SparseTensor
from gnnsparse.datasets.dataset import Dataset
from gnnsparse.datasets.node_data import NodeData
from gnnsparse.datasets.splits import Split
from gnnsparse.datasets.staging import create_staging_directory
from gnnsparse.models.errors import TrainingError
from gnnsparse.models.training.context import DistributedContext
from gnnsparse.pattern import Pattern


def load_shared(load: Callable[[], Dataset], is_mapped: bool, context: DistributedContext) -> Dataset:
    """Return `load()` on every rank. Unless it `is_mapped`, one rank writes it to a file that all ranks map.

    In that case only each machine's first rank has the ids, class names and notes.
    """
    if not context.is_distributed:
        return load()
    dataset = load() if context.local_rank == 0 else None  # the others would download and parse it again
    if is_mapped:
        context.barrier()
        return dataset or load()
    with ExitStack() as stack:
        path = _write_arrays(dataset, stack) if dataset else ""
        path = os.fsdecode(context.all_gather_bytes(os.fsencode(path))[context.rank - context.local_rank])
        content = torch.load(path, mmap=True, weights_only=True)
        context.barrier()  # the file is unlinked next; its content lives until the last process unmaps it
    adj = SparseTensor._of(Pattern(content["rowptr"], content["col"], len(content["y"])), content["value"])
    split, *splits = (Split(*parts) for parts in content["splits"])
    data = NodeData(adj, content["x"], content["y"], content["classes"], split)
    return replace(dataset, data=data) if dataset else Dataset(content["name"], data, splits=splits)


def _write_arrays(dataset: Dataset, stack: ExitStack) -> str | Path:
    data = dataset.data.to(torch.device("cpu"), torch.float32)
    pattern, splits = data.adj.storage.pattern, [tuple(split) for split in (data.split, *dataset.splits)]
    content = {
        "rowptr": pattern.rowptr,
        "col": pattern.col,
        "value": data.adj.storage.read_value(),
        "x": data.x,
        "y": data.y,
        "splits": splits,
    }
    directory = user_cache_path("gnnsparse") / "shared"
    try:
        path = stack.enter_context(create_staging_directory(directory / "graph")) / "arrays.pt"
        torch.save({**content, "name": dataset.name, "classes": data.num_classes}, path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter
        raise TrainingError(
            f"cannot share the graph through {directory} (set XDG_CACHE_HOME to change it): {error}"
        ) from error
    return path
