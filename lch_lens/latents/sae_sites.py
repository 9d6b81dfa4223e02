"""Where an SAE reads and writes on a model, and whether the model's weights were processed as the SAE's model's were.

An SAE's metadata names a span or a TransformerLens hook. The same tensor has other names on other hosts, and a plain
model has no hooks, so a hook is first mapped to the name of a place in a block, and that place to a site of this model.
`place_search.py` finds the places that aren't simply the end of a span.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from jaxtyping import Float
from torch import Tensor

from lch_lens.errors import CentroidError, ProcessedWeightsError, SpanError
from lch_lens.latents import place_search
from lch_lens.latents.metadata import RowMetadata
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import ONE_HEAD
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
_EMBEDDINGS = "hook_embed"
_BEFORE_GAIN = "ln2.hook_normalized"
_CHANGED_BY_CENTRING = (_EMBEDDINGS, "resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
"""The places in the residual stream's space. TransformerLens's `center_writing_weights` takes the mean from each."""
CENTROID_SPACE = "centroids"
UNKNOWN_SPACE = "other activations"
_STREAM_SPACE = "the residual stream"
_RELOAD = "Load the model with the SAE's cfg.metadata.model_from_pretrained_kwargs, and no other processing."
_NAME_A_MODULE = "If it was trained on a module's output, put that module's path in its cfg.metadata.{field}."
_WHY_ABSENT = {
    _EMBEDDINGS: "what enters its first block is neither a sum of the token's and the position's embeddings, nor the "
    "token's alone",
    "attn_out": "that layer doesn't add its attention's output to the residual stream as it is, or after a norm",
    "mlp_out": "that layer doesn't add its MLP's output to the residual stream as it is, or after a norm",
    "resid_mid": "nothing in that layer reads the residual stream with only the attention's output added, as when "
    "attention and MLP run in parallel",
    "mlp_in": "that layer's MLP has no LayerNorm or RMSNorm of its own before it",
}
"""By a place's name, the clause that says why a model doesn't have it."""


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
    folded_bias: Float[Tensor, " entry"] | None = field(default=None, compare=False)
    """What this model's heads have from its value biases, if the SAE was trained on a model where those were folded
    away. It too must be taken out before a vector is encoded."""

    def bias_like(self, tensor: Tensor) -> Float[Tensor, " entry"] | int:
        """Return `folded_bias` in a tensor's dtype and on its device, or 0 if there is none."""
        return 0 if self.folded_bias is None else self.folded_bias.to(tensor)


@dataclass(frozen=True)
class _Hook:
    """What an SAE's metadata says of one tensor."""

    name: str
    head: int | None
    """The one head that is meant, or None for the whole tensor."""
    load_options: Mapping[str, Any] | None
    """The `from_pretrained` arguments of the model that the SAE was trained on. None for an SAE that lch_lens trained,
    whose own record is checked against the model instead."""
    was_on_bridge: bool
    """Whether the SAE is known to have been trained on a bridge."""
    is_edited: bool = True
    """Whether the SAE stands in for the tensor, and doesn't only read it."""
    field: str = "hook_name"
    """The field of the metadata that holds the name."""

    @property
    def layer(self) -> int:
        """The number in the name, or 0 if it has none."""
        number = re.search(r"\.(\d+)(\.|$)", self.name)
        return int(number[1]) if number else 0


def places_of(sae: SAE, record: RowMetadata, anatomy: Anatomy) -> tuple[Place, Place]:
    """Return the tensor that an SAE reads, and the one that it decodes to.

    For an ordinary SAE both are the same object. They differ for a transcoder, and for an SAE of centroids.
    """
    if record.span._kind is not None:
        return _places_of_span(record, anatomy)
    metadata = sae.cfg.metadata
    if sae.cfg.architecture() == "temporal":
        raise CentroidError(
            "A TemporalSAE's codes for a token depend on the tokens before it, so they can't be taken one by one. For "
            "its codes, call sae.encode on one whole text's activations. For circuits, use another kind of SAE."
        )
    is_transcoder = hasattr(sae.cfg, "d_out")
    if is_transcoder and not metadata.hook_name_out:
        raise CentroidError("This transcoder doesn't say what it predicts. Set its cfg.metadata.hook_name_out.")
    load_options = None if metadata.lch_lens else (metadata.model_from_pretrained_kwargs or {})
    hook = _Hook(
        _corrected_name(record.span.end or "", metadata.hf_hook_name),
        metadata.hook_head_index,
        load_options,
        was_on_bridge=metadata.model_class_name == "TransformerBridge",
    )
    if not is_transcoder:
        place = _place_of_hook(hook, anatomy)
        return place, place
    read = _place_of_hook(replace(hook, is_edited=False), anatomy)
    output_hook = replace(hook, name=metadata.hook_name_out, head=metadata.hook_head_index_out, field="hook_name_out")
    # Another SAE may stand in for the tensor that a transcoder reads.
    return replace(read, site=replace(read.site, follows_edits=True)), _place_of_hook(output_hook, anatomy)


