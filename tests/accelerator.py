"""A stand-in for Apple's GPU, on the CPU: a device that has no float64, and whose tensors don't mix with the host's."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

DEVICE = torch.device("cpu", 1)
_MAY_MIX = ("__getitem__", "__setitem__", "copy_", "to", "expand_as", "view_as", "_has_compatible_shallow_copy_type")


class Accelerator(TorchFunctionMode):
    def __init__(self, model):
        super().__init__()
        self.held = WeakIdKeyDictionary(dict.fromkeys([*model.parameters(), *model.buffers()], True))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        is_here = any(tensor in self.held for tensor in tensors)
        if name == "__get__" and is_here and func.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if func.__self__.__name__ == "device" else False
        if name == "__set__" and func.__self__.__name__ == "data" and args[1] in self.held:
            self.held[args[0]] = True
        if is_here and name in ("numpy", "__array__"):
            raise TypeError("A tensor on the device can't be given to numpy.")
        if (
            is_here
            and name not in (*_MAY_MIX, "__set__")
            and any(t.ndim and t.numel() and t not in self.held for t in tensors)
        ):
            raise RuntimeError(f"{name} mixes tensors of the device with the host's.")
        places = [*(args[1:] if name == "to" else ()), kwargs.get("device")]
        for place in places:
            if isinstance(place, str | torch.device):
                is_here = torch.device(place) == DEVICE
            elif isinstance(place, Tensor):
                is_here = place in self.held
        is_here &= name != "cpu"
        if name in ("copy_", "expand_as", "view_as", "__setitem__"):
            is_here = args[0] in self.held

        def placed(tensor):
            if is_here and tensor.dtype == torch.float64:
                raise TypeError(f"{name} makes float64 on a device that has none.")
            if (
                name in ("to", "cpu", "as_tensor")
                and any(tensor is t for t in tensors)
                and (tensor in self.held) != is_here
            ):
                tensor = tensor.clone()
            if is_here and not tensor.is_meta:
                self.held[tensor] = True
            return tensor

        result = func(*args, **kwargs)
        return (
            tree_map_only(Tensor, placed, result)
            if isinstance(result, Tensor | list | tuple)
            and name not in ("size", "tolist")
            and not isinstance(result, torch.Size)
            else result
        )
