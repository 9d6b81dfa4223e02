"""Finding how a model's blocks read and write the residual stream, by what they do and not by their names.

Two passes are made over a made-up input. The first finds each layer's queries, keys and values: of the ways to take the
attention's linear maps as those three, it picks the one whose gradients fit. The second finds the norms: a norm lies
before a sublayer if its output equals that sublayer's input, and after it if its input equals the sublayer's output.
A model whose blocks don't fit this picture is refused, with the cause.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.modes import gradients_enabled
from lch_lens.engine.reads import Activation, SiteTensor
from lch_lens.engine.reapplied_hooks import hooks_at
from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy
from lch_lens.models.hook_inspection import is_hook_point
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import Block, Norm, Projection, candidate_projections, points_after
from lch_lens.models.parts.unhooked_calls import unhooked_copy, untapped
from lch_lens.models.pretrained.preprocessing import made_up_input
from lch_lens.models.rounding import tolerance
from lch_lens.spans import Span

_LEAST_TOLERANCE = 1e-3
"""In any dtype, vectors count as equal if they differ by no more than this share of their length."""
_LEAST_COSINE = 0.99
"""How nearly parallel two gradients must be, to count as pointing the same way."""


def no_edges_error(cause: str) -> CentroidError:
    """Return the error for a model that has no graph of edges. `cause` is a clause that says why."""
    return CentroidError(f'This model has no edges: {cause}. Use units="heads" or "neurons".')


def adds_up(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> Tensor:
    """Return whether every vector is the expected one, but for rounding in a model of this dtype.

    The answer is a tensor on the device, so that the caller chooses when to wait for it.
    """
    actual = actual.detach().to(expected.device).float()
    expected = expected.detach().float()
    allowed = max(_LEAST_TOLERANCE, 4 * tolerance(dtype))
    return ((actual - expected).norm(dim=-1) <= allowed * expected.norm(dim=-1)).all()


def _probe_input(anatomy: Anatomy, example: Batch | None) -> Batch:
    """Return one input to find the wiring on: the user's first if it isn't text, as size may matter; else made up."""
    if example is not None and not example.is_text:
        return example.part(slice(0, 1))
    return Batch(made_up_input(anatomy.model, anatomy.activation_template))


# ---- Queries, keys and values


class ProjectionSearch:
    """Finds some layers' queries, keys and values in a pass that has an autograd graph through their attention.

    Attributes:
        reads: What that pass must read. Pass its results to `projections_in`.
    """

    def __init__(self, anatomy: Anatomy, heads: Iterable[Units]) -> None:
        self._linears = {group: anatomy.attention_linears(group.layer) for group in heads}
        linear_sites = [linear.site for linears in self._linears.values() for linear in linears]
        self.reads = {site: Activation(site, optional=True, is_raw=True) for site in linear_sites}
        self.reads |= {group.site: Activation(group.site, before_hooks=True) for group in self._linears}

    def projections_in(self, results: Mapping[Site, SiteTensor]) -> dict[int, tuple[Projection, ...]]:
        """Return each layer's query, key and value projections. A layer in which they can't be found is left out."""
        projections = {}
        for heads, linears in self._linears.items():
            called = [linear for linear in linears if linear.site in results]
            in_graph = [linear for linear in called if results[linear.site].tensor.requires_grad]
            for guess in candidate_projections(in_graph, heads):
                if _fits_attention(guess, heads, results):
                    projections[heads.layer] = guess
                    break
        return projections


def projections_of(
    anatomy: Anatomy, layers: Collection[int], example: Batch | None = None
) -> dict[int, tuple[Projection, ...]]:
    """Run one pass, and return the query, key and value projections of each of `layers` where they can be found."""
    search = ProjectionSearch(anatomy, [anatomy.units("heads", layer) for layer in layers])
    with gradients_enabled():
        # Adding a zero that needs a gradient makes the pass record a graph through each attention layer.
        zero = anatomy.activation_template.new_zeros((), requires_grad=True)
        edits = [Edit(anatomy.locate(Span.attn(layer)).start, shift=zero) for layer in layers]
        return search.projections_in(run(anatomy, _probe_input(anatomy, example), search.reads, edits))


def _fits_attention(guess: Sequence[Projection], heads: Units, results: Mapping[Site, SiteTensor]) -> bool:
    """Return whether a guess at the queries, keys and values behaves as attention's do.

    Take the last token's head outputs along some direction, and differentiate that. An output is a weighted sum of the
    values, so the gradients in a head's values, summed over tokens, point in that same direction. And it depends on no
    other token's query, so the gradient in those is zero. What is left are the keys.
    """
    query, _, value = guess
    z = results[heads.site].tensor
    # Of heads that share their values, only the first is used, or their gradients would mix.
    first_columns = value.columns[:, 0]
    is_used = first_columns != nn.functional.pad(first_columns[:-1], (1, 0), value=-1)
    arbitrary_numbers = torch.arange(z.shape[-1], device="cpu").square().cos()
    directions = arbitrary_numbers.view(heads.count, -1) * is_used[:, None]
    output = (z[0, -1] * directions.flatten().to(z)).sum()

    projected = [results[query.linear.site].tensor, results[value.linear.site].tensor]
    gradients = torch.autograd.grad(output, projected, retain_graph=True, materialize_grads=True)
    n_tokens = z.shape[1]
    query_gradients, value_gradients = (gradient.float().cpu().reshape(n_tokens, -1) for gradient in gradients)

    summed = value_gradients.sum(dim=0)[value.columns][is_used]
    along_directions = (summed * nn.functional.normalize(directions[is_used])).sum(dim=-1)
    are_values = bool(along_directions.norm() > _LEAST_COSINE * summed.norm())
    are_queries = not query_gradients[:-1, query.columns].any()
    return are_values and are_queries


# ---- Norms, and whole blocks


def blocks_of(anatomy: Anatomy, example: Batch | None = None) -> list[Block]:
    """Return how each block reads and writes the stream. Refuse a model unless it does so through single norms or none.

    Args:
        anatomy: The anatomy of the model.
        example: For a model of images, an input of the size that it will be given.
    """
    return untapped(partial(_search_blocks, anatomy, example))  # A `with` block's edits aren't part of the wiring.


def _search_blocks(anatomy: Anatomy, example: Batch | None) -> list[Block]:
    """Make the two passes that `blocks_of` needs: one for all the projections, and one for all the norms."""
    layers = range(anatomy.n_layers)
    projections = projections_of(anatomy, layers, example)
    for layer in layers:
        if layer not in projections:
            raise no_edges_error(f"the queries, keys and values of layer {layer} aren't linear maps of its input")
    searches = [_BlockSearch(anatomy, layer, projections[layer]) for layer in layers]
    reads = {key: read for search in searches for key, read in search.reads().items()}
    results = run(anatomy, _probe_input(anatomy, example), reads)
    tensors = _ProbedTensors.of(results)
    return [search.block(tensors) for search in searches]


_ReadKey = tuple[Site, Literal["before", "after"]]
"""A site, and whether it is read before or after the user's hooks."""


