"""Settings of torch's that a call needs, and puts back."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from operator import attrgetter

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Setting = Callable[[], AbstractContextManager[object]]


@contextmanager
def differentiating() -> Iterator[None]:
    """Allow gradients, whatever the caller's mode."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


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
    backends = attrgetter("cuda.matmul", "cudnn.conv", "mkldnn.matmul", "mkldnn.conv")(torch.backends)
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):  # This older setting can't be read once the user has set the newer ones.
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
