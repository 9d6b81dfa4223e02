"""The *anatomy* of each kind of model: its sites and units, its way to the logits, and its processed weights.

`anatomy_of` is the way in. `anatomy/` defines what an anatomy answers, `hosts/` has one for each kind of model object,
`parts/` has the pieces that they share, and `pretrained/` has what comes with a checkpoint, such as its tokenizer.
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

_ANATOMIES: dict[tuple[str, str], type[Anatomy]] = {
    ("transformer_lens", "TransformerBridge"): BridgeAnatomy,
    ("transformer_lens", "HookedTransformer"): HookedTransformerAnatomy,
    ("vit_prisma", "HookedViT"): HookedViTAnatomy,
}
"""By the package and the name of a model's class, so that no library is imported to recognise another's model."""


def anatomy_of(model: nn.Module) -> Anatomy:
    """Return a new anatomy of a model, or of the model inside a `torch.compile` wrapper."""
    if not isinstance(model, nn.Module):
        raise CentroidError(
            f"The model must be a torch.nn.Module, not {type(model).__name__}. "
            f"To load one by name, use {versions.loading_line('gpt2')}."
        )
    uncompiled = getattr(model, "_orig_mod", model)
    anatomy = _anatomy_class(uncompiled)(uncompiled)
    check_not_repacked(anatomy.modules)
    return anatomy


def _anatomy_class(model: nn.Module) -> type[Anatomy]:
    """Return the kind of anatomy that fits a model. A subclass of a known class, as SAELens makes, counts as that."""
    for cls in type(model).__mro__:
        package = cls.__module__.partition(".")[0]
        if (package, cls.__name__) in _ANATOMIES:
            return _ANATOMIES[package, cls.__name__]
    return DualEncoderAnatomy if is_dual_encoder(model) else ModuleAnatomy
