"""Finding, by experiment, the tensors that TransformerLens has hooks for and that no one module's name gives away.

A pass is made over a made-up input, without the user's hooks, and the tensors at a block's modules are matched with
each other. A model's own hook point is preferred if it passes the same test, so that users' hooks there come first.
Each function takes that hook point's site as `own`, or None, and returns None if the model has no such tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.engine.edges.probing import possible_norms
from lch_lens.engine.edits import Edit
from lch_lens.engine.flow.twin_rows import are_different, remembered, run_rows, takes_tokens
from lch_lens.engine.reads import Activation
from lch_lens.latents.norm_gain import Normalising, site_before_gain
from lch_lens.models import Anatomy
from lch_lens.models.bridge_components import unbridged
from lch_lens.models.parts.sites import Site
from lch_lens.models.pretrained.preprocessing import made_up_input
from lch_lens.spans import Span

_ROWS = [[2, 3, 4, 5, 6], [6, 2, 3, 4, 5]]
"""The second row is the first one moved on by a position, which tells a token's embedding from a position's."""
_OWN = "the model's own hook"

Tensors = Mapping[Site, Tensor]
"""What one pass had at some sites, in the order in which it reached them."""


# ---- The embeddings


def token_embeddings(anatomy: Anatomy, own: Site | None) -> Site | None:
    """Return what each token's id adds to the residual stream: after any scale or norm, and without its position."""
    if not takes_tokens(anatomy):
        return own
    lookup = anatomy.locate(Span()).start
    stream = anatomy.locate(Span.blocks(0)).start

    def search() -> str | None:
        tensors = _tensors_at(anatomy, [lookup, stream])
        if not tensors:
            return None
        first_stream, second_stream = tensors[stream]
        first_lookup, second_lookup = tensors[lookup]
        # A HookedTransformer's `generate` bypasses `hook_embed`, and not the first block.
        if own is not None and own.module is lookup.module and _are_equal(tensors, lookup, stream):
            return "stream"
        if _is_sum(first_stream, second_stream, first_lookup, -second_lookup):
            return "lookup"
        ignores_position = not are_different(first_stream[:-1], second_stream[1:], first_stream.dtype)
        return "stream" if ignores_position else None

    # A graph's tokens are edited at the lookup too, and they come before the SAE that reads them.
    candidates = {"lookup": replace(lookup, follows_edits=True), "stream": stream}
    return _chosen(anatomy, "embeddings", candidates, search) or own


def heads_without_input(anatomy: Anatomy, layer: int) -> Float[Tensor, " entry"] | None:
    """Return the heads' outputs for a stream of zeros. That is the bias which TransformerLens folds out of them."""
    heads = anatomy.units("heads", layer).site
    stream = anatomy.locate(Span.blocks(layer)).start
    tensors = _tensors_at(anatomy, [heads], edits=[Edit(stream, keep=torch.zeros((), device="cpu"))])
    return tensors[heads][0, 0] if tensors else None


# ---- What attention and the MLP add to the stream


def added_to_stream(anatomy: Anatomy, layer: int, sublayer: Literal["attn", "mlp"], own: Site | None) -> Site | None:
    """Return what a layer's attention or MLP adds to the residual stream, which is after any norm on its output."""
    output = anatomy.locate(Span.attn(layer)).end if sublayer == "attn" else anatomy.mlp(layer).end
    if not anatomy.blocks or anatomy.is_encoder_decoder:
        return own or output
    block = _BlockSites(anatomy, layer)
    candidates = {"output": output} | {f"norm {number}": norm.output for number, norm in enumerate(block.norms)}
    if own is not None:
        candidates[_OWN] = own

    def search() -> str | None:
        tensors = block.tensors(candidates.values())
        if output not in tensors:
            return None
        norms = (number for number, norm in enumerate(block.norms) if _are_equal(tensors, norm.input, output))
        found = next((f"norm {number}" for number in norms), "output")
        if found == "output" and not block.adds(output, tensors):
            return None
        return _OWN if own is not None and _are_equal(tensors, own, candidates[found]) else found

    return _chosen(anatomy, f"{sublayer} {layer}", candidates, search) or own


