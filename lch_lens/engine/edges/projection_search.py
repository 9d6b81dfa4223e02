"""Finding where an attention layer computes each head's query, key and value, by what the layer does.

Of the ways to take the layer's linear maps and norms as those three, the search picks the first whose gradients fit:
the values are what a head averages, a query acts only on its own token, and no head depends on another's entries.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.edges.probing import adds_up, plain_norm, possible_norms, probe_input
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.modes import gradients_enabled
from lch_lens.engine.reads import Activation, SiteTensor
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.mlp_layouts import Linear
from lch_lens.models.parts.sites import Site, SiteRange
from lch_lens.models.parts.stream import KEY, QUERY, VALUE, InnerNorm, Projection
from lch_lens.spans import Span

Projections = tuple[Projection, ...]
"""All of one layer's projections."""
_Results = Mapping[Site, SiteTensor]

_LEAST_COSINE = 0.99
"""How nearly parallel two gradients must be, to count as pointing the same way."""


class ProjectionSearch:
    """Finds some layers' queries, keys and values in a pass that has an autograd graph through their attention.

    Attributes:
        reads: What that pass must read. Pass its results to `projections_in`.
    """

    def __init__(self, anatomy: Anatomy, heads: Iterable[Units]) -> None:
        self._layers = {group.layer: _LayerSearch(anatomy, group) for group in heads}
        self.reads = {site: read for search in self._layers.values() for site, read in search.reads.items()}

    def projections_in(self, results: _Results) -> dict[int, Projections]:
        """Return each layer's projections. A layer in which they can't be found is left out."""
        projections = {}
        for layer, search in self._layers.items():
            fitting = next((guess for guess in search.guesses(results) if _fits(guess, search.heads, results)), None)
            if fitting is not None:
                projections[layer] = fitting
        return projections

    def layer_with_keys_of(self, layer: int, projections: Mapping[int, Projections], results: _Results) -> int | None:
        """Return the one earlier layer whose keys a layer without its own uses, or None.

        `results` must come from `search_projections`, whose pass has no path for gradients through the stream.
        """
        keys = [(other, part) for other in range(layer) for part in projections[other] if part.via == KEY]
        if not keys:
            return None
        z = results[self._layers[layer].heads.site].tensor
        tensors = [results[part.site].tensor for _, part in keys]
        gradients = torch.autograd.grad(z.sum(), tensors, retain_graph=True, allow_unused=True)
        reached = {other for (other, _), gradient in zip(keys, gradients, strict=True) if gradient is not None}
        return reached.pop() if len(reached) == 1 else None


def search_projections(
    anatomy: Anatomy, layers: Collection[int], example: Batch | None = None
) -> tuple[ProjectionSearch, _Results]:
    """Run one pass with a separate autograd graph through each of some layers' attention, and return it to search."""
    search = ProjectionSearch(anatomy, [anatomy.units("heads", layer) for layer in layers])
    with gradients_enabled():
        # The input is cut from any earlier graph, and adding a zero that needs a gradient starts a new one.
        zero = anatomy.activation_template.new_zeros((), requires_grad=True)
        inputs = [anatomy.locate(Span.attn(layer)).start for layer in layers]
        edits = [Edit(site, baseline=lambda tensor, _: tensor.detach(), shift=zero) for site in inputs]
        return search, run(anatomy, probe_input(anatomy, example), search.reads, edits)


class _Output(NamedTuple):
    """A tensor that may hold queries, keys or values: a linear map's output, before or after a norm."""

    linear: Linear
    norm: InnerNorm | None = None

    @property
    def width(self) -> int:
        """The number of its entries for one token."""
        return self.linear.map.shape[1]

    def projection(self, via: int, chunks: Int[Tensor, " head"], d_head: int) -> Projection:
        """Return a projection in which each head has one of the tensor's chunks of `d_head` entries."""
        columns = chunks[:, None] * d_head + torch.arange(d_head, device="cpu")
        return Projection(via, self.linear, columns, norm=self.norm)


