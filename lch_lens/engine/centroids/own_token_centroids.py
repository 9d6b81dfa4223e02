"""Each token's own centroid, ``∂(v·f_i)/∂x_i``, for every position `i`.

In a causal model the way from `x_i` to `f_i` stays at position `i`. So one backward pass gives them all, if attention
passes gradient to a position's own key and value and to no other's. That is done by hooks on the keys and values of
each attention product that torch is asked for, which are switched on only for that backward pass.

Whatever else mixes positions would leak, so the pass's own graph is tested for leaks. If there is one, or attention
looks ahead, the same graph is differentiated once for each position instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from einops import reduce, repeat
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from tqdm.auto import tqdm

from lch_lens.engine.attention import SOFTMAXES
from lch_lens.engine.forward import ForwardPass
from lch_lens.engine.positions import Pos, TokenLayout
from lch_lens.engine.span_graph import structure_of
from lch_lens.engine.taps import runs_only_library_code
from lch_lens.models.rounding import tolerance

PullBack = Callable[[Tensor], Tensor]
_PRODUCTS: dict[Any, int] = {torch.matmul: 0, Tensor.matmul: 0, Tensor.__matmul__: 0, torch.bmm: 0, Tensor.bmm: 0}
_PRODUCTS |= {torch.baddbmm: 1, Tensor.baddbmm: 1}
"""Each with the place of its first factor among its arguments."""
_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_QUERIES_AT_ONCE, _LONG_ENOUGH = 128, 8
# For library code, whether a graph leaks follows from its operations, so the graphs that didn't are kept by those.
_TIGHT: WeakKeyDictionary[nn.Module, set[int]] = WeakKeyDictionary()


class OwnAttention(TorchFunctionMode):
    """Puts the hooks on every attention product of a pass."""

    def __init__(self, forward: ForwardPass) -> None:
        super().__init__()
        self.forward, self.is_watching, self.is_on = forward, False, False
        self.reset()

    @classmethod
    def of(cls, forward: ForwardPass) -> OwnAttention:
        """Return the one that watches a pass, for all its spans."""
        if cls not in forward.shared:
            forward.shared[cls] = forward.stack.enter_context(cls(forward))
        return forward.shared[cls]

    def reset(self) -> None:
        """Forget the last pass."""
        self.is_watching, self._stage = False, "values"
        self._looks_ahead: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in SOFTMAXES:
            self._stage = "pattern" if self._stage == "scores" else self._stage
        if func is functional.scaled_dot_product_attention and self.is_watching:
            return self._fused(dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs)
        if func in _PRODUCTS:
            first, named = _PRODUCTS[func], [kwargs[name] for name in ("batch1", "batch2") if name in kwargs]
            factors = [*args[first:], *named]
            if (
                len(factors) == 2
                and min(factor.ndim for factor in factors) >= 3
                and not isinstance(factors[1], nn.Parameter)
            ):
                rest = {name: value for name, value in kwargs.items() if name not in ("batch1", "batch2")}
                return self._spelt_out(
                    partial(func, *args[:first], **rest), factors[0], factors[1], rest.get("alpha", 1)
                )
        return func(*args, **kwargs)

    def _spelt_out(self, product: Callable[..., Tensor], left: Tensor, right: Tensor, alpha: float) -> Tensor:
        """Take queries times keys, or after the softmax the pattern times the values."""
        is_values = self._stage == "pattern"
        self._stage = "values" if is_values else "scores"
        past = (right.shape[-2] if is_values else right.shape[-1]) - left.shape[-2]
        if not (self.is_watching and right.requires_grad) or past < 0 or left.shape[:-2] != right.shape[:-2]:
            return product(left, right)
        right, rows = right.view_as(right), left.detach()
        out = product(left, right)
        if is_values:
            self._note_later_keys(rows, past, 0)
            weights = rows.diagonal(past, -2, -1)[..., None].clone()
            self._gate(out, [right], lambda g: [_after(past, alpha * weights * g)])
        else:
            self._gate(out, [right], lambda g: [_after(past, alpha * g.diagonal(past, -2, -1)[..., None] * rows).mT])
        return out

    def _fused(self, given: dict[str, Any]) -> Tensor:
        gated = [name for name in ("key", "value") if given[name].requires_grad]
        past = given["key"].shape[-2] - given["query"].shape[-2]
        if not gated or past < 0 or given["query"].ndim != 4:
            return functional.scaled_dot_product_attention(**given)
        given |= {name: given[name].view_as(given[name]) for name in gated}
        out = functional.scaled_dot_product_attention(**given)
        q, k, v, o = (tensor.detach() for tensor in (given["query"], given["key"], given["value"], out))
        group, scale = q.shape[1] // k.shape[1], given.get("scale") or q.shape[-1] ** -0.5
        k, v = (x if group == 1 else repeat(x, "b h pos d -> b (h group) pos d", group=group) for x in (k, v))
        weights = self._own_weights(q, k, scale, given.get("attn_mask"), bool(given.get("is_causal")))[..., None]

        def own(g: Tensor) -> list[Tensor]:
            at_score = weights * (g * (v[..., past:, :] - o)).sum(dim=-1, keepdim=True)
            parts = {"key": scale * at_score * q, "value": weights * g}
            return [
                _after(past, reduce(parts[name], "b (h group) pos d -> b h pos d", "sum", group=group))
                for name in gated
            ]

        self._gate(out, [given[name] for name in gated], own)
        return out

    @torch.no_grad()
    def _own_weights(
        self, q: Tensor, k: Tensor, scale: float, mask: Tensor | None, is_causal: bool
    ) -> Float[Tensor, "batch head pos"]:
        """Return how much each position attends to itself, a few queries at a time so that memory stays linear."""
        past, dtype, parts = k.shape[-2] - q.shape[-2], torch.promote_types(q.dtype, torch.float32), []
        keys = torch.arange(k.shape[-2], device=k.device)
        for first in range(0, q.shape[-2], _QUERIES_AT_ONCE):
            rows = slice(first, first + _QUERIES_AT_ONCE)
            scores = (q[..., rows, :].to(dtype) @ k.mT.to(dtype)).mul_(scale)
            if mask is not None:
                own = mask if mask.shape[-2] == 1 else mask[..., rows, :]
                scores = scores.masked_fill_(~own, -math.inf) if own.dtype == torch.bool else scores.add_(own)
            if is_causal:
                scores.masked_fill_(keys > keys[rows, None][: scores.shape[-2]], -math.inf)
            pattern = scores.softmax(dim=-1).nan_to_num_(nan=0)
            self._note_later_keys(pattern, past, first)
            parts.append(pattern.diagonal(past + first, -2, -1).clone())
        return torch.cat(parts, dim=-1)

    def _note_later_keys(self, pattern: Float[Tensor, "batch ... query key"], past: int, first: int) -> None:
        ahead, mask = pattern.triu(past + first + 1).sum(dim=-1) != 0, self.forward.token_mask
        if mask is not None and not mask.all():  # Padding may attend to anything.
            real = torch.from_numpy(mask[:, first : first + ahead.shape[-1]]).to(ahead.device, non_blocking=True)
            ahead = ahead.reshape(len(real), -1, ahead.shape[-1]) & real[:, None]
        self._looks_ahead.append(ahead.any())

    def _gate(self, out: Tensor, inputs: Sequence[Tensor], own: Callable[[Tensor], list[Tensor]]) -> None:
        """While this is on, give the inputs the gradients that `own` makes of the output's."""
        gradients: dict[int, Tensor] = {}

        def at_output(gradient: Tensor) -> None:
            gradients.update(enumerate(own(gradient)) if self.is_on else ())

        def at_input(index: int, whole: Tensor) -> Tensor | None:
            return gradients.pop(index).to(whole.dtype) if self.is_on and index in gradients else None

        out.register_hook(at_output)
        for index, tensor in enumerate(inputs):
            tensor.register_hook(partial(at_input, index))

    def pull_back(
        self, whole: PullBack, end: Tensor, v: Tensor, layouts: tuple[TokenLayout, TokenLayout], pos: Pos
    ) -> PullBack:
        """Return the function from a readout to own centroids, given the ordinary one. It is right at least at
        `pos`."""

        def at_once(v: Tensor) -> Tensor:
            self.is_on = True
            try:
                return whole(v)
            finally:
                self.is_on = False

        columns = _Columns(v, *layouts)
        looks_ahead = bool(self._looks_ahead) and bool(
            torch.stack([flag.to(v.device) for flag in self._looks_ahead]).any()
        )
        if not looks_ahead and self._is_tight(at_once, whole, end, v, columns):
            return at_once
        return partial(columns.one_by_one, whole, pos)

    def _is_tight(self, at_once: PullBack, whole: PullBack, end: Tensor, v: Tensor, columns: _Columns) -> bool:
        """Return whether no gradient passes between positions, and the last one's is what it is without the hooks."""
        anatomy, places = self.forward.anatomy, torch.arange(columns.length, device="cpu")
        is_as_written = runs_only_library_code(anatomy.modules, self.forward.caching)
        known, structure = _TIGHT.setdefault(anatomy.root, set()), structure_of(end)
        if columns.length == 1 or (is_as_written and structure in known):
            return True
        # Any two positions differ in some bit, so these sets meet every leak. A library's would be at many positions.
        sets = [(places >> bit) % 2 == side for bit in range((columns.length - 1).bit_length()) for side in (0, 1)]
        is_general = is_as_written and columns.length >= _LONG_ENOUGH
        if is_general:
            sets = [torch.tensor([0, 1, 0, 0, 1, 1, 1, 0], dtype=torch.bool, device="cpu")[(places + places // 8) % 8]]
        u = torch.randn(v.shape[-1], generator=torch.Generator().manual_seed(0), device="cpu").to(v).expand_as(v)
        u = u if (real := columns.end.mask(v)) is None else u * real
        for chosen in sets:
            found = at_once(columns.at_end(u, chosen))
            if columns.at_start(found, ~chosen).any():
                return False
        last = places == places[chosen].max()
        truth = columns.at_start(whole(columns.at_end(u, last)), last).float()
        if (columns.at_start(found, last) - truth).norm() > max(0.01, 8 * tolerance(v.dtype)) * truth.norm():
            return False
        if is_general:
            known.add(structure)
        return True


def _after(past: int, own: Float[Tensor, "... pos d"]) -> Tensor:
    """Return the gradient of keys or values, of which so many earlier ones came from a cache."""
    return functional.pad(own, (0, 0, past, 0)) if past else own


class _Columns:
    """Picks the same positions of a span's start and end."""

    def __init__(self, v: Tensor, start: TokenLayout, end: TokenLayout) -> None:
        self.start, self.end, self.length = start, end, end.length(v)

    def at_end(self, tensor: Tensor, chosen: Bool[Tensor, " pos"]) -> Tensor:
        return _only(tensor, self.end, chosen)

    def at_start(self, tensor: Tensor, chosen: Bool[Tensor, " pos"]) -> Tensor:
        return _only(tensor, self.start, chosen)

    def one_by_one(self, whole: PullBack, pos: Pos, v: Tensor) -> Tensor:
        """Return own centroids by one backward pass for each position."""
        places, total = torch.arange(self.length, device="cpu"), v.new_zeros(())
        wanted = TokenLayout("", 1, self.end.token_mask).mask(
            torch.empty(len(v), self.length, device="cpu"), pos, "pos"
        )
        for column in tqdm(
            places if wanted is None else places[wanted.any(dim=0)], "Own centroids", delay=2, leave=False
        ):
            total = total + self.at_start(whole(self.at_end(v, places == column)), places == column)
        return total


def _only(tensor: Tensor, layout: TokenLayout, chosen: Bool[Tensor, " pos"]) -> Tensor:
    assert layout.axis is not None
    return tensor.movedim(layout.axis, -1).where(chosen.to(tensor.device), 0).movedim(-1, layout.axis)
