"""Where an SAE reads and writes on a model, and whether the model's weights were processed as the SAE's model's were.

An SAE's metadata names a span or a TransformerLens hook. The same tensor has other names on other hosts, and a plain
model has no hooks, so a hook is first mapped to the name of a place in a block, and that place to a site of this model.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lch_lens.errors import CentroidError, ProcessedWeightsError, SpanError
from lch_lens.latents.metadata import RowMetadata
from lch_lens.models import Anatomy
from lch_lens.models.parts.sites import Site
from lch_lens.spans import Span

if TYPE_CHECKING:
    from sae_lens import SAE

_PLACE_OF_HOOK = {
    r"hook_resid_pre|hook_in": "resid_pre",
    r"attn\.(hook_z|o\.hook_in)": "z",
    r"hook_attn_out|attn\.hook_out": "attn_out",
    r"hook_resid_mid": "resid_mid",
    r"mlp\.(hook_post|out\.hook_in)": "neurons",
    r"hook_mlp_out|mlp\.hook_out": "mlp_out",
    r"hook_resid_post|hook_out": "resid_post",
    r"mlp\.hook_in|ln2\.hook_(normalized|out)": "mlp_in",
}
"""Maps what follows "blocks.N." in a hook's name, on a `HookedTransformer` or a bridge, to the name of its place."""
_PLACE_AT_END_OF_SPAN = {"mlp": "mlp_out", "attn": "attn_out", "blocks": "resid_post"}
_CHANGED_BY_CENTRING = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
"""The places in the residual stream's space. TransformerLens's `center_writing_weights` takes the mean from each."""
_RELOAD = "Load the model with the SAE's cfg.metadata.model_from_pretrained_kwargs, and no other processing."


@dataclass(frozen=True)
class Place:
    """A tensor that an SAE reads or stands in for."""

    site: Site
    """Where the tensor is on this model."""
    layer: int
    """The block that it belongs to."""
    name: str
    """A short name such as "resid_pre" or "mlp_out"; or for a hook that has no such name, the hook's own."""
    is_centred: bool = False
    """Whether the SAE was trained on centred weights and this model has none, so that each vector's mean must be taken
    out before it is encoded."""


def places_of(sae: SAE, record: RowMetadata, anatomy: Anatomy) -> tuple[Place, Place]:
    """Return the tensor that an SAE reads, and the one that it decodes to.

    For an ordinary SAE both are the same object. They differ for a transcoder, and for an SAE of centroids.
    """
    if record.span._kind is not None:
        return _places_of_span(record, anatomy)
    metadata = sae.cfg.metadata
    is_transcoder = hasattr(sae.cfg, "d_out")
    if is_transcoder and not metadata.hook_name_out:
        raise CentroidError("This transcoder doesn't say what it predicts. Set its cfg.metadata.hook_name_out.")
    load_options = None if metadata.lch_lens else (metadata.model_from_pretrained_kwargs or {})
    read = _place_of_hook(record.span.end or "", anatomy, load_options)
    written = _place_of_hook(metadata.hook_name_out, anatomy, load_options) if is_transcoder else read
    return read, written


def _places_of_span(record: RowMetadata, anatomy: Anatomy) -> tuple[Place, Place]:
    """Return the tensor that an SAE of an MLP, an attention layer or some blocks reads, and the one it decodes to.

    It decodes to the span's end. An SAE of activations reads that too, and one of centroids reads the span's start,
    from which they are computed.
    """
    located = anatomy.locate(record.span)
    last_layer = located.span._layers[-1]
    end = Place(located.end, last_layer, _PLACE_AT_END_OF_SPAN[record.span._kind or ""])
    if record.kind == "centroids":
        return Place(located.start, last_layer, "mlp_in"), end
    return end, end