class _LayerSearch:
    """Lists the ways in which one attention layer might compute its queries, keys and values."""

    def __init__(self, anatomy: Anatomy, heads: Units) -> None:
        self.heads = heads
        self._dtype = anatomy.compute_dtype
        self._linears = [_by_token(linear) for linear in anatomy.attention_linears(heads.layer)]
        self._norms = [_ends_of(norm, heads.layer) for norm in possible_norms(anatomy.attention_module(heads.layer))]
        sites = [*(linear.site for linear in self._linears), *(site for ends in self._norms for site in ends)]
        self.reads = {site: Activation(site, optional=True, is_raw=True) for site in sites}
        self.reads[heads.site] = Activation(heads.site, before_hooks=True)

    def guesses(self, results: _Results) -> Iterator[Projections]:
        """Yield the guesses, the cheapest to compute first. Each accounts for every linear map that the layer calls."""
        called = [linear for linear in self._linears if linear.site in results]
        linears = [linear for linear in called if results[linear.site].tensor.requires_grad]
        yield from _ordinary_layouts([_Output(linear) for linear in linears], self.heads)

        norms = [norm for linear in linears for norm in self._norms_after(linear, results)]
        whole_norms = [norm for norm in norms if _entries(norm.site, results) == _entries(norm.linear.site, results)]
        normed_outputs = []
        for linear in linears:
            after_norms = [_Output(linear, norm) for norm in whole_norms if norm.linear is linear]
            normed_outputs += after_norms or [_Output(linear)]
        if whole_norms:
            yield from _ordinary_layouts(normed_outputs, self.heads)

        latents = {
            linear.site: norm for linear in linears for norm in norms if self._is_applied_to(linear, norm, results)
        }
        first_sites = {norm.linear.site for norm in latents.values()}
        last_linears = [linear for linear in linears if linear.site not in first_sites]
        yield from _latent_layouts(last_linears, latents, self.heads)

    def _norms_after(self, linear: Linear, results: _Results) -> Iterator[InnerNorm]:
        """Yield the norms whose input is a linear map's output, or the first entries of each token's."""
        output = results[linear.site].tensor.reshape(-1, linear.map.shape[1])
        for start, end in self._norms:
            if end not in results or results[start].tensor.numel() % len(output):
                continue
            norm_input = results[start].tensor
            by_token = norm_input.reshape(len(output), -1)
            if torch.equal(by_token, output[:, : by_token.shape[1]]):
                plain = plain_norm(start.module, norm_input, self._dtype)
                yield InnerNorm(linear, end, plain, width=norm_input.shape[-1])

    def _is_applied_to(self, linear: Linear, norm: InnerNorm, results: _Results) -> bool:
        """Return whether a linear map's output is what its weights make of a norm's output."""
        d_in, d_out = linear.map.shape
        if d_in != norm.width or linear is norm.linear:
            return False
        output = results[linear.site].tensor.reshape(-1, d_out)
        latent = results[norm.site].tensor.detach().reshape(-1, d_in)
        weight, bias = linear.map.read()
        expected = nn.functional.linear(latent.to(weight), weight.T, bias)
        return expected.shape == output.shape and bool(adds_up(expected, output, self._dtype))


def _entries(site: Site, results: _Results) -> int:
    """Return the size of a site's tensor."""
    return results[site].tensor.numel()


def _by_token(linear: Linear) -> Linear:
    """Return a linear map whose site shows one vector for each token, also if the model puts an axis before them."""
    site = linear.site

    def without_unit_axis(raw: Tensor) -> Tensor:
        tensor = site.view(raw)
        return tensor[:, 0] if tensor.ndim == 4 and tensor.shape[1] == 1 else tensor

    return Linear(replace(site, view=without_unit_axis), linear.map)


def _ends_of(norm: nn.Module, layer: int) -> SiteRange:
    """Return the input and the output of a norm inside an attention layer. A bridge's norm ends with a hook point."""
    name = f"a norm in the attention of layer {layer}"
    output_module = norm._modules.get("hook_out") or norm
    return SiteRange(Site(name, norm, "input"), Site(name, output_module, view=_heads_side_by_side))


def _heads_side_by_side(tensor: Tensor) -> Tensor:
    """Return a tensor of `[batch, pos, head, d_head]` with its last two axes as one, and any other as it is."""
    return tensor.flatten(2) if tensor.ndim == 4 else tensor


