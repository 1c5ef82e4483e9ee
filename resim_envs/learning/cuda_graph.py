"""A function of fixed shapes, replayed as one CUDA graph."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

Output = TypeVar("Output")
WARM_UP_CALLS = 3


class CudaGraphFunction(Generic[Output]):
    """Calls `function` with its arguments as tensors on `device`. On a GPU it captures the call, and then replays it.

    On a GPU, the arguments must keep their shapes, `function` must not read a tensor's value in Python or depend on
    Python state that changes, and the next call overwrites the result. If `function` steps an optimizer, pass it as
    `optimizer`: it must be fused, and its state must be loaded before the first call.
    """

    def __init__(
        self, function: Callable[..., Output], device: torch.device, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        self._function, self._device, self._optimizer = function, device, optimizer
        self._inputs: list[Tensor] = []
        self._graph: torch.cuda.CUDAGraph | None = None
        self._call_count = 0

    def __call__(self, *arguments: NDArray[Any] | Tensor) -> Output:
        """Return the result of `function`. On a GPU the call does not wait for it."""
        tensors = [torch.as_tensor(argument) for argument in arguments]
        if self._device.type != "cuda":
            return self._function(*tensors)
        self._inputs = self._inputs or [torch.empty_like(tensor, device=self._device) for tensor in tensors]
        for static_input, tensor in zip(self._inputs, tensors, strict=True):
            static_input.copy_(tensor, non_blocking=True)
        self._call_count += 1
        if self._call_count <= WARM_UP_CALLS:
            return self._warm_up()
        self._graph = self._graph or self._capture()
        self._graph.replay()
        return self._output

    def _warm_up(self) -> Output:
        """Run eagerly on a side stream, so that lazy allocations precede the capture."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            output = self._function(*self._inputs)
        stream.synchronize()
        return output

    def _capture(self) -> torch.cuda.CUDAGraph:
        # A fused optimizer runs the same kernels whatever `capturable` is, so its saved state loads on any device.
        self._set_capturable(True)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self._output = self._function(*self._inputs)
        self._set_capturable(False)
        return graph

    def _set_capturable(self, capturable: bool) -> None:
        for group in self._optimizer.param_groups if self._optimizer else ():
            group["capturable"] = capturable
