"""The side of an anatomy that finds each layer's attention, MLP and units."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from torch import nn

from lch_lens.errors import SpanError
from lch_lens.models.anatomy.model_basics import ModelBasics
from lch_lens.models.bridge_components import unbridged
from lch_lens.models.parts.experts import is_mixture, mixture_of
from lch_lens.models.parts.experts.split_mlps import part_left_out
from lch_lens.models.parts.heads import no_heads_error
from lch_lens.models.parts.layer_units import HEADS, Units
from lch_lens.models.parts.mlp import Mlp, why_no_neurons
from lch_lens.models.parts.mlp_layouts import Linear, weighted_parts
from lch_lens.models.parts.sites import Site, SiteRange
from lch_lens.models.parts.weights import linear_map


class ModelLayers(ModelBasics, ABC):
    """Finds the parts of a model's numbered layers. Asking for a part that a layer lacks raises a `SpanError`."""

    # ---- Blocks

    @property
    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]:
        """The transformer's blocks, in order. An encoder's come before its decoder's."""

    @property
    def n_layers(self) -> int:
        """The number of layers that `Span.mlp`, `Span.attn` and `Span.blocks` can name."""
        return len(self.blocks)

    @abstractmethod
    def _block_ends(self, layer: int) -> SiteRange:
        """Return the sites of the residual stream as it enters a block, and as it leaves."""

    def is_residual(self, site: Site) -> bool:
        """Return whether a site's tensor is the residual stream: a block's input or output, or `hook_resid_*`."""
        block_ends = [end.module for layer in range(len(self.blocks)) for end in self._block_ends(layer)]
        return "hook_resid_" in site.name or site.module in block_ends or site.module in self.blocks

    def is_in_encoder(self, layer: int) -> bool:
        """Return whether a layer is in an encoder, and so reaches the logits only through a decoder's attention."""
        return self.is_encoder_decoder and self.blocks[layer] not in self._other_towers

    def is_in_decoder(self, layer: int) -> bool:
        """Return whether a layer is in the decoder of an encoder-decoder, and so has cross-attention."""
        return self.is_encoder_decoder and not self.is_in_encoder(layer)

    def other_parts(self, layer: int) -> list[Site]:
        """Return the outputs of a block's children that hold matrices but no heads and no MLP, such as a convolution.

        They carry information too, though no unit stands for them, so path patching must hold them fixed.
        """
        if not self.blocks:
            return []
        covered = {units.site.module for units in self.every_unit([layer])}
        if layer in self.mlp_layers():
            mlp = self.mlp(layer)
            covered |= {mlp.start.module, mlp.end.module, *mlp.body}
        sites = []
        for name, child in unbridged(self.blocks[layer]).named_children():
            has_matrix = any(weight.ndim > 1 for weight in child.parameters())
            if has_matrix and covered.isdisjoint(child.modules()):
                sites.append(Site(f"the {name} of layer {layer}", child))
        return sites

    # ---- Attention

    @abstractmethod
    def _attention_ends(self, layer: int) -> SiteRange:
        """Return the sites of the attention's input, after any norm, and of its output, before the stream is added."""

    def has_attention(self, layer: int) -> bool:
        """Return whether a layer has attention. The state-space layers of a hybrid model have none."""
        try:
            self._attention_ends(layer)
        except SpanError:
            return False
        return True

    @abstractmethod
    def attention_module(self, layer: int) -> nn.Module:
        """Return the module that computes a layer's self-attention."""

    def attention_linears(self, layer: int) -> list[Linear]:
        """Return the linear maps inside a layer's attention, except for the output projection.

        They are the candidates for the query, key and value projections, which edges need.
        """
        attention = self.attention_module(layer)
        path_of = dict(weighted_parts(attention, ""))
        if unbridged(attention) in path_of:  # It has weights of its own, such as sinks, and hides its layers.
            del path_of[unbridged(attention)]
            path_of |= weighted_parts(unbridged(attention), "")
        heads_module = self._heads(layer).site.module
        in_output_projection: set[nn.Module] = set()
        for part in path_of:
            if heads_module in part.modules():
                in_output_projection.update(part.modules())
        linears = []
        for part, path in path_of.items():
            linear = None if part in in_output_projection else linear_map(part)
            if linear is not None:
                output_module = part._modules.get("hook_out") or part  # A bridge's layer ends with a hook point.
                linears.append(Linear(Site(f"the {path} of layer {layer}", output_module, tokenwise=True), linear))
        return linears

    # ---- MLPs

    def mlp_layers(self) -> list[int]:
        """Return the numbers of the layers that have an MLP."""
        return list(range(self.n_layers))

    @abstractmethod
    def mlp(self, layer: int) -> Mlp:
        """Return a layer's MLP, built anew in each call, since the user may have changed the model."""

    def whole_mlp(self, layer: int) -> Mlp:
        """Return a layer's MLP. Refuse one that is only a part of what its block has in the place of an MLP."""
        mlp = self.mlp(layer)
        left_out = part_left_out(mlp, self.blocks[layer]) if self.blocks else None
        if left_out is not None:
            raise SpanError(
                f"Layer {layer} has {left_out!r} beside its MLP, and joins them in a way that lch_lens doesn't know. "
                f"So no span or unit is the layer's whole MLP. Span.blocks({layer}) has a centroid."
            )
        return mlp

    def norm_after_mlp(self, layer: int) -> nn.Module | None:
        """Return the norm between a layer's MLP and the residual stream, as in Gemma 2 and OLMo 2; or else None."""
        return getattr(unbridged(self.blocks[layer]), "post_feedforward_layernorm", None)

    # ---- Units

    def units(self, kind: str, layer: int) -> Units:
        """Return a layer's "heads", "cross_heads" or "neurons", or raise a `SpanError` that says why not."""
        if kind == "heads":
            return self._heads(layer)
        if kind == "cross_heads":
            if not self.is_in_decoder(layer):
                raise SpanError(f'Layer {layer} attends to no encoder. Name other layers, or pass units="heads".')
            return replace(self._cross_heads(layer), kind=kind)
        return self._neurons(layer)

    def experts(self, layer: int) -> list[Units]:
        """Return the routed experts of a layer, and then any shared ones; or [] if it is no mixture."""
        mlp = self.whole_mlp(layer) if layer in self.mlp_layers() else None
        if mlp is None or not is_mixture(mlp):
            return []
        mixture = mixture_of(mlp)
        if mixture is None:
            raise _cannot_follow("experts", mlp)
        return mixture.experts(mlp.end)

    def every_unit(self, layers: Iterable[int] | None = None) -> list[Units]:
        """Return the heads and neurons of some layers, or of all, in the order in which they are computed.

        A kind that can't be found in a layer is left out there.
        """
        if layers is None:
            layers = range(self.n_layers)
        groups = []
        for layer in layers:
            for kind in (*HEADS, "neurons"):
                with suppress(SpanError):
                    groups.append(self.units(kind, layer))
        return groups

    @abstractmethod
    def _heads(self, layer: int) -> Units:
        """Return the heads of a layer's self-attention."""

    def _cross_heads(self, layer: int) -> Units:
        """Refuse to find the heads by which a decoder reads its encoder. Hosts that run decoders override this."""
        raise no_heads_error(layer)

    def _neurons(self, layer: int) -> Units:
        """Return the neurons inside a layer's MLP, or raise a `SpanError` that says why not."""
        if layer not in self.mlp_layers():
            raise SpanError(f"The neurons of layer {layer} can't be followed: it has no MLP that lch_lens can find.")
        mlp = self.whole_mlp(layer)
        mixture = mixture_of(mlp)
        if mixture is not None:
            return mixture.neurons(mlp.end)
        projection = mlp.output_projection
        if projection is None:
            raise _cannot_follow("neurons", mlp)
        n_neurons, _ = projection.map.shape
        return Units("neurons", layer, projection.site, n_neurons, writer=projection.map.weight)


def _cannot_follow(kind: str, mlp: Mlp) -> SpanError:
    """Return the error for an MLP whose neurons or experts can't be read or edited. Any public call may raise it."""
    return SpanError(
        f"The {kind} of layer {mlp.layer} can't be followed: {why_no_neurons(mlp)}. The whole MLP can still be a unit, "
        'of the kind "mlps".'
    )
