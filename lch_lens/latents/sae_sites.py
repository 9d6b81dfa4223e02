"""Where an SAE reads and writes on a model, by its metadata; and whether the model's weights were processed alike."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from lch_lens.errors import CentroidError, ProcessedWeightsError, SpanError
from lch_lens.latents.metadata import RowMetadata
from lch_lens.models import Anatomy
from lch_lens.models.parts.sites import Site
from lch_lens.spans import Span

_PLACES = {
    r"hook_resid_pre|hook_in": "resid_pre",
    r"attn\.(hook_z|o\.hook_in)": "z",
    r"hook_attn_out|attn\.hook_out": "attn_out",
    r"hook_resid_mid": "resid_mid",
    r"mlp\.(hook_post|out\.hook_in)": "neurons",
    r"hook_mlp_out|mlp\.hook_out": "mlp_out",
    r"hook_resid_post|hook_out": "resid_post",
    r"mlp\.hook_in|ln2\.hook_(normalized|out)": "mlp_in",
}
_IN_THE_STREAM = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
_RELOAD = "Load the model with the SAE's cfg.metadata.model_from_pretrained_kwargs, and no other processing."


@dataclass(frozen=True)
class Place:
    """A tensor that an SAE reads or stands in for."""

    site: Site
    layer: int
    name: str
    """One of `models.units.PLACES`; or for a hook that has no such name, its own."""
    is_centred: bool = False
    """Whether the SAE knows it less its mean, as centred weights leave it."""


def places_of(sae: Any, record: RowMetadata, anatomy: Anatomy) -> tuple[Place, Place]:
    """Return what an SAE reads, and what it decodes to. They differ for a transcoder, and for centroids."""
    if record.span._kind is not None:
        span, located = record.span, anatomy.locate(record.span)
        name = {"mlp": "mlp_out", "attn": "attn_out", "blocks": "resid_post"}[span._kind or ""]
        end = Place(located.end, located.span._layers[-1], name)
        return Place(located.start, end.layer, "mlp_in") if record.kind == "centroids" else end, end
    metadata = sae.cfg.metadata
    if hasattr(sae.cfg, "d_out") and not metadata.hook_name_out:
        raise CentroidError("This transcoder doesn't say what it predicts. Set its cfg.metadata.hook_name_out.")
    trained = None if metadata.lch_lens else metadata.model_from_pretrained_kwargs or {}
    read = _place(record.span.end or "", anatomy, trained)
    return read, _place(metadata.hook_name_out, anatomy, trained) if hasattr(sae.cfg, "d_out") else read


def _place(hook: str, anatomy: Anatomy, trained: Any) -> Place:
    """`trained` says how the SAE's model was loaded; None where a probe has shown that this model is like it."""
    match = re.fullmatch(r"blocks\.(\d+)\.(.+)", hook)
    name = next((own for pattern, own in _PLACES.items() if match and re.fullmatch(pattern, match[2])), hook)
    layer = int(number[1]) if (number := re.search(r"\.(\d+)(\.|$)", hook)) else 0
    if layer >= max(1, anatomy.n_layers):
        raise SpanError(f"This SAE is of {hook!r}, and this model has {anatomy.n_layers} layers. Pass its own model.")
    site, done = _site(hook, name, layer, anatomy), anatomy.processing
    if trained is None:
        return Place(site, layer, name)
    is_centred, is_folded = (bool(done and getattr(done, how)) for how in ("centred", "folded"))
    was_centred = bool(trained.get("center_writing_weights"))
    differs = {
        "centred": name in _IN_THE_STREAM and is_centred > was_centred,
        "folded": name == "mlp_in" and "normalized" not in hook and is_folded != bool(trained.get("fold_ln")),
        "given moved value biases": name == "z" and bool(done) != bool(trained.get("fold_value_biases")),
    }
    for how in filter(differs.get, differs):
        raise ProcessedWeightsError(
            f"Of this model and the one that this SAE was trained on, only one's weights are {how}, which changes the "
            f"tensor at {hook!r}. {_RELOAD}"
        )
    return Place(site, layer, name, name in _IN_THE_STREAM and was_centred > is_centred)


def _site(hook: str, name: str, layer: int, anatomy: Anatomy) -> Site:
    """A model without TransformerLens's hooks has most of their tensors too."""
    if name in ("z", "neurons"):
        return anatomy.units("heads" if name == "z" else name, layer).site
    if name.startswith("resid_p"):
        block = anatomy.locate(Span.blocks(layer))
        return block.start if name == "resid_pre" else block.end
    if hook.endswith("mlp.hook_in"):
        return anatomy.mlp(layer).start
    if name == "mlp_out" and not hasattr(anatomy.model, "hook_dict"):
        norm = anatomy.norm_after_mlp(layer) if hook.endswith("hook_mlp_out") else None
        return anatomy.mlp(layer).end if norm is None else Site(hook, norm, tokenwise=True)
    located = anatomy.locate(Span(hook, hook))
    return located.start if name == "resid_mid" else located.end