class _ProbedTensors(NamedTuple):
    """The tensors of the pass that finds the norms, by site.

    A user's hook may change a tensor on its way. So what one module gave is taken after the hooks on it, and what the
    next one got is taken before the hooks on that.
    """

    before_hooks: dict[Site, Tensor]
    after_hooks: dict[Site, Tensor]

    @classmethod
    def of(cls, results: Mapping[_ReadKey, SiteTensor]) -> _ProbedTensors:
        """Sort a pass's results by whether they were read before or after the hooks."""
        return cls(
            before_hooks={site: result.tensor for (site, when), result in results.items() if when == "before"},
            after_hooks={site: result.tensor for (site, when), result in results.items() if when == "after"},
        )


class _NormSites(NamedTuple):
    """The input and the output of a module that may be a norm."""

    input: Site
    output: Site


class _NormAndStream(NamedTuple):
    """A norm between a sublayer and the residual stream, which is empty if there is none."""

    norm: Norm
    stream_side: Float[Tensor, "1 pos d_model"]
    """The tensor on the stream's side of the norm: what the sublayer takes from the stream, or what it adds to it."""


class _BlockSearch:
    """Finds the norms of one layer, by matching tensors of one pass."""

    def __init__(self, anatomy: Anatomy, layer: int, projections: tuple[Projection, ...]) -> None:
        self._anatomy = anatomy
        self._layer = layer
        self._projections = projections
        self._module = anatomy.blocks[layer]
        self._block_span = anatomy.locate(Span.blocks(layer))
        self._attention_span = anatomy.locate(Span.attn(layer))
        self._mlp = anatomy.mlp(layer) if layer in anatomy.mlp_layers() else None
        self._candidates = [
            _NormSites(Site("a norm", module, "input"), Site("a norm", module))
            for module in _possible_norms(self._module)
        ]

    def reads(self) -> dict[_ReadKey, Activation]:
        """Return the reads that find this layer's norms, whose inputs and outputs are matched with its sublayers'."""
        required = [self._block_span.start, self._block_span.end, self._attention_span.start, self._attention_span.end]
        if self._mlp:
            required += [self._mlp.start, self._mlp.end]
        required += [projection.linear.site for projection in self._projections]
        optional = [site for candidate in self._candidates for site in candidate]  # These may never be called.

        reads: dict[_ReadKey, Activation] = {}
        for site in required + optional:
            reads[site, "before"] = Activation(site, optional=site in optional, before_hooks=True)
            reads[site, "after"] = Activation(site, optional=site in optional)
        return reads

    def block(self, tensors: _ProbedTensors) -> Block:
        """Return the layer's wiring, given the tensors that the pass read. Refuse a layer that has another shape."""
        anatomy = self._anatomy
        stream = tensors.after_hooks[self._block_span.start]
        heads = anatomy.units("heads", self._layer)
        before = self._norm_before(self._attention_span.start, tensors)
        after = self._norm_after(self._attention_span.end, "attn", tensors)
        if not adds_up(before.stream_side, stream, anatomy.compute_dtype) or heads.writer is None:
            raise no_edges_error(
                f"the attention of layer {self._layer} doesn't read the residual stream through one norm"
            )
        block = Block(
            module=self._module,
            start=self._block_span.start,
            end=self._block_span.end,
            attention=anatomy.attention_module(self._layer),
            attention_input=self._attention_span.start,
            attention_output=self._attention_span.end,
            attention_norm=before.norm,
            projections=self._projections,
            heads=heads,
            after_attention=after.norm,
        )
        self._require_linear_projections(block, tensors)
        return self._with_mlp(block, after.stream_side, tensors)

    def _with_mlp(self, block: Block, attention_written: Tensor, tensors: _ProbedTensors) -> Block:
        """Return a block with the wiring of its MLP added, if it has one.

        The MLP must read the stream that entered the block, as in a parallel block, or that plus `attention_written`.
        """
        if self._mlp is None:
            return block
        stream = tensors.after_hooks[block.start]
        before = self._norm_before(self._mlp.start, tensors)
        is_parallel = torch.equal(before.stream_side, stream)
        # A hook between the attention and the MLP spoils the sum here. Each real pass then checks it, with the hook.
        sites_between = [*block.stream_sites[1:-1], *(Site("", point) for point in block.after_attention.modules[1:])]
        must_be_sum = not (is_parallel or _is_any_hooked(sites_between))
        if must_be_sum and not adds_up(before.stream_side, stream + attention_written, self._anatomy.compute_dtype):
            raise no_edges_error(
                f"in layer {self._layer}, the stream isn't the sum of what was written to it. A norm on the stream "
                "itself, as in BERT, or a scale on a layer's output does that"
            )
        after = self._norm_after(self._mlp.end, "mlp", tensors)
        return replace(block, mlp=self._mlp, mlp_norm=before.norm, after_mlp=after.norm, is_parallel=is_parallel)

    def _called_candidates(self, tensors: _ProbedTensors) -> list[_NormSites]:
        """Return the layer's modules that look like norms, without any that the pass never called."""
        return [candidate for candidate in self._candidates if candidate.output in tensors.after_hooks]

    def _norm_before(self, sublayer_input: Site, tensors: _ProbedTensors) -> _NormAndStream:
        """Return the norm whose output is a sublayer's input, and what it read; or an empty norm and that input."""
        tensor = tensors.before_hooks[sublayer_input]
        for candidate in self._called_candidates(tensors):
            if torch.equal(tensors.after_hooks[candidate.output].flatten(), tensor.flatten()):
                stream = tensors.before_hooks[candidate.input].reshape(tensor.shape)
                return _NormAndStream(self._as_norm(candidate, tensors), stream)
        return _NormAndStream(Norm(), tensor)

    def _norm_after(
        self, sublayer_output: Site, sublayer: Literal["attn", "mlp"], tensors: _ProbedTensors
    ) -> _NormAndStream:
        """Return the norm on a sublayer's output, with later hook points, and its result; or an empty norm if none."""
        tensor = tensors.after_hooks[sublayer_output]
        for candidate in self._called_candidates(tensors):
            if torch.equal(tensors.before_hooks[candidate.input].flatten(), tensor.flatten()):
                norm = self._as_norm(candidate, tensors)
                norm = replace(norm, modules=(*norm.modules, *points_after(self._module, sublayer)))
                return _NormAndStream(norm, tensors.after_hooks[candidate.output].reshape(tensor.shape))
        return _NormAndStream(Norm(), tensor)

    def _as_norm(self, sites: _NormSites, tensors: _ProbedTensors) -> Norm:
        """Return a module as a `Norm`, with a copy of it that can be called without its hooks.

        A bridge spells out in several steps a norm that torch has as one. If the module that it wraps gives the same
        output, the copy is of that faster one.
        """
        module = sites.input.module
        wrapper = unhooked_copy(module)
        wrapped = unhooked_copy(getattr(module, "original_component", module))
        example = tensors.before_hooks[sites.input]
        with torch.no_grad():
            are_the_same = adds_up(wrapped(example.clone()), wrapper(example.clone()), self._anatomy.compute_dtype)
        return Norm((module,), wrapped if are_the_same else wrapper)

    def _require_linear_projections(self, block: Block, tensors: _ProbedTensors) -> None:
        """Refuse a layer whose weights don't give its queries, keys and values, as edges compute them from those.

        A projection with a hook of the user's on its input is let through, since that hook is applied to each head.
        """
        attention_input = tensors.after_hooks[block.attention_input]
        for via, projection in enumerate(self._projections):
            weight, bias = projection.linear.map.read()
            with torch.no_grad():
                expected = nn.functional.linear(attention_input.to(weight), weight.T, bias)
            is_linear = adds_up(expected, tensors.before_hooks[projection.linear.site], self._anatomy.compute_dtype)
            if not (is_linear or _is_any_hooked(block.projection_inputs(via))):
                raise no_edges_error(
                    f"the queries, keys and values of layer {self._layer} aren't what their weights give"
                )


def _is_any_hooked(sites: Iterable[Site]) -> bool:
    """Return whether the user has a hook, other than a cache's, at any of some sites."""
    return any(map(hooks_at, sites))


def _possible_norms(block: nn.Module) -> list[nn.Module]:
    """Return the children of a block that may be norms or learned scales."""
    children = getattr(block, "original_component", block).children()
    return [child for child in children if _may_be_norm(child)]


def _may_be_norm(module: nn.Module) -> bool:
    """Return whether a module's weights are all vectors, as a norm's are; or it has none, but is called a norm."""
    if is_hook_point(module) or isinstance(module, nn.Identity | nn.Dropout):
        return False
    weights = list(module.parameters())
    if not weights:
        return "norm" in type(module).__name__.lower()
    return all(weight.ndim == 1 for weight in weights)
