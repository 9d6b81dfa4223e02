"""Finding how a model's blocks read and write the residual stream, by what they do and not by their names.

Two passes are made over a made-up input. The first finds each layer's queries, keys and values, as `projection_search`
describes. The second finds the norms: a norm lies before a sublayer if its output equals that sublayer's input, and
after it if its input equals the sublayer's output. It also finds what follows the MLP in a block such as Gemma 4's.
A model whose blocks don't fit this picture is refused, with the cause.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.edges.probing import adds_up, no_edges_error, plain_norm, possible_norms, probe_input
from lch_lens.engine.edges.projection_search import search_projections
from lch_lens.engine.forward import run
from lch_lens.engine.reads import Activation, Arguments, SiteTensor
from lch_lens.engine.reapplied_hooks import hooks_at
from lch_lens.models import Anatomy
from lch_lens.models.bridge_components import unbridged
from lch_lens.models.parts.sites import Site, main_input
from lch_lens.models.parts.stream import Block, Norm, PerLayerEmbedding, Projection, has_keys, points_after
from lch_lens.models.parts.unhooked_calls import untapped
from lch_lens.models.parts.weights import linear_map
from lch_lens.spans import Span

_SMALLEST_SCALE = 1e-25
"""Sources are recorded without the blocks' scales, so the product of those must stay well within float32's range."""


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
    search, probed = search_projections(anatomy, layers, example)
    projections = search.projections_in(probed)
    keys_from = {}
    for layer in layers:
        if layer in projections and not has_keys(projections[layer]):
            keys_from[layer] = search.layer_with_keys_of(layer, projections, probed)
        if layer not in projections or keys_from.get(layer, layer) is None:
            raise no_edges_error(
                f"the heads of layer {layer} don't each have a query, a key and a value that projections of its "
                "input give, and nothing else"
            )
    searches = [_BlockSearch(anatomy, layer, projections[layer]) for layer in layers]
    reads = {key: read for search in searches for key, read in search.reads().items()}
    calls = {block: Arguments(block, optional=True) for block in anatomy.blocks}
    results = run(anatomy, probe_input(anatomy, example), {**reads, **calls})
    tensors = _ProbedTensors.of({key: results[key] for key in reads if key in results})
    blocks = []
    for layer, block_search in enumerate(searches):
        args, kwargs = results.get(anatomy.blocks[layer], ((), {}))
        inputs = [args[key] if isinstance(key, int) else kwargs[key] for key in main_input(args, kwargs)]
        blocks.append(replace(block_search.block(tensors, inputs), keys_from=keys_from.get(layer)))
    if abs(math.prod(block.scale for block in blocks)) < _SMALLEST_SCALE:
        raise no_edges_error("its layers scale the residual stream to nothing")
    return blocks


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
            for module in possible_norms(self._module)
            if self._mlp is None or module not in self._mlp.body  # Gemma 4's branches have norms of their own.
        ]
        linears = {child: linear_map(child) for child in unbridged(self._module).children()}
        self._gate_widths = {
            Site(f"the gate of layer {layer}", child, "input"): linear.shape[1]
            for child, linear in linears.items()
            if linear is not None
        }
        """The inputs of the block's own linear maps, which may gate a per-layer embedding, and each map's width."""

    def reads(self) -> dict[_ReadKey, Activation]:
        """Return the reads that find this layer's norms, whose inputs and outputs are matched with its sublayers'."""
        required = [self._block_span.start, self._block_span.end, self._attention_span.start, self._attention_span.end]
        if self._mlp:
            required += [self._mlp.start, self._mlp.end]
        required += [projection.first_linear.site for projection in self._projections]
        optional = [site for candidate in self._candidates for site in candidate]  # These may never be called.
        optional += self._gate_widths

        reads: dict[_ReadKey, Activation] = {}
        for site in required + optional:
            reads[site, "before"] = Activation(site, optional=site in optional, before_hooks=True)
            reads[site, "after"] = Activation(site, optional=site in optional)
        return reads

    def block(self, tensors: _ProbedTensors, inputs: Sequence[Tensor]) -> Block:
        """Return the layer's wiring, from what the pass read and the block's `inputs`. Refuse an unusual layer."""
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
        block = self._with_mlp(block, after.stream_side, tensors)
        block = replace(block, per_layer=self._per_layer_embedding(block, tensors, inputs))
        return replace(block, scale=self._scale_at_end(block, tensors))

    def _scale_at_end(self, block: Block, tensors: _ProbedTensors) -> float:
        """Return the factor between the sum of what a block read and wrote, and its output: 1, or a number it holds."""
        module = unbridged(self._module)
        numbers = [*module.buffers(recurse=False), *module.parameters(recurse=False)]
        factors = [float(number.detach()) for number in numbers if number.numel() == 1 and not number.is_meta]
        if not factors or block.mlp is None:
            return 1.0
        written = [
            tensors.after_hooks[block.start],
            self._norm_after(block.attention_output, "attn", tensors).stream_side,
            self._norm_after(block.mlp.end, "mlp", tensors).stream_side,
        ]
        if block.per_layer is not None:
            written.append(tensors.after_hooks[block.per_layer.written])
        total = torch.stack(written).float().sum(dim=0)
        output = tensors.before_hooks[block.end]
        return min([1.0, *factors], key=lambda factor: float((factor * total - output).norm()))

    def _per_layer_embedding(
        self, block: Block, tensors: _ProbedTensors, inputs: Sequence[Tensor]
    ) -> PerLayerEmbedding | None:
        """Return the step that adds a per-layer embedding, if the block has one.

        The embedding is the block's second input. A linear map of its width reads the stream, and the last norm that
        the block calls writes to the stream. Each real pass checks that the stream is their sum with the other sources.
        """
        token_shape = tensors.after_hooks[block.start].shape[:2]
        called_norms = {candidate.output for candidate in self._candidates}
        last_norm = next((site for site in reversed(tensors.after_hooks) if site in called_norms), None)
        if len(inputs) < 2 or last_norm is None or last_norm.module in block.after_mlp.modules + block.mlp_norm.modules:
            return None
        for entry, width in self._gate_widths.items():
            if entry in tensors.after_hooks and inputs[1].shape == (*token_shape, width):
                embedding = Site(f"the embedding of layer {self._layer}", self._module, "input", first_input=1)
                return PerLayerEmbedding(embedding, width, entry, last_norm)
        return None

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
        """Return a module as a `Norm`, with a copy of it that can be called without its hooks."""
        module = sites.input.module
        return Norm((module,), plain_norm(module, tensors.before_hooks[sites.input], self._anatomy.compute_dtype))

    def _require_linear_projections(self, block: Block, tensors: _ProbedTensors) -> None:
        """Refuse a layer whose weights don't give its queries, keys and values, as edges compute them from those.

        A projection with a hook of the user's on its input is let through, since that hook is applied to each head.
        """
        attention_input = tensors.after_hooks[block.attention_input]
        for projection in self._projections:
            linear = projection.first_linear
            weight, bias = linear.map.read()
            with torch.no_grad():
                expected = nn.functional.linear(attention_input.to(weight), weight.T, bias)
            is_linear = adds_up(expected, tensors.before_hooks[linear.site], self._anatomy.compute_dtype)
            if not (is_linear or _is_any_hooked(block.projection_inputs[projection])):
                raise no_edges_error(
                    f"the queries, keys and values of layer {self._layer} aren't what their weights give"
                )


def _is_any_hooked(sites: Iterable[Site]) -> bool:
    """Return whether the user has a hook, other than a cache's, at any of some sites."""
    return any(map(hooks_at, sites))
