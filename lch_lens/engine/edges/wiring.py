"""Finding a model's queries, keys and values, and the norms around its layers, by what they do on a made-up input."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.modes import differentiating
from lch_lens.engine.reads import Activation
from lch_lens.engine.users_hooks import hooks_at
from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy
from lch_lens.models.hook_inspection import is_hook_point
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import Block, Norm, Projection, candidate_projections, points_after
from lch_lens.models.pretrained.preprocessing import made_up_input
from lch_lens.models.rounding import tolerance
from lch_lens.models.unhooked_calls import unhooked_copy, untapped
from lch_lens.spans import Span


def no_edges(cause: str) -> CentroidError:
    """Return the error for a model that has no graph of edges."""
    return CentroidError(f'This model has no edges: {cause}. Use units="heads" or "neurons".')


def adds_up(found: Tensor, expected: Tensor, dtype: torch.dtype) -> Tensor:
    """Return whether each vector is the expected one, but for rounding in a model of this dtype."""
    found, expected = found.detach().to(expected.device).float(), expected.detach().float()
    return ((found - expected).norm(dim=-1) <= max(1e-3, 4 * tolerance(dtype)) * expected.norm(dim=-1)).all()


def _probe(anatomy: Anatomy, example: Batch | None) -> Batch:
    is_usable = example is not None and not example.is_text
    return example.part(slice(0, 1)) if example and is_usable else Batch(made_up_input(anatomy.model, anatomy.like))


class ProjectionSearch:
    """Finds some heads' queries, keys and values in a pass that has a graph through their attention."""

    def __init__(self, anatomy: Anatomy, heads: Iterable[Units]) -> None:
        self._linears = {own: anatomy.attention_linears(own.layer) for own in heads}
        sites = (linear.site for linears in self._linears.values() for linear in linears)
        self.reads = {site: Activation(site, optional=True, is_raw=True) for site in sites}
        self.reads |= {heads.site: Activation(heads.site, before_hooks=True) for heads in self._linears}

    def found(self, seen: Mapping[Site, Any]) -> dict[int, tuple[Projection, ...]]:
        """Return those of the layers in which they can be found, given what that pass read."""
        found = {}
        for own, linears in self._linears.items():
            used = [each for each in linears if each.site in seen and seen[each.site].tensor.requires_grad]
            guesses = (guess for guess in candidate_projections(used, own) if _are_such(guess, own, seen))
            if guess := next(guesses, None):
                found[own.layer] = guess
        return found


def projections_of(
    anatomy: Anatomy, layers: Collection[int], example: Batch | None = None
) -> dict[int, tuple[Projection, ...]]:
    """Return those of the layers in which they can be found."""
    search = ProjectionSearch(anatomy, [anatomy.units("heads", layer) for layer in layers])
    with differentiating():
        zero = anatomy.like.new_zeros((), requires_grad=True)
        edits = [Edit(anatomy.locate(Span.attn(layer)).start, shift=zero) for layer in layers]
        return search.found(run(anatomy, _probe(anatomy, example), search.reads, edits))


def _are_such(guess: Sequence[Projection], heads: Units, seen: Mapping[Site, Any]) -> bool:
    """A token's output doesn't depend on other tokens' queries, and is a weighted sum of their values."""
    z, (query, _, value) = seen[heads.site].tensor, guess
    is_first = value.columns[:, 0] != nn.functional.pad(value.columns[:-1, 0], (1, 0), value=-1)
    direction = torch.arange(z.shape[-1], device="cpu").square().cos().view(heads.count, -1) * is_first[:, None]
    total = (z[0, -1] * direction.flatten().to(z)).sum()
    tensors = [seen[each.linear.site].tensor for each in (query, value)]
    slopes = torch.autograd.grad(total, tensors, retain_graph=True, materialize_grads=True)
    at_queries, at_values = (own.float().cpu().reshape(z.shape[1], -1) for own in slopes)
    summed, direction = at_values.sum(dim=0)[value.columns][is_first], nn.functional.normalize(direction[is_first])
    along = (summed * direction).sum(dim=-1).norm()
    return bool(along > 0.99 * summed.norm()) and not at_queries[:-1, query.columns].any()


def blocks_of(anatomy: Anatomy, example: Batch | None = None) -> list[Block]:
    """Return a transformer's blocks, if each of their parts reads the residual stream through one norm or none."""
    return untapped(partial(_blocks_of, anatomy, example))  # An open block's edits aren't part of the wiring.


def _blocks_of(anatomy: Anatomy, example: Batch | None) -> list[Block]:
    layers = range(anatomy.n_layers)
    projections = projections_of(anatomy, layers, example)
    if missing := [layer for layer in layers if layer not in projections]:
        raise no_edges(f"the queries, keys and values of layer {missing[0]} aren't linear maps of its input")
    searches = [_BlockSearch(anatomy, layer, projections[layer]) for layer in layers]
    reads = {key: read for search in searches for key, read in search.reads().items()}
    seen = {key: found.tensor for key, found in run(anatomy, _probe(anatomy, example), reads).items()}
    return [search.block(seen) for search in searches]


