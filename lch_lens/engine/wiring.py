"""Finding a model's queries, keys and values, and the norms around its layers, by what they do on a made-up input."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.modes import differentiating
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy
from lch_lens.models.mlp import tolerance
from lch_lens.models.preprocessing import made_up_input
from lch_lens.models.sites import Site, is_hook_point, unhooked_copy
from lch_lens.models.stream import Block, Norm, Projection, candidate_projections
from lch_lens.models.unembed import through_norm
from lch_lens.models.units import Units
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
        self.reads |= {own.site: Activation(own.site) for own in self._linears}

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


def _identity(tensor: Tensor) -> Tensor:
    return tensor


def blocks_of(anatomy: Anatomy, example: Batch | None = None) -> list[Block]:
    """Return a transformer's blocks, if each of their parts reads the residual stream through one norm or none."""
    layers, dtype = range(anatomy.n_layers), anatomy.compute_dtype
    projections = projections_of(anatomy, layers, example)
    if missing := [layer for layer in layers if layer not in projections]:
        raise no_edges(f"the queries, keys and values of layer {missing[0]} aren't linear maps of its input")
    parts: list[Any] = [
        (
            anatomy.locate(Span.blocks(layer)),
            anatomy.locate(Span.attn(layer)),
            anatomy.mlp(layer) if layer in anatomy.mlp_layers() else None,
        )
        for layer in layers
    ]
    norms = [
        [(Site("a norm", own, "input"), Site("a norm", own)) for own in _norms_in(block)] for block in anatomy.blocks
    ]
    sites = [site for own in parts for part in filter(None, own) for site in (part.start, part.end)]
    reads = {site: Activation(site) for site in sites}
    reads |= {site: Activation(site, optional=True) for own in norms for ends in own for site in ends}
    reads |= {each.linear.site: Activation(each.linear.site) for own in projections.values() for each in own}
    seen = {site: own.tensor for site, own in run(anatomy, _probe(anatomy, example), reads).items()}

    def around(layer: int, site: Site, side: int) -> tuple[Norm, Tensor]:
        """Return the norm whose input (0) or output (1) a site's tensor is, and the tensor on its other side."""
        for ends in norms[layer]:
            if ends[1] in seen and torch.equal(seen[ends[side]].flatten(), seen[site].flatten()):
                norm, given, normed = ends[0].module, seen[ends[0]], seen[ends[1]]
                # A bridge spells out a norm that torch has in one operation.
                inner = unhooked_copy(getattr(norm, "original_component", norm))
                norm = inner if adds_up(inner(given.clone()), normed, dtype) else unhooked_copy(norm)
                return norm, seen[ends[1 - side]].reshape(seen[site].shape)
        return _identity, seen[site]

    blocks = []
    for layer, (block, attention, mlp) in enumerate(parts):
        stream, (norm, read) = seen[block.start], around(layer, attention.start, 1)
        after, written = around(layer, attention.end, 0)
        if not adds_up(read, stream, dtype) or (heads := anatomy.units("heads", layer)).writer is None:
            raise no_edges(f"the attention of layer {layer} doesn't read the residual stream through one norm")
        for linear in {each.linear for each in projections[layer]}:
            weight, bias = linear.map.read()
            own = nn.functional.linear(seen[attention.start].to(weight), weight.T, bias)
            if not adds_up(own, seen[linear.site], dtype):
                raise no_edges(f"the queries, keys and values of layer {layer} aren't what their weights give")
        mlp_norm: Norm = _identity
        after_mlp, is_parallel = mlp_norm, False
        if mlp is not None:
            (mlp_norm, read), after_mlp = around(layer, mlp.start, 1), around(layer, mlp.end, 0)[0]
            is_parallel = torch.equal(read, stream)
            if not (is_parallel or adds_up(read, stream + written, dtype)):
                raise no_edges(
                    f"in layer {layer}, the stream isn't the sum of what was written to it. A norm on the stream "
                    "itself, as in BERT, or a scale on a layer's output does that"
                )
        ones = torch.ones_like(stream[0, 0], dtype=torch.promote_types(stream.dtype, torch.float32))
        gain = None if after is _identity else (after, through_norm(after, ones, stream))
        module = anatomy.attention_module(layer)
        of_heads = attention.start, norm, projections[layer], heads, gain
        blocks.append(Block(block.start, block.end, module, *of_heads, mlp, mlp_norm, after_mlp, is_parallel))
    return blocks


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
