"""The devices of this machine, and copies to and from one that do not wait for it."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from train_io.batching.devices import to_device
from wdsprep.errors import RecipeError


def devices(choice: str | None) -> list[str]:
    """The devices that `--device` names. By default every CUDA GPU, else Apple's GPU, else the CPU."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    others = ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if choice in (None, "auto"):
        return gpus or others[:1]
    chosen = []
    for name in re.split(r"\s*,\s*", str(choice).strip().lower()):
        if name == "cuda" and gpus:
            chosen += gpus
        elif name in gpus + others:
            chosen.append(name)
        else:
            raise RecipeError(
                f"--device names {name!r}, but this machine has {', '.join(gpus + others)}. Use one of these."
            )
    return list(dict.fromkeys(chosen))


class Device:
    """CUDA works through a queue, and these copies join it, so the host can prepare the next batch meanwhile.

    Other devices run the same steps with plain copies, and with torch's stand-ins for streams and events.
    """

    def __init__(self, name: str) -> None:
        self.name = "cuda:0" if name == "cuda" else name  # Ray shows a worker its own GPU alone.
        self.kind = torch.device(name).type
        self._is_cuda = self.kind == "cuda"
        self._queues: Any = torch.cuda if self._is_cuda else torch.cpu
        self.use_in_this_thread()
        self._return_stream = self._queues.Stream()
        if self._is_cuda:
            # cuDNN's attention builds a plan for each new shape, and hardly two of our batches have the same.
            torch.backends.cuda.enable_cudnn_sdp(False)
            # TF32 rounds float32 to 10 bits. It is cuDNN's default, and the environment can set it for matrices too.
            torch.backends.cuda.matmul.allow_tf32 = False
            torch.backends.cudnn.allow_tf32 = False

    def use_in_this_thread(self) -> None:
        """Each thread starts on the first GPU, where pinning memory would then take room."""
        self._queues.set_device(self.name)

    def computing_in(self, dtype: str) -> contextlib.AbstractContextManager[Any]:
        """To enter around the calls of a model whose weights have that dtype."""
        is_half_on_cpu = self.kind == "cpu" and dtype != "float32"
        return _Float32Products() if is_half_on_cpu else contextlib.nullcontext()

    def send(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), torch.device(self.name))

    def start_fetching(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """Returns a function that waits for the tensor's values. Work that is queued later overlaps with the copy."""
        on_host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self._is_cuda)
        arrived = self._queues.Event()
        self._return_stream.wait_stream(self._queues.current_stream())
        with self._queues.stream(self._return_stream):
            on_host.copy_(tensor, non_blocking=self._is_cuda)
            arrived.record()
        if self._is_cuda:
            tensor.record_stream(self._return_stream)  # Or the next batch could get its memory during the copy.

        def wait() -> np.ndarray:
            arrived.synchronize()
            return on_host.numpy()

        return wait


class _Float32Products(TorchFunctionMode):
    """Most CPUs multiply half-precision matrices many times slower. A GPU, too, adds up the products in float32."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function not in (torch.nn.functional.linear, torch.nn.functional.conv2d):
            return function(*arguments, **options)
        widened = [each.float() if isinstance(each, Tensor) else each for each in arguments]
        return function(*widened, **options).to(arguments[0].dtype)
