"""NumPy arrays into tensors, and tensors onto a device."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from rowdeal.columns.output import Ragged, Target
from rowdeal.deal.ahead import Send
from rowdeal.deal.convert import Converter, map_leaves

TARGET = Target("PyTorch", times=False)


class Tensors(Converter):
    """Tensors that share the arrays' memory, and lists in place of arrays of strings."""

    def __init__(self) -> None:
        super().__init__(TARGET)

    def arrays(self, arrays: list[np.ndarray]) -> list[Any]:
        kind = arrays[0].dtype.kind
        if kind == "V":  # bfloat16, which NumPy cannot hand over
            return [torch.from_numpy(a.view(np.int16)).view(torch.bfloat16) for a in arrays]
        return list(map(torch.from_numpy if kind in "biufc" else np.ndarray.tolist, arrays))

    def convert_lazily(self, leaves: list[Any]) -> Iterable[Any]:
        ragged = isinstance(leaves[0], Ragged)
        if (leaves[0].values if ragged else leaves[0]).dtype.kind not in "biufc":
            return self.convert(leaves)
        if ragged:
            return map(Ragged, *(map(torch.from_numpy, part) for part in zip(*leaves, strict=True)))
        return map(torch.from_numpy, leaves)


class PinnedTensors(Tensors):
    """Torch's allocator reuses a pinned buffer only once the copies out of it have ended."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def arrays(self, arrays: list[np.ndarray]) -> list[Any]:
        with torch.cuda.device(self._device):  # a new thread would start a context on device 0
            return [_each_tensor(torch.Tensor.pin_memory, t) for t in super().arrays(arrays)]

    def convert_lazily(self, leaves: list[Any]) -> Iterable[Any]:
        return self.convert(leaves)


def as_device(device: Any) -> torch.device | None:
    """The device that batches must be copied to; None for the processor."""
    try:
        found = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must name a device, such as 'cuda:0', not {device!r}") from error
    if found.type == "cuda" and (found.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device is {device!r}, but PyTorch sees {count} CUDA devices")
    return None if found.type == "cpu" else found


def numbered(device: torch.device) -> torch.device:
    """A bare "cuda" means the calling thread's current device."""
    bare = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if bare else device


def sender(device: torch.device) -> Send:
    def send(batch: Any) -> Callable[[], Any]:
        moved = _each_tensor(lambda tensor: tensor.to(device), batch)
        return lambda: moved

    if device.type != "cuda":
        return send
    side = torch.cuda.Stream(device)

    def send_aside(batch: Any) -> Callable[[], Any]:
        with torch.cuda.stream(side):
            moved = _each_tensor(lambda tensor: tensor.to(device, non_blocking=True), batch)
        copied = side.record_event()

        def arrive() -> Any:
            stream = torch.cuda.current_stream(device)
            stream.wait_event(copied)
            # Otherwise the side stream would reuse this memory while the step still reads it.
            _each_tensor(lambda tensor: tensor.record_stream(stream), moved)
            return moved

        return arrive

    return send_aside


def _each_tensor(function: Callable[[Any], Any], batch: Any) -> Any:
    return map_leaves(lambda x: function(x) if isinstance(x, torch.Tensor) else x, batch)