def _place_of_hook(hook: str, anatomy: Anatomy, load_options: Mapping[str, Any] | None) -> Place:
    """Find an SAE's hook on this model. Refuse a model that lacks it, or whose weight processing changes its tensor.

    Args:
        hook: The hook's name.
        anatomy: The anatomy of the model.
        load_options: The `from_pretrained` arguments of the model that the SAE was trained on. None for an SAE that
            lch_lens trained, whose own record is checked against the model instead.
    """
    name = _place_name(hook)
    number = re.search(r"\.(\d+)(\.|$)", hook)
    layer = int(number[1]) if number else 0
    if layer >= max(1, anatomy.n_layers):
        raise SpanError(f"This SAE is of {hook!r}, and this model has {anatomy.n_layers} layers. Pass its own model.")
    site = _site_of_place(hook, name, layer, anatomy)
    if load_options is None:
        return Place(site, layer, name)

    difference = _processing_difference(hook, name, anatomy, load_options)
    if difference is not None:
        raise ProcessedWeightsError(
            f"Of this model and the one that this SAE was trained on, only one's weights are {difference}, which "
            f"changes the tensor at {hook!r}. {_RELOAD}"
        )
    only_saes_model_was_centred = bool(load_options.get("center_writing_weights")) and not _is_centred(anatomy)
    return Place(site, layer, name, is_centred=name in _CHANGED_BY_CENTRING and only_saes_model_was_centred)


def _place_name(hook: str) -> str:
    """Return a name for a hook's tensor that is the same on every host, such as "mlp_out", or else the hook's own."""
    in_block = re.fullmatch(r"blocks\.\d+\.(.+)", hook)
    if in_block:
        for pattern, name in _PLACE_OF_HOOK.items():
            if re.fullmatch(pattern, in_block[1]):
                return name
    return hook


def _is_centred(anatomy: Anatomy) -> bool:
    """Return whether TransformerLens has centred the weights that write to a model's residual stream."""
    return bool(anatomy.processing and anatomy.processing.centred)


def _processing_difference(hook: str, name: str, anatomy: Anatomy, load_options: Mapping[str, Any]) -> str | None:
    """Return a word such as "folded" for weight processing that changes an SAE's input at `hook`, or else None.

    This model is compared with the one that the SAE was trained on, which was loaded with `load_options`. Centring
    counts only if this one has it: a mean can be taken out of a vector, but not put back.
    """
    processing = anatomy.processing
    if name in _CHANGED_BY_CENTRING and _is_centred(anatomy) and not load_options.get("center_writing_weights"):
        return "centred"
    is_after_norms_gain = name == "mlp_in" and "normalized" not in hook
    if is_after_norms_gain and bool(processing and processing.folded) != bool(load_options.get("fold_ln")):
        return "folded"
    if name == "z" and bool(processing) != bool(load_options.get("fold_value_biases")):
        return "given moved value biases"
    return None


def _site_of_place(hook: str, name: str, layer: int, anatomy: Anatomy) -> Site:
    """Return the site of an SAE's `hook`. Its short `name`, such as "z", finds it on a model without that hook too."""
    if name in ("z", "neurons"):
        return anatomy.units("heads" if name == "z" else "neurons", layer).site
    if name in ("resid_pre", "resid_post"):
        block = anatomy.locate(Span.blocks(layer))
        return block.start if name == "resid_pre" else block.end
    if hook.endswith("mlp.hook_in"):
        return anatomy.mlp(layer).start
    if name == "mlp_out" and not hasattr(anatomy.model, "hook_dict"):
        # `hook_mlp_out` comes after any norm that follows the MLP, and `mlp.hook_out` before it.
        norm = anatomy.norm_after_mlp(layer) if hook.endswith("hook_mlp_out") else None
        return anatomy.mlp(layer).end if norm is None else Site(hook, norm, tokenwise=True)
    located = anatomy.locate(Span(hook, hook))
    # On a bridge, only an edit at the start of a span reaches the skip connection from `hook_resid_mid`.
    return located.start if name == "resid_mid" else located.end
