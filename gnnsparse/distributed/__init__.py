"""Exact full-batch training on torch.distributed: each rank holds consecutive rows of the graph and their features."""

from gnnsparse.distributed.batch_norm import SyncBatchNorm, sync_batch_norm
from gnnsparse.distributed.collectives import gather_rows, sum_over_ranks, summing_ddp
from gnnsparse.distributed.partition import Partition

__all__ = ["Partition", "SyncBatchNorm", "gather_rows", "sum_over_ranks", "summing_ddp", "sync_batch_norm"]
