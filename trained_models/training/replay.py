"""A step as a CUDA graph. A small model's kernels take less time to run than to launch."""

from collections.abc import Callable

import torch
from torch import Tensor

_PLAIN_CALLS = 3
"""Libraries and optimisers allocate in their first calls, which a graph must not record."""


class Replay:
    """Calls `step` on copies of tensors of fixed sizes, and never waits for the device.

    Call it under `own_stream`: the default stream cannot be recorded, and graphs that were
    recorded on one stream share scratch memory, so they may not run at once.
    """

    def __init__(self, step: Callable[..., None], device: torch.device) -> None:
        self.step, self.device, self.calls = step, device, 0
        self.inputs: list[Tensor] = []
        self.graph = torch.cuda.CUDAGraph()

    def __call__(self, *inputs: Tensor) -> None:
        self.inputs = self.inputs or [torch.empty_like(one, device=self.device) for one in inputs]
        for own, new in zip(self.inputs, inputs, strict=True):
            own.copy_(new.pin_memory() if new.is_cpu else new, non_blocking=True)
        if self.calls == _PLAIN_CALLS:
            with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream(self.device)):
                self.step(*self.inputs)
        if self.calls < _PLAIN_CALLS:
            self.step(*self.inputs)
        else:
            self.graph.replay()
        self.calls += 1