def _ordinary_layouts(outputs: Sequence[_Output], heads: Units) -> Iterator[Projections]:
    """Yield every way to take some tensors as queries, keys and values that are all as wide as a head's output.

    There may be three tensors in any order, or one fused one, or only queries. Under grouped-query attention, each
    group of query heads shares one key and one value. The number of groups follows from the tensors' total width.
    """
    n_heads = heads.count
    head = torch.arange(n_heads, device="cpu")
    total_width = sum(output.width for output in outputs)
    n_groups, remainder = divmod(total_width - n_heads * heads.width, 2 * heads.width)
    if len(outputs) == 1 and (n_groups, remainder) == (0, 0):
        yield (outputs[0].projection(QUERY, head, heads.width),)
    if remainder or n_groups < 1 or n_heads % n_groups:
        return
    group_size = n_heads // n_groups
    group = head // group_size
    if len(outputs) == 1:
        # As in GPT-2: all the queries, then all the keys, then all the values.
        by_kind = (head, n_heads + group, n_heads + n_groups + group)
        # As in GPT-NeoX and Falcon: one group's queries, its key and its value, and then the next group's.
        group_start = group * (group_size + 2)
        by_group = (group_start + head % group_size, group_start + group_size, group_start + group_size + 1)
        for layout in (by_kind, by_group):
            yield tuple(outputs[0].projection(via, chunks, heads.width) for via, chunks in enumerate(layout))
    elif len(outputs) == 3:
        for query, key, value in permutations(outputs):
            if [output.width // heads.width for output in (query, key, value)] == [n_heads, n_groups, n_groups]:
                yield (
                    query.projection(QUERY, head, heads.width),
                    key.projection(KEY, group, heads.width),
                    value.projection(VALUE, group, heads.width),
                )


def _latent_layouts(
    linears: Sequence[Linear], latents: Mapping[Site, InnerNorm], heads: Units
) -> Iterator[Projections]:
    """Yield the ways to take two linear maps as those of DeepSeek's latent attention.

    One gives the queries. The other reads a latent, and gives each head a part of its key and then its value. The rest
    of the key, which carries the position, is shared by all heads, and follows the latent in the output of its map.

    Args:
        latents: The latent that a linear map reads, by the map's site. The queries' map may have none.
    """
    if len(linears) != 2:
        return
    for query, key_and_value in permutations(linears):
        latent = latents.get(key_and_value.site)
        if latent is None or query.map.shape[1] % heads.count or key_and_value.map.shape[1] % heads.count:
            continue
        query_columns = torch.arange(query.map.shape[1], device="cpu").view(heads.count, -1)
        columns = torch.arange(key_and_value.map.shape[1], device="cpu").view(heads.count, -1)
        key_columns = columns[:, : -heads.width]
        shared_columns = torch.arange(latent.width, latent.linear.map.shape[1], device="cpu").expand(heads.count, -1)
        key_widths = (key_columns.shape[1], shared_columns.shape[1])
        if all(key_widths) and sum(key_widths) == query_columns.shape[1]:
            yield (
                Projection(QUERY, query, query_columns, latents.get(query.site)),
                Projection(KEY, latent.linear, shared_columns),
                Projection(KEY, key_and_value, key_columns, latent),
                Projection(VALUE, key_and_value, columns[:, -heads.width :], latent),
            )


def _fits(guess: Projections, heads: Units, results: _Results) -> bool:
    """Return whether a guess at the queries, keys and values behaves as attention's do.

    Take some heads' outputs at the last token along some direction, and differentiate that. An output is a weighted sum
    of the values, so the gradients in a head's values, summed over tokens, point in that same direction. It depends on
    no other token's query, and on no other head's entries, so the gradients in those are zero.
    """
    z = results[heads.site].tensor
    arbitrary_numbers = torch.arange(z.shape[-1], device="cpu").square().cos().view(heads.count, -1)
    # Of heads that share their values, only one is used at a time, or their gradients would mix.
    _, group, group_sizes = guess[-1].columns[:, 0].unique(return_inverse=True, return_counts=True)
    place = torch.arange(heads.count, device="cpu") - (group_sizes.cumsum(0) - group_sizes)[group]
    is_first_of_even_group = (place == 0) & (group % 2 == 0)
    is_last_of_late_group = (place == place.max()) & (group >= len(group_sizes) // 2)
    tensors = [results[projection.site].tensor for projection in guess]
    for is_used in (is_first_of_even_group, is_last_of_late_group):
        directions = arbitrary_numbers * is_used[:, None]
        output = (z[0, -1] * directions.flatten().to(z)).sum()
        gradients = torch.autograd.grad(output, tensors, retain_graph=True, materialize_grads=True)
        for projection, gradient in zip(guess, gradients, strict=True):
            by_head = gradient.float().cpu().reshape(z.shape[1], -1)[:, projection.columns]
            if not _gradient_fits(projection, by_head, directions, is_used):
                return False
    return True


def _gradient_fits(
    projection: Projection,
    gradient: Float[Tensor, "token head d_head"],
    directions: Float[Tensor, "head d_value"],
    is_used: Bool[Tensor, " head"],
) -> bool:
    """Return whether the gradient of the used heads' outputs along `directions` suits a guessed projection."""
    first_columns = projection.columns[:, 0]
    is_of_other_heads = ~torch.isin(first_columns, first_columns[is_used])
    if gradient[:, is_of_other_heads].any():
        return False
    if projection.via == QUERY:
        return not gradient[:-1].any()
    if projection.via == KEY:
        return True
    summed = gradient.sum(dim=0)[is_used]
    along_directions = (summed * nn.functional.normalize(directions[is_used])).sum(dim=-1)
    return bool(along_directions.norm() > _LEAST_COSINE * summed.norm())
