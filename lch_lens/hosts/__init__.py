"""One host for each kind of model: where its spans start and end, its padding, its MLP weights.

This is the only place that knows hook names or library versions.
"""

from torch import nn

from lch_lens.errors import CentroidError
from lch_lens.hosts.base import Host, Located
from lch_lens.hosts.bridge import BridgeHost
from lch_lens.hosts.hooked_transformer import HookedTransformerHost
from lch_lens.hosts.hooked_vit import HookedViTHost
from lch_lens.hosts.module import ModuleHost

__all__ = ["Host", "Located", "host_for"]

# Matched by package and class name, so that no library is imported to recognise another's model.
_HOSTS: dict[tuple[str, str], type[Host]] = {
    ("transformer_lens", "TransformerBridge"): BridgeHost,
    ("transformer_lens", "HookedTransformer"): HookedTransformerHost,
    ("vit_prisma", "HookedViT"): HookedViTHost,
}


def host_for(model: nn.Module) -> Host:
    """Return a host for one call on `model`."""
    if not isinstance(model, nn.Module):
        raise CentroidError(
            f"The model must be a torch.nn.Module, not {type(model).__name__}. "
            'To load one by name, use TransformerBridge.boot_transformers("gpt2").'
        )
    for cls in type(model).__mro__:
        if host := _HOSTS.get((cls.__module__.partition(".")[0], cls.__name__)):
            return host(model)
    return ModuleHost(model)
