"""The ranks that train together, and the collectives on which they coordinate."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from gnnsparse.distributed import gather_rows, sum_over_ranks


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and process groups. The default is a single process, for which no method communicates."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # on its machine
    local_world_size: int = 1
    group: dist.ProcessGroup | None = None  # for tensors on the training device
    control_group: dist.ProcessGroup | None = None  # on the CPU, with a timeout that outlasts a download

    @property
    def is_distributed(self) -> bool:
        return self.group is not None

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0, the only one that reads and writes the output directory."""
        return self.rank == 0

    def all_gather_bytes(self, message: bytes) -> list[bytes]:
        """Return every rank's `message`. Unlike torch's object collectives, this unpickles nothing."""
        if not self.is_distributed:
            return [message]
        lengths = gather_rows(torch.tensor([len(message)]), self.control_group).tolist()
        joined = gather_rows(torch.from_numpy(np.frombuffer(message, dtype=np.uint8).copy()), self.control_group)
        return [part.numpy().tobytes() for part in joined.split(lengths)]

    def reduce_any(self, *flags: bool) -> list[bool]:
        """Return, for each of `flags`, whether it is true on any rank."""
        if not self.is_distributed:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int64)
        dist.all_reduce(counts, group=self.control_group)
        return (counts > 0).tolist()

    def reduce_sum(self, tensor: Tensor) -> Tensor:
        """Return the sum over the ranks of a `tensor` on the training device."""
        return sum_over_ranks(tensor, self.group) if self.is_distributed else tensor

    def barrier(self) -> None:
        self.reduce_any(False)  # dist.barrier would pick a GPU by a heuristic

    def seed_epoch(self, seed: int, epoch: int) -> None:
        """Give each rank its own random stream for `epoch`, so that no checkpoint needs every rank's generator."""
        torch.manual_seed(int(np.random.SeedSequence([seed, epoch, self.rank]).generate_state(1, np.uint64)[0]))


SINGLE_PROCESS = DistributedContext()
