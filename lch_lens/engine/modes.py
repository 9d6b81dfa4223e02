"""Settings of torch's that a call needs, and puts back."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lch_lens import versions

Setting = Callable[[], AbstractContextManager[object]]


@contextmanager
def differentiating() -> Iterator[None]:
    """Allow gradients, whatever the caller's mode."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor in float64. Apple's GPUs have none, so unless it is on CUDA it moves to the CPU."""
    return (tensor if tensor.is_cuda else tensor.cpu()).double()


def _process_wide(setting: Setting) -> Setting:
    """Return a setting that is made when the first thread asks for it, and undone when the last has finished."""
    lock, undo, users = threading.Lock(), ExitStack(), 0

    @contextmanager
    def shared() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                undo.enter_context(setting())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    undo.close()

    return shared


@_process_wide
def uncompiled() -> AbstractContextManager[object]:
    """Run compiled modules as they were written, since compiled code doesn't call hooks that were added later."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@_process_wide
def unfused_attention() -> AbstractContextManager[object]:
    """Spell out torch's attention, whose fused kernels have no second derivative."""
    return sdpa_kernel(SDPBackend.MATH)


@_process_wide
@contextmanager
def full_precision() -> Iterator[None]:
    """Keep float32 products in float32. TF32 has ten bits, which is less than one neuron's effect needs."""
    with ExitStack() as stack:
        versions.switch_off_tf32(stack.callback)
        yield
