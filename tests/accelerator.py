"""Stand-ins for GPUs, on the CPU: devices that have no float64, as Apple's has none, and that mix as CUDA's do."""

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

DEVICE, SECOND = torch.device("cpu", 1), torch.device("cpu", 2)
_MAY_MIX = ("copy_", "to", "expand_as", "view_as", "type_as", "_has_compatible_shallow_copy_type", "__set__", "grad")
_INDEXING = ("__getitem__", "__setitem__", "index_put", "index_put_")


class Accelerator(TorchFunctionMode):
    """Holds a model on `DEVICE`, but for the modules on the `SECOND`, to which accelerate moves their inputs."""

    def __init__(self, model, second=(), *, is_default=False):
        super().__init__()
        self.held, self.is_default = WeakIdKeyDictionary(), is_default
        for module in second:
            add_hook_to_module(module, hook := AlignDevicesHook())
            hook.execution_device = SECOND
        for module, device in [(model, DEVICE), *((module, SECOND) for module in second)]:
            self.held.update(dict.fromkeys([*module.parameters(), *module.buffers()], device))

    def _device_of(self, name, args, tensors):
        """Return where an operation runs; None for the host."""
        if name in _INDEXING:
            own, indices = self.held.get(args[0]), [each for each in tree_leaves(args[1]) if isinstance(each, Tensor)]
            values = [each for each in args[2:3] if isinstance(each, Tensor) and each.ndim and indices]
            is_apart = {self.held.get(each) for each in indices if each.ndim} - {own, None}
            if is_apart or any(self.held.get(each) != own for each in values):
                raise RuntimeError(f"{name} has indices or values on another device.")
            return own
        if name in _MAY_MIX:
            return self.held.get(tensors[name == "type_as"]) if tensors else None
        devices = {self.held.get(each) for each in tensors if each in self.held or (each.ndim and each.numel())}
        if len(devices) > 1:
            raise RuntimeError(f"{name} mixes tensors of {devices}.")
        return next(iter(devices), None)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        device = self._device_of(name, args, tensors)
        if name == "__get__" and device and func.__self__.__name__ in ("device", "is_cpu"):
            return device if func.__self__.__name__ == "device" else False
        if name == "__set__" and func.__self__.__name__ == "data" and args[1] in self.held:
            self.held[args[0]] = self.held[args[1]]
        if device and name in ("numpy", "__array__"):
            raise TypeError("A tensor on the device can't be given to numpy.")
        device = self._destination(func, name, args, kwargs, device)
        if device and not tensors and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} draws on the device with the host's generator.")

        result = func(*args, **kwargs)
        if func is torch.autograd.grad:
            self._place_gradients(result, args[1], device)
            return result
        is_tensors = isinstance(result, Tensor | list | tuple) and not isinstance(result, torch.Size)
        if not is_tensors or name == "tolist":
            return result
        return tree_map_only(Tensor, lambda tensor: self._placed(tensor, name, tensors, device), result)

    def _destination(self, func, name, args, kwargs, device):
        """Return where a call's result goes: to a device that its arguments name, or else to that of its operands."""
        if self.is_default and func in _device_constructors():
            device = DEVICE
        for place in [*(args[1:] if name == "to" else ()), kwargs.get("device"), "cpu" if name == "cpu" else None]:
            if isinstance(place, str | torch.device):
                device = torch.device(place) if torch.device(place) in (DEVICE, SECOND) else None
            elif isinstance(place, Tensor):
                device = self.held.get(place)
        return device

    def _placed(self, tensor, name, operands, device):
        """Record a result as being on a device. A move gives a new tensor, as it does on real devices."""
        if device and tensor.dtype == torch.float64:
            raise TypeError(f"{name} makes float64 on a device that has none.")
        is_moved = name in ("to", "cpu", "as_tensor", "type_as") and self.held.get(tensor) != device
        if is_moved and any(tensor is operand for operand in operands):
            tensor = tensor.clone()
        if device and not tensor.is_meta:
            self.held[tensor] = device
        return tensor

    def _place_gradients(self, gradients, inputs, device):
        """Record each gradient as being where its tensor is."""
        node_devices = {tensor.grad_fn: place for tensor, place in self.held.items()}
        for gradient, input in zip(gradients, [inputs] if isinstance(inputs, Tensor) else inputs, strict=True):
            place = self.held.get(input) if isinstance(input, Tensor) else node_devices.get(input.node, device)
            if gradient is not None and place is not None:
                self.held[gradient] = place