def decoder_space(sae: SAE) -> str | None:
    """Return, in words, the space of an SAE's own decoder directions. None if its metadata doesn't say.

    All that is added to the residual stream shares its space, at any layer. A hook that has no short name, such as a
    module's path, gives `UNKNOWN_SPACE`.
    """
    metadata = sae.cfg.metadata
    if metadata.lch_lens is not None:
        record = RowMetadata.of(sae)
        if record.kind == "centroids":
            return CENTROID_SPACE
        if record.span._kind is not None:
            return _STREAM_SPACE
    if hasattr(sae.cfg, "d_out"):
        return _space_of_hook(metadata.hook_name_out, metadata.hook_head_index_out)
    return _space_of_hook(metadata.hook_name, metadata.hook_head_index)


def _space_of_hook(hook: str | None, head: int | None) -> str | None:
    """Return, in words, the space of a hook's tensor, or of one head's part of it."""
    if not hook:
        return None
    if ".hook_centroid" in hook:
        return CENTROID_SPACE
    name = _place_name(hook)
    if name in _CHANGED_BY_CENTRING:
        return _STREAM_SPACE
    layer = _Hook(hook, head, None, was_on_bridge=False).layer
    heads = "the heads" if head is None else f"head {head}"
    spaces = {"mlp_in": "an MLP's input", "neurons": f"the neurons of layer {layer}", "z": f"{heads} of layer {layer}"}
    return spaces.get(name, UNKNOWN_SPACE)


def require_own_decoder(sae: SAE) -> None:
    """Refuse to splice in one layer of a cross-layer transcoder. Only its name on Neuronpedia shows that it is one."""
    if "clt" in re.split(r"[/-]", sae.cfg.metadata.neuronpedia_id or ""):
        raise CentroidError(
            "This is one layer of a cross-layer transcoder. SAELens has added up its decoders to all later layers, so "
            "it doesn't predict its own layer's MLP. lch.sae.encode gives its codes. To edit or evaluate latents, use "
            "a transcoder of one layer."
        )


def _corrected_name(hook: str, hf_hook: str | None) -> str:
    """Return an SAE's hook name. Older SAELens gives Gemma Scope 2's transcoders that of the norm's input."""
    if hook.endswith(".hook_mlp_in") and (hf_hook or "").endswith("layernorm.output"):
        return hook.removesuffix("hook_mlp_in") + "mlp.hook_in"
    return hook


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


def _place_of_hook(hook: _Hook, anatomy: Anatomy) -> Place:
    """Find an SAE's hook on this model. Refuse a model that lacks it, or whose weight processing changes its tensor."""
    name = _place_name(hook.name)
    if hook.layer >= max(1, anatomy.n_layers):
        raise SpanError(
            f"This SAE is of {hook.name!r}, and this model has {anatomy.n_layers} layers. Pass its own model."
        )
    place = Place(_site_of_place(hook, name, anatomy), hook.layer, name)
    if hook.load_options is not None:
        place = _as_in_training(place, hook.name, anatomy, hook.load_options)
    return place if hook.head is None else _one_head_of(place, hook, anatomy)


def _as_in_training(place: Place, hook: str, anatomy: Anatomy, load_options: Mapping[str, Any]) -> Place:
    """Return a place with what must be taken out of its tensor, to give the one that the SAE knows. Refuse the rest."""
    if place.name == "z" and load_options.get("fold_value_biases") and load_options.get("fold_ln"):
        folded_bias = place_search.heads_without_input(anatomy, place.layer)
        if folded_bias is not None:
            return replace(place, folded_bias=folded_bias)
    difference = _processing_difference(hook, place.name, anatomy, load_options)
    if difference is not None:
        raise ProcessedWeightsError(
            f"Of this model and the one that this SAE was trained on, only one's weights are {difference}, which "
            f"changes the tensor at {hook!r}. {_RELOAD}"
        )
    only_saes_model_was_centred = bool(load_options.get("center_writing_weights")) and not _is_centred(anatomy)
    return replace(place, is_centred=place.name in _CHANGED_BY_CENTRING and only_saes_model_was_centred)


