"""Start the ranks with torch.multiprocessing, or join those that torchrun has started.

Lightning's own launcher would listen on every interface, and kills the other ranks without a message when one dies.
"""

import gc
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessContext, ProcessExitedException

from gnnsparse.kernels import host_memory
from gnnsparse.models.errors import CommunicationError, TrainingError, format_user_error
from gnnsparse.models.training.context import SINGLE_PROCESS, DistributedContext

type Worker = Callable[[DistributedContext], None]
CONTROL_GROUP_TIMEOUT = timedelta(days=1)  # for the one rank that downloads and parses a data set
GRACE_SECONDS = 5  # for the other ranks to detect a failure before they are terminated
MIN_PROCESS_BYTES = 100 << 20  # less than any process that has imported torch
RENDEZVOUS_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")
RESUME_HINT = "the same command with --resume continues from the last checkpoint"


def run_on_all_ranks(worker: Worker, device_type: str, device_count: int | None, machine_count: int | None) -> None:
    """Call the picklable `worker` in each of this machine's `device_count` processes."""
    if not dist.is_torchelastic_launched():
        if (device_count or 1) * (machine_count or 1) == 1:
            return worker(SINGLE_PROCESS)
        return spawn_ranks(worker, device_type, device_count or 1, machine_count or 1)
    world_size, local_world_size = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if world_size % local_world_size:
        raise TrainingError(
            f"every machine needs the same number of processes, but this one has {local_world_size} of {world_size}"
        )
    for name, requested, actual in (
        ("devices", device_count, local_world_size),
        ("num-nodes", machine_count, world_size // local_world_size),
    ):
        if requested not in (None, actual):
            raise TrainingError(f"--{name} is {requested}, but torchrun started {actual}; omit the option")
    _require_devices(device_type, local_world_size)
    return worker(SINGLE_PROCESS) if world_size == 1 else _run_in_process_group(worker, device_type, "env://")


def spawn_ranks(worker: Worker, device_type: str, device_count: int, machine_count: int) -> None:
    """Start this machine's processes and wait for them. If one fails, the others are terminated."""
    _require_devices(device_type, device_count)
    first_rank = _get_node_rank(machine_count) * device_count
    thread_count = torch.get_num_threads() // (1 if "OMP_NUM_THREADS" in os.environ else device_count)
    rank_variables = {
        "WORLD_SIZE": device_count * machine_count,
        "LOCAL_WORLD_SIZE": device_count,
        "GROUP_RANK": first_rank // device_count,
    }
    environment = {**os.environ, **rank_variables, "OMP_NUM_THREADS": max(thread_count, 1)}
    # A fork server imports the libraries once for all ranks. CUDA is not safe across a fork.
    method = "spawn" if device_type == "cuda" else "forkserver"
    multiprocessing.set_forkserver_preload(["gnnsparse.train"])
    with tempfile.TemporaryDirectory(prefix="gnnsparse-") as name:
        directory = Path(name)
        init_method = (directory / "store").as_uri() if machine_count == 1 else "env://"  # a file needs no open port
        arguments = worker, device_type, init_method, first_rank, environment, directory
        ranks = torch.multiprocessing.start_processes(
            _run_rank, arguments, device_count, join=False, start_method=method
        )
        with _forward_signals(ranks) as signals:
            try:
                while not ranks.join(grace_period=GRACE_SECONDS):
                    pass
            except ProcessExitedException as first_exit:
                raise TrainingError(
                    _describe_failure(ranks, first_exit, first_rank, directory, bool(signals))
                ) from None


def _require_devices(device_type: str, device_count: int) -> None:
    if device_type == "cuda" and device_count > (gpu_count := torch.cuda.device_count()):
        raise TrainingError(
            f"{device_count} processes need a GPU each, but torch finds {gpu_count}; or pass --accelerator cpu"
        )
    if (required := device_count * MIN_PROCESS_BYTES) > host_memory.get_total_bytes():
        raise TrainingError(
            f"{device_count:,} processes need at least {required / 1e9:,.1f} GB, more than this machine has"
        )


def _get_node_rank(machine_count: int) -> int:
    if machine_count == 1:
        return 0
    if missing := [name for name in RENDEZVOUS_VARIABLES if not os.environ.get(name)]:
        raise TrainingError(f"--num-nodes needs {', '.join(missing)} in the environment of each machine, or torchrun")
    if (node_rank := os.environ["NODE_RANK"]) not in map(str, range(machine_count)):
        raise TrainingError(f"NODE_RANK must be an integer from 0 to {machine_count - 1}, but is {node_rank!r}")
    return int(node_rank)


def _run_rank(
    local_rank: int,
    worker: Worker,
    device_type: str,
    init_method: str,
    first_rank: int,
    environment: Mapping[str, object],
    directory: Path,
) -> None:
    """The entry point of a spawned rank. It writes any error to `directory`, so that the parent prints only one."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    rank = first_rank + local_rank
    os.environ.clear()  # a fork server keeps the environment of the first launch
    os.environ.update({key: str(value) for key, value in environment.items()})
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank))
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    try:
        _run_in_process_group(worker, device_type, init_method)
    except (Exception, KeyboardInterrupt) as error:
        if (message := format_user_error(error)) is None:
            traceback.print_exc()
            message = f"rank {rank} failed with {error!r}"
        (directory / f"{rank}.{'effect' if isinstance(error, CommunicationError) else 'cause'}").write_text(
            message, "utf-8"
        )
        sys.exit(1)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_in_process_group(worker: Worker, device_type: str, init_method: str) -> None:
    rank, world_size, local_rank, local_world_size = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    if world_size == local_world_size:  # both backends would otherwise listen on an external interface
        for backend in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{backend}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    if device_type == "cuda":
        torch.cuda.set_device(local_rank)
    try:
        backend = "nccl" if device_type == "cuda" else "gloo"
        dist.init_process_group(backend, init_method, world_size=world_size, rank=rank)
        control_group = dist.new_group(None, CONTROL_GROUP_TIMEOUT, "gloo")
        assert isinstance(control_group, dist.ProcessGroup)  # every rank is a member
        context = DistributedContext(rank, world_size, local_rank, local_world_size, dist.group.WORLD, control_group)
        worker(context)
        context.barrier()
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):  # gloo raises plain RuntimeErrors
            raise
        reason = str(error).partition("\n")[0]
        raise CommunicationError(f"rank {rank} lost contact with the others ({reason}); {RESUME_HINT}") from error
    # A group's threads exit only when it is collected. If one frees a tensor during shutdown, the process aborts.
    del context, control_group
    dist.destroy_process_group()
    gc.collect()


@contextmanager
def _forward_signals(ranks: ProcessContext) -> Iterator[list[int]]:
    """Forward SIGINT and SIGTERM as SIGTERM, so that the ranks finish and save the epoch. A second signal kills."""
    received: list[int] = []

    def forward_signal(signal_number: int, _: object) -> None:
        for process in ranks.processes:
            (process.kill if received else process.terminate)()
        received.append(signal_number)

    is_main = threading.current_thread() is threading.main_thread()
    previous = {
        signal_number: signal.signal(signal_number, forward_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
        if is_main
    }
    log = logging.getLogger("torch.multiprocessing.spawn")  # it would log each process that it terminates
    was_disabled, log.disabled = log.disabled, True
    try:
        yield received
    finally:
        log.disabled = was_disabled
        for signal_number, handler in previous.items():
            signal.signal(signal_number, handler)


def _describe_failure(
    ranks: ProcessContext, first_exit: ProcessExitedException, first_rank: int, directory: Path, is_interrupted: bool
) -> str:
    if causes := sorted(directory.glob("*.cause")):
        return causes[0].read_text("utf-8")
    if is_interrupted:
        return "interrupted"
    effects = sorted(directory.glob("*.effect"))
    for index in (first_exit.error_index, *range(len(ranks.processes))):
        if (status := ranks.processes[index].exitcode) and directory / f"{first_rank + index}.effect" not in effects:
            reason = (
                f"was ended by signal {-status} ({signal.strsignal(-status)})"
                if status < 0
                else f"exited with {status}"
            )
            return f"rank {first_rank + index} {reason}; {RESUME_HINT}"
    return effects[0].read_text("utf-8")
