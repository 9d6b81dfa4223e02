"""The anatomy of each kind of model: its sites and units, its way to the logits, its processed weights.

This is the only place that knows hook names.
"""

from torch import nn

from lch_lens import versions
from lch_lens.errors import CentroidError
from lch_lens.models.anatomy import Anatomy
from lch_lens.models.anatomy.span_lookup import Located
from lch_lens.models.call_checks import check_not_repacked
from lch_lens.models.hosts.bridge import BridgeAnatomy
from lch_lens.models.hosts.dual_encoder import DualEncoderAnatomy, is_dual_encoder
from lch_lens.models.hosts.hooked_transformer import HookedTransformerAnatomy
from lch_lens.models.hosts.hooked_vit import HookedViTAnatomy
from lch_lens.models.hosts.plain_module import ModuleAnatomy

__all__ = ["Anatomy", "Located", "anatomy_of"]

# Matched by package and class name, so that no library is imported to recognise another's model.
_ANATOMIES: dict[tuple[str, str], type[Anatomy]] = {
    ("transformer_lens", "TransformerBridge"): BridgeAnatomy,
    ("transformer_lens", "HookedTransformer"): HookedTransformerAnatomy,
    ("vit_prisma", "HookedViT"): HookedViTAnatomy,
}


def anatomy_of(model: nn.Module) -> Anatomy:
    """Return the anatomy of a model, or of the one inside a `torch.compile` wrapper."""
    if not isinstance(model, nn.Module):
        raise CentroidError(
            f"The model must be a torch.nn.Module, not {type(model).__name__}. "
            f"To load one by name, use {versions.loading_line('gpt2')}."
        )
    model = getattr(model, "_orig_mod", model)
    anatomy = _kind_of(model)(model)
    check_not_repacked(anatomy.modules)
    return anatomy


def _kind_of(model: nn.Module) -> type[Anatomy]:
    for cls in type(model).__mro__:
        if kind := _ANATOMIES.get((cls.__module__.partition(".")[0], cls.__name__)):
            return kind
    return DualEncoderAnatomy if is_dual_encoder(model) else ModuleAnatomy
