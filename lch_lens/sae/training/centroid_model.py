"""`CentroidModel`: a model as SAELens's runners see it, with centroids under hook names of their own."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, Literal, TypeVar, cast

import torch
from jaxtyping import Float, Int
from sae_lens.util import get_special_token_ids
from torch import Tensor, nn

from lch_lens.calls import warn
from lch_lens.data.rows import RowMaker
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.centroid_reads import centroid_reads
from lch_lens.engine.centroids.entry_points import run_with_centroid_cache
from lch_lens.engine.centroids.readout import Readout, describe_readout
from lch_lens.engine.forward import following, run
from lch_lens.engine.taps import tap
from lch_lens.errors import CentroidError, SpanError, check_choice
from lch_lens.identity.behaviour import ProbeInput, find_input_changed_by_hooks
from lch_lens.identity.model_entries import model_entry
from lch_lens.latents.coverage import Coverage
from lch_lens.latents.metadata import OWN_CENTROID_SUFFIX, READOUT_INFIX, RowMetadata
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.call_checks import check_deterministic
from lch_lens.models.parts.sites import main_output
from lch_lens.models.pretrained.preprocessing import published_processor
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.sae.training.sinks import sink_limit
from lch_lens.spans import Span

SaeOrConfig = TypeVar("SaeOrConfig")
LogitsAndLoss = tuple[Float[Tensor, "batch pos vocab"], Float[Tensor, "batch pos-1"]]

_PER_HEAD_HOOKS = ("hook_q", "hook_k", "hook_v", "hook_z")
"""SAELens's evaluation flattens a head axis in any hook whose name contains one of these."""


