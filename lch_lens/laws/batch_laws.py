"""Law 7: padding, batching, the shared prefix and a key-value cache change nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.nn import functional

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import ByPosition, Edit
from lch_lens.engine.forward import following, run
from lch_lens.engine.logits import Logits
from lch_lens.errors import CentroidError
from lch_lens.laws.law_trial import OTHER_ARITHMETIC, Breaches, LawTrial, percent
from lch_lens.models.kv_cache import is_kv_cache, is_recurrent_state
from lch_lens.patching.patch_batch import PatchBatch
from lch_lens.patching.prefix import after_prefix, can_share_prefix
from lch_lens.spans import Span

_N_PADS = 2


def batching_changes_nothing(trial: LawTrial) -> Breaches:
    """Test that an example has the same logits after another in a batch as it has alone."""
    prompt = trial.inputs.prompt
    both = replace(prompt.repeat(2), input=torch.cat([trial.inputs.unrelated.input, prompt.input]))
    error = trial.logit_mismatch(trial.logits(both)[1:], trial.logits(prompt), OTHER_ARITHMETIC)
    return _breach("The other examples of a batch", error, "Pass batch_size=1.")


def padding_changes_nothing(side: Literal["left", "right"], trial: LawTrial) -> Breaches:
    """Test that a prompt has the same logits with masked padding on one side as it has without."""
    short = _tokens_at(trial.inputs.prompt, slice(max(1, trial.inputs.prompt.input.shape[1] - _N_PADS)))
    n_pads = trial.inputs.prompt.input.shape[1] - short.input.shape[1]
    widths = (n_pads, 0) if side == "left" else (0, n_pads)
    pad_token = getattr(getattr(trial.anatomy.root, "config", None), "pad_token_id", None) or 0
    tokens = functional.pad(short.input, widths, value=max(pad_token, 0))
    mask = functional.pad(torch.ones_like(short.input), widths)
    padded = Batch(tokens, {**short.kwargs, "attention_mask": mask})
    # Some models mask the padding only in a batch of several rows.
    error = trial.logit_mismatch(trial.logits(padded.repeat(2))[:1], trial.logits(short), OTHER_ARITHMETIC)
    remedy = "Pad on the right." if side == "left" else "Pass batch_size=1, or texts of one length."
    return _breach(f"Padding on the {side}", error, remedy)


def shared_prefix_changes_nothing(trial: LawTrial) -> Breaches:
    """Test that a prefix that is run only once changes nothing, where a patching call would take that shortcut."""
    anatomy = trial.anatomy
    n_tokens = trial.inputs.prompt.input.shape[1]

    def two_rows(prompt: Batch) -> PatchBatch:
        last_columns = torch.full((2, 1), n_tokens - 1, device=prompt.input.device)
        return PatchBatch(prompts=prompt.repeat(2), metric=lambda logits, _: logits[:, 0, 0], columns=last_columns)

    lengths = torch.tensor([1, n_tokens - 1], device="cpu")
    # A call decides on a few pairs, and relies on that for the others.
    if not can_share_prefix(anatomy, two_rows(trial.inputs.unrelated), lengths):
        return {}
    rest = after_prefix(anatomy, two_rows(trial.inputs.prompt), lengths)
    logits = trial.run(rest.prompts, {"logits": Logits(rest.columns)})["logits"]
    error = trial.logit_mismatch(logits, trial.logits(trial.inputs.prompt).expand_as(logits), OTHER_ARITHMETIC)
    return _breach("Running a shared prefix only once", error)


def kv_cache_changes_nothing(trial: LawTrial) -> Breaches:
    """Test that an edit of the last position gives the same logits in a step with a cache as in a whole pass."""
    anatomy = trial.anatomy
    prompt = trial.inputs.prompt
    keep = torch.ones(1, prompt.input.shape[1], 1, device="cpu")
    keep[:, -1] = -1
    mlp_layers = anatomy.mlp_layers()
    edited = Span.mlp(mlp_layers[0]) if mlp_layers else Span.blocks(0)
    edits = [Edit(anatomy.locate(edited).end, ByPosition(keep))] if anatomy.n_layers else []
    with following(anatomy, {}, edits):  # As around `generate`, the edit sees the pass that fills the cache too.
        step = Batch(prompt.input[:, -1:], _arguments_after_prefix(trial, prompt))
        with_cache = run(anatomy, step, {"logits": Logits()}, fills_cache=True)["logits"]
    error = trial.logit_mismatch(with_cache, trial.logits(prompt, edits), OTHER_ARITHMETIC)
    return _breach("A key-value cache", error, "Generate without one.")


def _arguments_after_prefix(trial: LawTrial, prompt: Batch) -> dict[str, Any]:
    """Run all but a prompt's last token, and return the arguments, with the filled cache, for that token's step."""
    anatomy = trial.anatomy
    prefix = _tokens_at(prompt, slice(-1))
    shared = anatomy.shared_kv_cache()
    if shared is not None and shared.holds_mask:  # A HookedTransformer only fills a cache that it is given.
        run(anatomy, Batch(prefix.input, shared.kwargs), {"logits": Logits()}, fills_cache=True)
        return shared.kwargs
    with torch.no_grad():
        output = anatomy.root(prefix.input, use_cache=True)
    fields = output.items() if isinstance(output, Mapping) else ()
    caches = {name: value for name, value in fields if is_kv_cache(value) or is_recurrent_state(name, value)}
    if not caches:
        raise CentroidError("This model returns no cache to test with. To be safe, generate with use_cache=False.")
    kwargs: dict[str, Any] = {**caches, "use_cache": True}
    last_position = torch.tensor([prefix.input.shape[1]], device=prompt.input.device)
    if "cache_position" in anatomy.argument_names:
        kwargs["cache_position"] = last_position
    if "past_key_values" in caches:  # As in `generate`. A recurrent model's state needs no mask.
        kwargs |= prompt.kwargs
    return kwargs


def _tokens_at(prompt: Batch, columns: slice) -> Batch:
    """Return some columns of an unpadded prompt, with their attention mask if it has one."""
    kwargs = dict(prompt.kwargs)
    if "attention_mask" in kwargs:
        kwargs["attention_mask"] = kwargs["attention_mask"][:, columns]
    return Batch(prompt.input[:, columns], kwargs)


def _breach(cause: str, error: float, remedy: str = "") -> Breaches:
    """Return the breach by which `cause`, the subject of a sentence, changed the logits; or none if `error` is 0."""
    if not error:
        return {}
    return {None: f"{cause} must change nothing, and the logits differ by {percent(error)}. {remedy}".strip()}
