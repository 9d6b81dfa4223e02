"""torch's modes and settings that a call needs. Each context manager here puts back what it changed."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lch_lens import versions

Setting = Callable[[], AbstractContextManager[object]]
"""Returns a context manager within which some setting of torch's is changed."""

_FREEZING = threading.Lock()
_N_FREEZES: Counter[tuple[nn.Module, str]] = Counter()
"""How many open `frozen_weights` blocks have frozen each weight, by its module and name."""


@contextmanager
def gradients_enabled() -> Iterator[None]:
    """Turn gradients on within the `with` block, even if the caller is under `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def frozen_weights(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Within the `with` block, the modules' weights need no gradient, so that autograd keeps no inputs for them.

    That saves about a third of a backward pass's memory. Calls may overlap, and the last to leave thaws a weight.
    A weight is known by its module and name, since offloading replaces the tensor in every pass.
    """
    with _FREEZING:
        places = [
            (module, name)
            for module in modules
            for name, weight in module._parameters.items()
            if (module, name) in _N_FREEZES or _can_freeze(weight)
        ]
        _N_FREEZES.update(places)
        for module, name in places:
            _set_requires_grad(module, name, needs_gradient=False)
    try:
        yield
    finally:
        with _FREEZING:
            _N_FREEZES.subtract(places)
            for module, name in places:
                if not _N_FREEZES[module, name]:
                    del _N_FREEZES[module, name]
                    _set_requires_grad(module, name, needs_gradient=True)


def _set_requires_grad(module: nn.Module, name: str, *, needs_gradient: bool) -> None:
    """Freeze or thaw the weight that a module now has under a name, if it still has one."""
    weight = module._parameters.get(name)
    if weight is not None:
        weight.requires_grad_(needs_gradient)


def _can_freeze(weight: Tensor | None) -> bool:
    """Return whether a weight needs a gradient, and torch lets that be switched off and on again."""
    return weight is not None and weight.requires_grad and weight.is_leaf and not weight.is_inference()


def restored_generators(device: torch.device) -> AbstractContextManager[None]:
    """Return a context after which the global generators of the CPU and a device are as they were before it.

    A pass that is made only on a model's first use must not change what a seeded program draws afterwards.
    """
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


def copy_inference_inputs(
    _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """As a model's pre-hook, copy the inputs that were made in inference mode, which an autograd graph can't save.

    A pass that itself runs in inference mode keeps its inputs, as copies would be no different.
    """
    if torch.is_inference_mode_enabled():
        return None
    return tuple(map(_copy_if_inference, args)), {name: _copy_if_inference(value) for name, value in kwargs.items()}


def _copy_if_inference(value: object) -> object:
    """Copy a tensor that was made in inference mode, which autograd can't save. Return any other value as it is."""
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


def to_float64(tensor: Tensor) -> Tensor:
    """Return a tensor in float64. Apple's GPUs have no float64, so a tensor that isn't on CUDA moves to the CPU."""
    if not tensor.is_cuda:
        tensor = tensor.cpu()
    return tensor.double()


def _process_wide(setting: Setting) -> Setting:
    """Make a setting of the whole process safe to use from several threads.

    The setting is made when the first caller enters, and undone when the last one leaves. Otherwise the first thread
    to finish would undo it under the others.
    """
    lock = threading.Lock()
    undo = ExitStack()
    n_callers = 0

    @contextmanager
    def shared_setting() -> Iterator[None]:
        """Hold the setting for the length of the `with` block, counting this caller among those who need it."""
        nonlocal n_callers
        with lock:
            if n_callers == 0:
                undo.enter_context(setting())
            n_callers += 1
        try:
            yield
        finally:
            with lock:
                n_callers -= 1
                if n_callers == 0:
                    undo.close()

    return shared_setting


@_process_wide
def uncompiled() -> AbstractContextManager[object]:
    """Run compiled modules as they were written, since compiled code doesn't call hooks that were added later."""
    if "torch._dynamo" not in sys.modules:  # Nothing has been compiled, and importing the compiler is slow.
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


@_process_wide
def unfused_attention() -> AbstractContextManager[object]:
    """Make torch compute attention with ordinary operations, since its fused kernels have no second derivative."""
    return sdpa_kernel(SDPBackend.MATH)


@_process_wide
@contextmanager
def full_precision() -> Iterator[None]:
    """Keep a GPU from doing float32 products in TF32, whose ten bits are too few to show one neuron's effect."""
    with ExitStack() as stack:
        versions.switch_off_tf32(stack.callback)
        yield