def middle_of_stream(anatomy: Anatomy, layer: int, own: Site | None) -> Site | None:
    """Return the stream after a layer's attention and before its MLP, where an edit reaches the skip connection too.

    A site passes if it holds the block's input plus what attention adds, and if a vector that is added there does to
    the block's output what it does when it is added to the attention's.
    """
    if anatomy.is_encoder_decoder:
        return own
    attention_hook = getattr(anatomy.model, "hook_dict", {}).get(f"blocks.{layer}.hook_attn_out")
    attention = added_to_stream(anatomy, layer, "attn", attention_hook and Site("the attention", attention_hook))
    if attention is None:
        return None
    block = _BlockSites(anatomy, layer)
    candidates = {} if own is None else {_OWN: own}
    for number, reader in enumerate(block.readers):
        if reader.side == "input":
            named = replace(reader, name=f"the middle of block {layer}")
            candidates[f"reader {number}"] = replace(named, branch_of=(block.start, named))

    def search() -> str | None:
        plain_sites = {key: replace(site, branch_of=None) for key, site in candidates.items()}
        tensors = block.tensors([attention, *plain_sites.values()])
        for key, site in plain_sites.items():
            is_sum = site in tensors and _is_sum(tensors[site], tensors[block.start], tensors[attention])
            if is_sum and block.is_moved_alike(candidates[key], attention, shift=tensors[site].flip(-1)):
                return key
        return None

    return _chosen(anatomy, f"middle {layer}", candidates, search)


# ---- The norm before the MLP


class BeforeGain(NamedTuple):
    """The output of the norm before an MLP, without that norm's gain and bias."""

    site: Site
    is_shared: bool
    """Whether attention reads the same call of the norm, as in GPT-J, so that an edit would reach it too."""
    own_hook_has_gain: bool
    """Whether the model's own hook of that name comes after the gain, as in TransformerLens 2's LayerNorm."""


class _NormFinding(NamedTuple):
    """What `before_gain` remembers of a model."""

    number: int
    """Which of the block's norms it is."""
    normalising: Normalising
    is_shared: bool
    own_hook: Literal["before gain", "after gain", None]
    calls_wrapped_norm: bool
    """Whether a bridge calls the norm that it wraps, and doesn't compute it itself."""


def before_gain(anatomy: Anatomy, layer: int, own: Site | None) -> BeforeGain | None:
    """Return the output of the norm before a layer's MLP, as it is before that norm's gain and bias."""
    if not anatomy.blocks or layer not in anatomy.mlp_layers():
        return None
    block = _BlockSites(anatomy, layer)
    processing = anatomy.processing  # Folding takes the gain away, and so changes what the model's own hook holds.
    name = f"place before gain {layer} {own is None} {processing}"
    found = remembered(anatomy, name, partial(_search_norm, block, own), lambda found: found is not None)
    if found is None:
        return None
    if own is None or found.own_hook != "before gain":
        norm = block.norms[found.number].output.module
        module = unbridged(norm) if found.calls_wrapped_norm else norm
        own = site_before_gain(f"the norm before the MLP of layer {layer}", module, found.normalising)
    return BeforeGain(own, found.is_shared, own_hook_has_gain=found.own_hook == "after gain")


def _search_norm(block: _BlockSites, own: Site | None) -> _NormFinding | None:
    """Find the last norm whose output is the MLP's input, and how it normalises."""
    anatomy = block.anatomy
    mlp = anatomy.mlp(block.layer)
    mlp_input = mlp.start
    attention_input = anatomy.locate(Span.attn(block.layer)).start if anatomy.has_attention(block.layer) else None
    wrapped = [Site("a norm", unbridged(norm.output.module)) for norm in block.norms]
    tensors = block.tensors([mlp_input, mlp.end, *filter(None, [own, attention_input]), *wrapped])
    matches = [number for number, norm in enumerate(block.norms) if _are_equal(tensors, norm.output, mlp_input)]
    readers = [tensors[site] for site in block.readers if site in tensors]
    # In BERT the MLP's input is the stream itself. The norm that gave it is the attention's, and `ln2` follows the MLP.
    if not matches or any(_is_sum(later, tensors[mlp_input], tensors[mlp.end]) for later in readers):
        return None
    number = max(matches, key=lambda number: list(tensors).index(block.norms[number].output))
    stream = tensors[block.norms[number].input]
    normalising = Normalising.of(block.norms[number].output.module, stream)
    if normalising is None:
        return None

    own_hook: Literal["before gain", "after gain", None] = None
    at_own_hook = None if own is None else tensors.get(own)
    if at_own_hook is not None and not are_different(normalising(stream), at_own_hook, stream.dtype):
        own_hook = "before gain"
    elif at_own_hook is not None and not are_different(tensors[mlp_input], at_own_hook, stream.dtype):
        own_hook = "after gain"
    is_shared = len(matches) == 1 and attention_input is not None and _are_equal(tensors, attention_input, mlp_input)
    return _NormFinding(number, normalising, is_shared, own_hook, calls_wrapped_norm=wrapped[number] in tensors)


# ---- What the searches share