class CentroidModel:
    """A model that gives SAELens's runners centroids where they ask for activations.

    Pass it as a runner's `override_model`, and its `hook_name` as the runner's.

    Args:
        model: A language model of any supported kind.
        span: One span, or several for the multi-SAE runner, which may also ask for the model's own hooks.
        readout: A vector or a function, as in `run_with_centroid_cache`.
        end_pos: "own" gives each token its own centroid, which a span that crosses attention needs.
        processor: The tokenizer. Defaults to the model's.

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
        self.model = model
        self._processor = processor
        self._maker = RowMaker(anatomy, span, "all", readout, end_pos)
        self._request = Request(self._maker.readout, end_pos)
        suffix = _hook_name_suffix(self._maker.readout, end_pos)
        self._spans_by_name = {span.name + suffix: span for span in self._maker.spans}
        for name, named_span in self._spans_by_name.items():
            _require_no_false_head_axis(name, named_span)
        # Setting up the reads refuses a centroid that processed weights can't give, before a runner has started.
        with following(anatomy, centroid_reads(anatomy, self._maker.spans, self._request)):
            pass
        self._companion_hooks: set[str] = set()
        """The model's own hooks that were last asked for beside a centroid. Evaluation asks for each of them alone."""
        self._runner_coverage: Coverage | None = None
        """Which tokens the runner trains on, if its config was stamped."""
        self._must_look_for_sinks = True

    @property
    def hook_names(self) -> list[str]:
        """The name that SAELens knows each span by: `Span.name`, with a suffix for a `readout` or an `end_pos`."""
        return list(self._spans_by_name)

    @property
    def hook_name(self) -> str:
        """The name that SAELens knows the span by, if there is only one."""
        if len(self._spans_by_name) > 1:
            raise SpanError(f"There are several spans. Choose one of their hook_names: {self.hook_names}.")
        return self.hook_names[0]

    def stamp(self, sae: SaeOrConfig, hook_name: str | None = None) -> SaeOrConfig:
        """Record the span, the readout and the model in the metadata of an SAE or of its config, and return it.

        A runner records only names. With this record, `encode` can compute the same rows, and refuse another model.
        A runner's whole config is also set to leave out each context's first token and BOS, which are attention sinks,
        unless it has its own `seqpos_slice` or `exclude_special_tokens`.

        Args:
            sae: An SAE that a runner trained on this model, or its config; or a runner's config, before training.
            hook_name: Which of several spans the SAE is for. Defaults to the one that its metadata names.
        """
        if hasattr(sae, "seqpos_slice"):
            self._stamp_runner_config(sae)
            return sae
        metadata = getattr(sae, "cfg", sae).metadata  # type: ignore[union-attr]
        name = hook_name or metadata.hook_name or self.hook_name
        if name not in self._spans_by_name:
            raise SpanError(f"This SAE is of {name!r}, which isn't among this model's centroids, {self.hook_names}.")
        anatomy = anatomy_of(self.model)
        # No data is at hand, so the vocabulary's last token stands for an input.
        sample_input = torch.tensor([len(self.W_E) - 1], device="cpu")
        is_changed_by_hooks = find_input_changed_by_hooks(
            anatomy, ProbeInput.made_up_for(sample_input, anatomy).batch(anatomy)
        )
        record = RowMetadata(
            span=self._spans_by_name[name],
            kind="centroids",
            readout=describe_readout(self._request.readout),
            end_pos=self._request.end_pos,
            model=model_entry(anatomy, sample_input, is_changed_by_hooks),
        )
        metadata.lch_lens = record.with_probe(anatomy, sample_input, self._request.readout).to_dict()
        return sae

    def _stamp_runner_config(self, config: Any) -> None:
        """Have a runner leave out the sinks that it can, and stamp the configs of its centroid SAEs."""
        if hasattr(config, "saes"):
            names = config.hook_names
            for key, sae_config in config.saes.items():
                name = names if isinstance(names, str) else names[key]
                if name in self._spans_by_name:
                    self.stamp(sae_config, name)
        else:
            self.stamp(config.sae, config.hook_name)
        bos = bos_of(self.model, self.tokenizer)
        if tuple(config.seqpos_slice) == (None,):
            config.seqpos_slice = (1, None)
        if config.exclude_special_tokens is False and bos is not None:
            config.exclude_special_tokens = [bos]
        excluded = config.exclude_special_tokens
        if excluded is True:
            excluded = get_special_token_ids(self.tokenizer)
        self._runner_coverage = Coverage(tuple(config.seqpos_slice), excluded_tokens=tuple(excluded or ()))
        self._must_look_for_sinks = True

    def _warn_of_sinks(self, batch: Batch, centroids: Sequence[Tensor]) -> None:
        """Warn, at the first batch only, if sinks swamp the centroids. SAELens's runner chooses which rows it keeps."""
        if not (self._must_look_for_sinks and centroids):
            return
        self._must_look_for_sinks = False
        is_covered = (self._runner_coverage or Coverage()).batch_mask(batch, batch.input.shape[1])
        if all(sink_limit(tensor[is_covered.to(tensor.device)].flatten(1)) is None for tensor in centroids):
            return
        if self._runner_coverage is None:
            remedy = (
                "Unless the runner's config leaves out the first position and BOS, call centroid_model.stamp(cfg) on "
                "it before making the runner. lch.train_sae leaves out later sinks too."
            )
        else:
            remedy = "The runner's config doesn't leave them all out. lch.train_sae does."
        warn(f"A few tokens are attention sinks, whose huge centroids would swamp an SAE. {remedy}")

    # ---- What SAELens calls

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer. It is None if the model has none, and the dataset must then be tokens already."""
        try:
            return self._processor or published_processor(self.model, images=False)
        except CentroidError:
            return None

    @property
    def W_E(self) -> Float[Tensor, "vocab d_model"]:
        """The token embeddings, from which SAELens takes the model's device."""
        if hasattr(self.model, "W_E"):
            return cast(Tensor, self.model.W_E)
        return self.model.get_input_embeddings().weight  # type: ignore[operator]

    def to_tokens(
        self,
        input: str,
        *,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        move_to_device: bool = True,
        truncate: bool = True,
    ) -> Int[Tensor, "1 pos"]:
        """Return a text's tokens, for SAELens to put into its contexts.

        The keyword arguments go to a TransformerLens model's own `to_tokens`. With a `processor`, or any other model,
        they have no effect: the tokens are on the CPU, uncut, and without BOS, which SAELens adds itself.

        Args:
            input: The text.
            prepend_bos: Whether to start with BOS. Defaults to the model's setting.
            padding_side: Where to pad several texts. Defaults to the tokenizer's setting.
            move_to_device: Whether to put the tokens on the model's device.
            truncate: Whether to cut the text to the model's context.
        """
        if self._processor is None and hasattr(self.model, "to_tokens"):
            return self.model.to_tokens(  # type: ignore[operator]
                input,
                prepend_bos=prepend_bos,
                padding_side=padding_side,
                move_to_device=move_to_device,
                truncate=truncate,
            )
        # Without a tokenizer, asking the model again raises the error that says how to give one.
        tokenizer = self.tokenizer or published_processor(self.model, images=False)
        token_ids = tokenizer(input, add_special_tokens=False, verbose=False)["input_ids"]
        return torch.tensor([token_ids], dtype=torch.long, device="cpu")

    def run_with_cache(
        self,
        tokens: Int[Tensor, "batch pos"],
        *,
        names_filter: Sequence[str],
        stop_at_layer: int | None = None,
        prepend_bos: bool = False,
        **model_kwargs: Any,
    ) -> tuple[None, dict[str, Tensor]]:
        """Return None in place of the logits, and the named centroids and activations from one forward pass.

        Args:
            tokens: SAELens's contexts, which have no padding.
            names_filter: Some of `hook_names`, and beside them perhaps the names of the model's own hooks.
            stop_at_layer: Where a pass that also reads the model's own hooks may stop. Any other pass stops by itself.
            prepend_bos: Ignored. SAELens passes it, but the input is tokens already.
            **model_kwargs: Other arguments of the model's forward pass.
        """
        names = [names_filter] if isinstance(names_filter, str) else list(names_filter)
        return None, self._read_by_name(tokens, names, stop_at_layer, model_kwargs)

    @torch.compiler.disable  # SAELens's `compile_llm` compiles `run_with_cache`, which would trace our hooks away.
    def _read_by_name(
        self,
        tokens: Int[Tensor, "batch pos"],
        names: list[str],
        stop_at_layer: int | None,
        model_kwargs: Mapping[str, Any],
    ) -> dict[str, Tensor]:
        """Run one pass, and return the centroid or the activation that each of the names stands for."""
        spans = {name: self._spans_by_name[name] for name in names if name in self._spans_by_name}
        hook_names = [name for name in names if name not in spans]
        self._check_hook_names(hook_names, beside_centroids=bool(spans))
        anatomy = anatomy_of(self.model)
        kwargs = dict(model_kwargs)
        if anatomy.takes_mask:
            # SAELens packs texts end to end, so a separator at the end of a row is a real token, and not padding.
            kwargs.setdefault("attention_mask", torch.ones_like(tokens))
        anatomy.check_input(tokens, kwargs)
        batch = Batch(tokens, kwargs)
        self._maker.warn_of_leak(batch)
        if hook_names:
            tensors = self._read_with_hooks(anatomy, batch, spans, hook_names, stop_at_layer)
        else:
            results = run(anatomy, batch, centroid_reads(anatomy, list(spans.values()), self._request))
            tensors = {name: results[span].centroid for name, span in spans.items()}
        self._warn_of_sinks(batch, [tensors[name] for name in spans])
        return {name: tensors[name] for name in names}

    def _check_hook_names(self, hook_names: list[str], *, beside_centroids: bool) -> None:
        """Refuse SAELens's request for `hook_names`, none of them our centroids, unless it is from a multi-SAE run.

        That run asks for real hooks beside centroids, and later for the same hooks alone. Any other runner that asks
        only for a real hook has the wrong `hook_name`, and would train on activations unnoticed.
        """
        names_another_centroid = any("hook_centroid" in name for name in hook_names)
        is_of_multi_sae_run = beside_centroids or self._companion_hooks.issuperset(hook_names)
        if names_another_centroid or not is_of_multi_sae_run:
            raise SpanError(
                f"SAELens asks for {hook_names}, but this model's centroids are named {self.hook_names}. Set hook_name "
                "to one of those. Under a real hook's name, a centroid SAE would be spliced into the forward pass."
            )

    def _read_with_hooks(
        self,
        anatomy: Anatomy,
        batch: Batch,
        spans: Mapping[str, Span],
        hook_names: list[str],
        stop_at_layer: int | None,
    ) -> dict[str, Tensor]:
        """Return by name the activations at real hooks and any spans' centroids, from one pass, for a multi-SAE run."""
        kwargs = dict(batch.kwargs)
        # SAELens takes each name's layer from its first number. In a span between two hooks, that isn't where it ends.
        has_span_between_hooks = not all(span._kind for span in spans.values())
        if hasattr(self.model, "run_with_cache") and not has_span_between_hooks:
            kwargs["stop_at_layer"] = stop_at_layer
        kwargs["names_filter"] = hook_names
        if not spans:
            _, cache = anatomy.run_with_cache(batch.input, kwargs)
            return {name: cache[name] for name in hook_names}
        kwargs["readout"] = self._request.readout
        kwargs["end_pos"] = self._request.end_pos
        _, cache, centroids = run_with_centroid_cache(self.model, batch.input, list(spans.values()), **kwargs)
        self._companion_hooks = set(hook_names)  # SAELens's evaluation may now ask for these alone.
        return {name: cache[name] for name in hook_names} | {name: centroids[span] for name, span in spans.items()}

    def __call__(self, tokens: Int[Tensor, "batch pos"], **model_kwargs: Any) -> LogitsAndLoss:
        """Return the unedited model's logits and each token's loss, for SAELens's evaluation."""
        return self.run_with_hooks(tokens, fwd_hooks=[], **model_kwargs)

    def run_with_hooks(
        self,
        tokens: Int[Tensor, "batch pos"],
        *,
        fwd_hooks: Sequence[tuple[str, Callable[..., Tensor]]],
        **model_kwargs: Any,
    ) -> LogitsAndLoss:
        """Return the logits and each token's loss under hooks, with which SAELens's evaluation splices in an SAE.

        A centroid isn't part of the forward pass, so under a hook on one, both are NaN.

        Args:
            tokens: SAELens's contexts.
            fwd_hooks: Pairs of a hook's name and a function that edits its tensor, as in TransformerLens.
            **model_kwargs: Arguments of a TransformerLens model's forward pass, where SAELens asks for both results.
                Any other model ignores them.
        """
        if any(name in self._spans_by_name for name, _ in fwd_hooks):
            warn(
                "A centroid isn't part of the forward pass, so SAELens's cross-entropy and KL metrics with the SAE "
                "or an ablation spliced in are logged as NaN. Its other metrics hold."
            )
            undefined = self.W_E.new_full((), torch.nan)
            return undefined.expand(*tokens.shape, 1), undefined.expand_as(tokens[:, 1:])
        if hasattr(self.model, "run_with_hooks"):
            return self.model.run_with_hooks(tokens, fwd_hooks=list(fwd_hooks), **model_kwargs)  # type: ignore[operator]
        anatomy = anatomy_of(self.model)
        with ExitStack() as stack:
            for name, hook in fwd_hooks:
                site = anatomy.locate(Span(end=name)).end
                tap(stack, site, partial(hook, hook=None), edits=True)
            logits = cast(Tensor, main_output(self.model(tokens)))
        next_token_loss = nn.functional.cross_entropy(logits[:, :-1].mT, tokens[:, 1:], reduction="none")
        return logits, next_token_loss


def _hook_name_suffix(readout: Readout, end_pos: Literal["own"] | None) -> str:
    """Return the end of a centroid's SAELens hook name, which tells a `readout` or `end_pos` from the defaults."""
    suffix = ""
    if readout is not None:
        readout_digest = hashlib.sha256(repr(describe_readout(readout)).encode()).hexdigest()
        suffix += READOUT_INFIX + readout_digest[:8]
    if end_pos:
        suffix += OWN_CENTROID_SUFFIX
    return suffix


def _require_no_false_head_axis(name: str, span: Span) -> None:
    """Refuse a span whose name would make SAELens flatten a head axis that its centroids don't have.

    A centroid has the shape of the span's start, but the name may also mention a per-head hook at the span's end.
    """
    name_suggests_heads = any(hook in name for hook in _PER_HEAD_HOOKS)
    start_has_heads = any(hook in (span.start or "") for hook in _PER_HEAD_HOOKS)
    if name_suggests_heads and not start_has_heads:
        raise SpanError(f"SAELens would read {name!r} as having a head axis. Train it with lch.train_sae.")