class _BlockSearch:
    """Matches the tensors of one layer in one pass. The user's hooks may change a tensor, so what one module gave is
    taken after its hooks, and what the next one got before them."""

    def __init__(self, anatomy: Anatomy, layer: int, projections: tuple[Projection, ...]) -> None:
        self._anatomy, self._layer, self._projections = anatomy, layer, projections
        self._module = anatomy.blocks[layer]
        self._whole = anatomy.locate(Span.blocks(layer))
        self._attention = anatomy.locate(Span.attn(layer))
        self._mlp = anatomy.mlp(layer) if layer in anatomy.mlp_layers() else None
        self._norms = [(Site("a norm", norm, "input"), Site("a norm", norm)) for norm in _norms_in(self._module)]

    def reads(self) -> dict[tuple[Site, str], Activation]:
        """Return what the pass is to read, by site and by whether that is "before" or "after" the hooks."""
        needed = [self._whole.start, self._whole.end, self._attention.start, self._attention.end]
        needed += [self._mlp.start, self._mlp.end] if self._mlp else []
        needed += [projection.linear.site for projection in self._projections]
        possible = [site for ends in self._norms for site in ends]
        return {
            (site, when): Activation(site, optional=site in possible, before_hooks=when == "before")
            for site in [*needed, *possible]
            for when in ("before", "after")
        }

    def _norm(self, ends: tuple[Site, Site], seen: Mapping[Any, Tensor]) -> Norm:
        module, given = ends[0].module, seen[ends[0], "before"]
        whole, inner = (unhooked_copy(each) for each in (module, getattr(module, "original_component", module)))
        # A bridge spells out a norm that torch has in one operation.
        with torch.no_grad():
            is_same = adds_up(inner(given.clone()), whole(given.clone()), self._anatomy.compute_dtype)
        return Norm((module,), inner if is_same else whole)

    def _norm_before(self, site: Site, seen: Mapping[Any, Tensor]) -> tuple[Norm, Tensor]:
        """Return the norm that feeds a site, and the stream as that takes it."""
        tensor = seen[site, "before"]
        for ends in self._norms:
            if (ends[1], "after") in seen and torch.equal(seen[ends[1], "after"].flatten(), tensor.flatten()):
                return self._norm(ends, seen), seen[ends[0], "before"].reshape(tensor.shape)
        return Norm(), tensor

    def _norm_after(self, site: Site, part: Literal["attn", "mlp"], seen: Mapping[Any, Tensor]) -> tuple[Norm, Tensor]:
        """Return the norm that a site feeds, and what that writes to the stream."""
        tensor = seen[site, "after"]
        for ends in self._norms:
            if (ends[1], "after") in seen and torch.equal(seen[ends[0], "before"].flatten(), tensor.flatten()):
                norm = self._norm(ends, seen)
                norm = replace(norm, modules=(*norm.modules, *points_after(self._module, part)))
                return norm, seen[ends[1], "after"].reshape(tensor.shape)
        return Norm(), tensor

    def block(self, seen: Mapping[Any, Tensor]) -> Block:
        """Return the layer's block, given what the pass read."""
        anatomy, layer, attention = self._anatomy, self._layer, self._attention
        stream, heads = seen[self._whole.start, "after"], anatomy.units("heads", layer)
        attention_norm, read = self._norm_before(attention.start, seen)
        after_attention, written = self._norm_after(attention.end, "attn", seen)
        if not adds_up(read, stream, anatomy.compute_dtype) or heads.writer is None:
            raise no_edges(f"the attention of layer {layer} doesn't read the residual stream through one norm")
        block = Block(
            self._module,
            self._whole.start,
            self._whole.end,
            anatomy.attention_module(layer),
            attention.start,
            attention.end,
            attention_norm,
            self._projections,
            heads,
            after_attention,
        )
        self._require_linear_projections(block, seen)
        if self._mlp is None:
            return block
        mlp_norm, read = self._norm_before(self._mlp.start, seen)
        is_parallel = torch.equal(read, stream)
        # Under a hook on the way, it is left to each pass to check the sum.
        on_the_way = [*block.stream_sites[1:-1], *(Site("", module) for module in after_attention.modules[1:])]
        if not (is_parallel or _is_hooked(on_the_way) or adds_up(read, stream + written, anatomy.compute_dtype)):
            raise no_edges(
                f"in layer {layer}, the stream isn't the sum of what was written to it. A norm on the stream "
                "itself, as in BERT, or a scale on a layer's output does that"
            )
        after_mlp, _ = self._norm_after(self._mlp.end, "mlp", seen)
        return replace(block, mlp=self._mlp, mlp_norm=mlp_norm, after_mlp=after_mlp, is_parallel=is_parallel)

    def _require_linear_projections(self, block: Block, seen: Mapping[Any, Tensor]) -> None:
        for via, projection in enumerate(self._projections):
            weight, bias = projection.linear.map.read()
            with torch.no_grad():
                expected = nn.functional.linear(seen[block.attention_input, "after"].to(weight), weight.T, bias)
            is_linear = adds_up(expected, seen[projection.linear.site, "before"], self._anatomy.compute_dtype)
            if not (is_linear or _is_hooked(block.projection_inputs(via))):
                raise no_edges(f"the queries, keys and values of layer {self._layer} aren't what their weights give")


def _is_hooked(sites: Iterable[Site]) -> bool:
    return any(map(hooks_at, sites))


def _norms_in(block: nn.Module) -> list[nn.Module]:
    """Return a block's children that hold no matrix."""
    children = getattr(block, "original_component", block).children()
    return [
        child
        for child in children
        if all(weight.ndim == 1 for weight in child.parameters())
        and not (is_hook_point(child) or isinstance(child, nn.Identity | nn.Dropout))
        and (next(child.parameters(), None) is not None or "norm" in type(child).__name__.lower())
    ]