class _NormSites(NamedTuple):
    """The input and the output of a module that may be a norm or a learned scale."""

    input: Site
    output: Site


class _BlockSites:
    """The sites at which one block's stream may be seen."""

    def __init__(self, anatomy: Anatomy, layer: int) -> None:
        self.anatomy = anatomy
        self.layer = layer
        span = anatomy.locate(Span.blocks(layer))
        self.start = span.start
        self.end = span.end
        mlp = anatomy.mlp(layer) if layer in anatomy.mlp_layers() else None
        self.norms = [
            _NormSites(*(Site(f"a norm of layer {layer}", norm, side, tokenwise=True) for side in ("input", "output")))
            for norm in _norms_in(anatomy.blocks[layer])
            if mlp is None or norm not in mlp.body
        ]
        self.readers = [norm.input for norm in self.norms] + ([mlp.start] if mlp else [])
        """Where the block's parts may read the stream."""
        has_both_sublayers = mlp is not None and anatomy.has_attention(layer)
        self._outputs = [anatomy.locate(Span.attn(layer)).end, mlp.end] if mlp and has_both_sublayers else []

    def tensors(self, others: Iterable[Site]) -> Tensors:
        """Return a pass's tensors at these sites and some others, as far as it reaches them."""
        sites = [*self.readers, *(norm.output for norm in self.norms), *self._outputs, *others]
        return _tensors_at(self.anatomy, [self.start, self.end], sites)

    def adds(self, output: Site, tensors: Tensors) -> bool:
        """Return whether the block adds a sublayer's output to the stream as it is, alone or with the other one's."""
        sites = [self.start, self.end, *self.readers, *(norm.output for norm in self.norms)]
        streams = [tensors[site] for site in sites if site in tensors]
        if any(_is_sum(later, earlier, tensors[output]) for earlier, later in permutations(streams, 2)):
            return True
        outputs = [tensors[site] for site in self._outputs if site in tensors]
        return _is_sum(tensors[self.end], tensors[self.start], *outputs)

    def is_moved_alike(self, site: Site, other: Site, shift: Tensor) -> bool:
        """Return whether adding a tensor at one site gives the block the output that adding it at another does."""
        first, second = (_tensors_at(self.anatomy, [self.end], edits=[Edit(at, shift=shift)]) for at in (site, other))
        return bool(first and second) and not are_different(first[self.end], second[self.end], first[self.end].dtype)


def _norms_in(block: nn.Module) -> list[nn.Module]:
    """Return all modules in a block that may be norms or learned scales. BERT's aren't children of the block itself."""
    return list(dict.fromkeys(norm for part in unbridged(block).modules() for norm in possible_norms(part)))


def _chosen(
    anatomy: Anatomy, name: str, candidates: Mapping[str, Site], search: Callable[[], str | None]
) -> Site | None:
    """Return the candidate whose key a search gives, or None. A search that succeeds is run only once for a model."""
    key = remembered(anatomy, f"place {name} {list(candidates)}", search, lambda key: key is not None)
    return None if key is None else candidates[key]


def _tensors_at(
    anatomy: Anatomy, sites: Iterable[Site], optional: Iterable[Site] = (), edits: Iterable[Edit] = ()
) -> Tensors:
    """Run a made-up input without the user's hooks, and return some sites' tensors; or none if it can't be run."""
    reads = {site: Activation(site, optional=True) for site in optional} | {site: Activation(site) for site in sites}
    if takes_tokens(anatomy):
        rows = torch.tensor(_ROWS, device="cpu")
    else:
        rows = made_up_input(anatomy.model, anatomy.activation_template)
    results = run_rows(anatomy, rows, reads, *edits) or {}
    return {site: result.tensor for site, result in results.items()}


def _are_equal(tensors: Tensors, site: Site, other: Site) -> bool:
    """Return whether a pass reached two sites, and had the very same numbers at both."""
    if site not in tensors or other not in tensors:
        return False
    return torch.equal(tensors[site].flatten().cpu().double(), tensors[other].flatten().cpu().double())


def _is_sum(total: Tensor, *parts: Tensor) -> bool:
    """Return whether a tensor is the sum of some others, but for rounding.

    Each entry is judged alone, since in half precision a stream's few huge entries would hide an error in the rest.
    """
    if any(part.shape != total.shape for part in parts):
        return False
    rounding = max(torch.finfo(tensor.dtype).eps for tensor in (total, *parts))
    terms = torch.stack([tensor.cpu().double() for tensor in (-total, *parts)])
    return bool((terms.sum(dim=0).abs() <= 2 * rounding * terms.abs().sum(dim=0)).all())
