"""A model as SAELens's runners see it, with centroids under hook names of their own."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.calls import warn
from lch_lens.data.rows import RowMaker
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.entry_points import centroid_reads, run_with_centroid_cache
from lch_lens.engine.centroids.readout import Readout, described
from lch_lens.engine.forward import following, run
from lch_lens.engine.taps import tap
from lch_lens.errors import CentroidError, SpanError, check_choice
from lch_lens.identity.behaviour import ProbeInput, changed_by_hooks
from lch_lens.identity.same_model import model_entry
from lch_lens.latents.metadata import CUSTOM, OWN, RowMetadata
from lch_lens.models import anatomy_of
from lch_lens.models.call_checks import check_deterministic
from lch_lens.models.parts.sites import main_output
from lch_lens.models.pretrained.preprocessing import own_processor
from lch_lens.spans import Span

Stamped = TypeVar("Stamped")
# SAELens's evaluation flattens the heads of any hook whose name holds one of these.
_PER_HEAD = ("hook_q", "hook_k", "hook_v", "hook_z")


class CentroidModel:
    """Pass this as a SAELens runner's `override_model`, and its `hook_name` as the runner's.

    Args:
        model: A language model of any supported kind.
        span: One span, or several for the multi-SAE runner, which may also ask for the model's own hooks.
        readout: A vector or a function, as in `run_with_centroid_cache`.
        end_pos: "own" gives each token its own centroid, which a span that crosses attention needs.
        processor: The tokenizer, if not the model's own.

    Example:
        >>> lch.CentroidModel(model, lch.Span.mlp(6)).hook_name
    """

    def __init__(
        self,
        model: nn.Module,
        span: Span | Sequence[Span],
        *,
        readout: Readout = None,
        end_pos: Literal["own"] | None = None,
        processor: Any = None,
    ) -> None:
        anatomy = anatomy_of(model)
        check_deterministic(anatomy.modules)
        check_choice("end_pos", end_pos, (None, "own"))
        maker = self._maker = RowMaker(anatomy, span, "all", readout, end_pos)
        self.model, self._processor, self._request = model, processor, Request(maker.readout, end_pos)
        suffix = ""
        if readout is not None:
            suffix = CUSTOM + hashlib.sha256(repr(described(maker.readout)).encode()).hexdigest()[:8]
        suffix += OWN if end_pos else ""
        self._spans = {span.name + suffix: span for span in maker.spans}
        for name, own in self._spans.items():
            if any(part in name for part in _PER_HEAD) and not any(part in (own.start or "") for part in _PER_HEAD):
                raise SpanError(f"SAELens would read {name!r} as having a head axis. Train it with lch.train_sae.")
        with following(anatomy, centroid_reads(anatomy, maker.spans, self._request)):
            pass  # Whatever processed weights can't give is refused now.
        self._companions: set[str] = set()
        """The model's own hooks that were last trained on beside a centroid. Evaluation asks for each alone."""

    @property
    def hook_names(self) -> list[str]:
        """Each span's name: `Span.name`, with a suffix if there is a `readout` or an `end_pos`."""
        return list(self._spans)

    @property
    def hook_name(self) -> str:
        """The name of the only span."""
        if len(self._spans) > 1:
            raise SpanError(f"There are several spans. Choose one of their hook_names: {self.hook_names}.")
        return self.hook_names[0]

    def stamp(self, sae: Stamped, hook_name: str | None = None) -> Stamped:
        """Record the span, the readout and the model in the metadata of an SAE or of its config, and return that.

        Args:
            sae: An SAE that a runner trained on this model, or its config.
            hook_name: Which of several spans it is for. Left out: the one that its metadata names.
        """
        metadata = getattr(sae, "cfg", sae).metadata  # type: ignore[union-attr]
        name = hook_name or metadata.hook_name or self.hook_name
        if name not in self._spans:
            raise SpanError(f"This SAE is of {name!r}, which isn't among this model's centroids, {self.hook_names}.")
        anatomy, request = anatomy_of(self.model), self._request
        last_token = torch.tensor([len(self.W_E) - 1], device="cpu")
        changed = changed_by_hooks(anatomy, ProbeInput.like(last_token, anatomy).batch(anatomy))
        entry = model_entry(anatomy, last_token, changed)
        record = RowMetadata(self._spans[name], "centroids", described(request.readout), request.end_pos, model=entry)
        metadata.lch_lens = record.probed(anatomy, last_token, request.readout).to_dict()
        return sae

    # ---- What SAELens calls

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer; None if it has none, when the dataset must already be tokens."""
        try:
            return self._processor or own_processor(self.model, images=False)
        except CentroidError:
            return None

    @property
    def W_E(self) -> Float[Tensor, "vocab d_model"]:
        """The token embeddings, from which SAELens takes the device."""
        model: Any = self.model
        return model.W_E if hasattr(model, "W_E") else model.get_input_embeddings().weight

    def to_tokens(self, input: str, **options: Any) -> Int[Tensor, "1 pos"]:
        """Return a text's tokens. SAELens adds BOS itself."""
        if self._processor is None and hasattr(self.model, "to_tokens"):
            return self.model.to_tokens(input, **options)  # type: ignore[operator]
        tokenizer = self.tokenizer or own_processor(self.model, images=False)
        return torch.tensor(
            [tokenizer(input, add_special_tokens=False, verbose=False)["input_ids"]], dtype=torch.long, device="cpu"
        )

    def run_with_cache(
        self,
        tokens: Int[Tensor, "batch pos"],
        *,
        names_filter: Sequence[str],
        stop_at_layer: int | None = None,
        prepend_bos: bool = False,
        **model_kwargs: Any,
    ) -> tuple[None, dict[str, Tensor]]:
        """Return the named centroids and activations, from one forward pass that goes no further than they need."""
        return self._cached(tokens, names_filter, stop_at_layer, model_kwargs)

    @torch.compiler.disable  # `compile_llm` would trace the hooks away.
    def _cached(
        self, tokens: Tensor, names_filter: Sequence[str], stop_at_layer: int | None, model_kwargs: dict[str, Any]
    ) -> tuple[None, dict[str, Tensor]]:
        names = [names_filter] if isinstance(names_filter, str) else list(names_filter)
        spans = {name: self._spans[name] for name in names if name in self._spans}
        others = [name for name in names if name not in spans]
        if any("hook_centroid" in name for name in others) or not (spans or self._companions.issuperset(others)):
            raise SpanError(
                f"SAELens asks for {others}, but this model's centroids are named {self.hook_names}. Set hook_name to "
                "one of those. Under a real hook's name, a centroid SAE would be spliced into the forward pass."
            )
        anatomy = anatomy_of(self.model)
        # SAELens packs texts end to end, so a separator at the end of a row is a real token.
        kwargs = ({"attention_mask": torch.ones_like(tokens)} if anatomy.takes_mask else {}) | model_kwargs
        anatomy.check_input(tokens, kwargs)
        self._maker.warn_of_leak(Batch(tokens, kwargs))
        cache: Any = {}
        if not others:
            found = run(anatomy, Batch(tokens, kwargs), centroid_reads(anatomy, list(spans.values()), self._request))
            centroids: Any = {span: result.centroid for span, result in found.items()}
        else:
            # SAELens takes the layer from the first number in each name, which is where a named span starts.
            if hasattr(self.model, "run_with_cache") and all(span._kind for span in spans.values()):
                kwargs["stop_at_layer"] = stop_at_layer
            kwargs["names_filter"] = others
            if spans:
                kwargs |= {"readout": self._request.readout, "end_pos": self._request.end_pos}
                _, cache, centroids = run_with_centroid_cache(self.model, tokens, list(spans.values()), **kwargs)
            else:
                _, cache = anatomy.run_with_cache(tokens, kwargs)
        if spans and others:
            self._companions = set(others)
        return None, {name: centroids[spans[name]] if name in spans else cache[name] for name in names}

    def __call__(self, tokens: Int[Tensor, "batch pos"], **options: Any) -> tuple[Tensor, Tensor]:
        """Return the logits and each token's loss, for SAELens's evaluation."""
        return self.run_with_hooks(tokens, fwd_hooks=[], **options)

    def run_with_hooks(
        self,
        tokens: Int[Tensor, "batch pos"],
        *,
        fwd_hooks: Sequence[tuple[str, Callable[..., Tensor]]],
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        """Return the same with an SAE spliced in. For a centroid there is nowhere to splice it, so they are NaN."""
        if any(name in self._spans for name, _ in fwd_hooks):
            warn(
                "A centroid isn't part of the forward pass, so SAELens's cross-entropy and KL metrics with the SAE "
                "or an ablation spliced in are logged as NaN. Its other metrics hold."
            )
            undefined = self.W_E.new_full((), torch.nan)
            return undefined.expand(*tokens.shape, 1), undefined.expand_as(tokens[:, 1:])
        if hasattr(self.model, "run_with_hooks"):
            return self.model.run_with_hooks(tokens, fwd_hooks=list(fwd_hooks), **options)  # type: ignore[operator]
        anatomy = anatomy_of(self.model)
        with ExitStack() as stack:
            for name, hook in fwd_hooks:
                tap(stack, anatomy.locate(Span(end=name)).end, partial(hook, hook=None), edits=True)
            logits: Any = main_output(self.model(tokens))
        return logits, nn.functional.cross_entropy(logits[:, :-1].mT, tokens[:, 1:], reduction="none")
