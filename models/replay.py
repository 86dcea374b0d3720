"""Run a training step as one CUDA graph, which removes the cost of Python and of kernel launches."""

from collections.abc import Callable
from functools import cache

import torch
from torch import nn

# Enough calls to compile the kernels, allocate the optimizer's state and build each pattern's plan.
EAGER_CALLS = 3


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # shared by all steps, because cuBLAS allocates a workspace for each stream


def get_network_signature(network: nn.Module) -> list[object]:
    """Return a value that changes with the state that a CUDA graph of `network` would freeze.

    It covers each module's scalar attributes, such as `training` and a dropout probability, the keys of its
    dictionaries, which hold its hooks, and the address and `requires_grad` of each parameter and buffer.
    """
    signature: list[object] = []
    for module in network.modules():
        attributes = vars(module).values()
        signature += [module, *(value for value in attributes if isinstance(value, int | float | str))]
        signature += [key for value in attributes if isinstance(value, dict) for key in value]
    tensors = [*network.parameters(), *network.buffers()]
    return [*signature, *((id(tensor), tensor.data_ptr(), tensor.requires_grad) for tensor in tensors)]


class ReplayedStep[Result]:
    """A callable that runs `step` eagerly `EAGER_CALLS` times, then captures it as a CUDA graph and replays that.

    Args:
        step: A function without arguments. Each call must run the same operations on the same tensors, and must not
            synchronise with the GPU. The tensors that a replay returns are overwritten by the next replay.
        device: The device that `step` runs on. On a CPU, every call is eager.

    >>> counter = torch.zeros(())
    >>> step = ReplayedStep(lambda: counter.add_(1), counter.device)
    >>> [int(step()) for _ in range(5)]
    [1, 2, 3, 4, 5]
    """

    def __init__(self, step: Callable[[], Result], device: torch.device) -> None:
        self._step, self._device = step, device
        self._call_count = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Result:
        if self._device.type != "cuda":
            return self._step()
        self._call_count += 1
        if self._call_count <= EAGER_CALLS:
            return self._run_on_capture_stream()
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=_get_capture_stream(self._device)):
                self._result = self._step()
            self._graph = graph
        self._graph.replay()
        return self._result

    def _run_on_capture_stream(self) -> Result:
        """Warm up on the capture stream, so that no per-stream state is initialised during the capture."""
        capture_stream, main_stream = _get_capture_stream(self._device), torch.cuda.current_stream(self._device)
        capture_stream.wait_stream(main_stream)
        with torch.cuda.stream(capture_stream):
            result = self._step()
        main_stream.wait_stream(capture_stream)
        return result