def _one_head_of(place: Place, hook: _Hook, anatomy: Anatomy) -> Place:
    """Return the part of a layer's heads that an SAE with a `hook_head_index` reads."""
    assert hook.head is not None
    if place.name != "z":
        raise SpanError(
            f"This SAE is of head {hook.head} of {hook.name!r}, and lch_lens takes one head only at attn.hook_z. If it "
            "reads the whole tensor, set its cfg.metadata.hook_head_index to None. Otherwise call sae.encode on that "
            "head's activations from run_with_cache."
        )
    heads = anatomy.units("heads", place.layer)
    if not -heads.count <= hook.head < heads.count:
        raise SpanError(
            f"This SAE is of head {hook.head}, and layer {place.layer} has {heads.count} heads. Pass its own model."
        )
    head = hook.head % heads.count
    entries = slice(head * heads.width, (head + 1) * heads.width)
    site = replace(place.site, name=f"head {head} of {place.site.name}", view=lambda part: part, entries=entries)
    folded_bias = None if place.folded_bias is None else place.folded_bias[entries]
    return Place(site, place.layer, f"z{ONE_HEAD}{head}", folded_bias=folded_bias)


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


def _site_of_place(hook: _Hook, name: str, anatomy: Anatomy) -> Site:
    """Return the site of an SAE's hook. Its short `name`, such as "z", finds it on a model without that hook too."""
    if name in ("z", "neurons"):
        return anatomy.units("heads" if name == "z" else "neurons", hook.layer).site
    if name in ("resid_pre", "resid_post"):
        block = anatomy.locate(Span.blocks(hook.layer))
        return block.start if name == "resid_pre" else block.end
    if hook.name.endswith("mlp.hook_in"):
        return anatomy.mlp(hook.layer).start
    own = _own_site(hook.name, anatomy)
    site = _searched_site(hook, name, anatomy, own) if name in _WHY_ABSENT else own
    if site is None:
        cause = _WHY_ABSENT.get(name, "its pass goes through no such hook, and lch_lens knows no other name for it")
        raise SpanError(
            f"This SAE is of {hook.name!r}, which this model doesn't have: {cause}. Pass the SAE's own model. "
            + _NAME_A_MODULE.format(field=hook.field)
        )
    return site


def _own_site(hook: str, anatomy: Anatomy) -> Site | None:
    """Return the site of the model's own hook or module of a name; or None if it has none that its pass depends on."""
    with suppress(SpanError):
        located = anatomy.locate(Span(hook, hook))
        # On a bridge, only an edit at the start of a span reaches the skip connection from `hook_resid_mid`.
        return located.start if hook.endswith(".hook_resid_mid") else located.end
    return None


def _searched_site(hook: _Hook, name: str, anatomy: Anatomy, own: Site | None) -> Site | None:
    """Return the site of a place whose hook some hosts lack, or put elsewhere. `own` is the model's hook, if any."""
    layer = hook.layer
    if name == _EMBEDDINGS:
        return place_search.token_embeddings(anatomy, own)
    if name == "resid_mid":
        return place_search.middle_of_stream(anatomy, layer, own)
    if hook.name.endswith(_BEFORE_GAIN):
        return _site_before_gain(hook, anatomy, own)
    if hook.name.endswith(("hook_attn_out", "hook_mlp_out")):
        return place_search.added_to_stream(anatomy, layer, "attn" if name == "attn_out" else "mlp", own)
    # What is left are a bridge's names for the sublayers' own ends, without any norm that follows.
    if name == "attn_out":
        return own or anatomy.locate(Span.attn(layer)).end
    return own or (anatomy.mlp(layer).start if name == "mlp_in" else anatomy.mlp(layer).end)


def _site_before_gain(hook: _Hook, anatomy: Anatomy, own: Site | None) -> Site | None:
    """Return the site of `ln2.hook_normalized`: the output of the norm before the MLP, without its gain and bias."""
    found = place_search.before_gain(anatomy, hook.layer, own)
    if found is None:
        return own
    if found.is_shared and hook.is_edited:
        raise SpanError(
            f"This SAE stands in for {hook.name!r}, but on this model one norm serves both attention and MLP, so an "
            "edit there would reach both. Load it as a HookedTransformer, in transformer-lens 2 or 3, with two norms."
        )
    may_know_gain = not (hook.was_on_bridge or (hook.load_options or {}).get("fold_ln"))
    return own if found.own_hook_has_gain and may_know_gain else found.site
