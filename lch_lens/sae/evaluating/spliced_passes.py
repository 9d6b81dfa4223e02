"""The passes that evaluate an SAE on one batch.

The first is unedited, and reads the SAE's input and its *target*, the tensor that it stands in for. No splice changes
that input, so the SAE is run once, outside any pass. Three more passes then replace the target at the tokens that the
SAE covers: by the SAE's output, by the target's mean, and by zero.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from lch_lens.circuits.interventions.damage import kl_and_log_ratio
from lch_lens.circuits.interventions.decoding import writes_text
from lch_lens.circuits.interventions.retained_text import RetainedBatch, why_unmeasurable
from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example, Unpadded
from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.interfaces import Read
from lch_lens.engine.modes import to_float64
from lch_lens.engine.reads import Activation, SiteTensor, read_at
from lch_lens.errors import SpanError
from lch_lens.latents.coverage import coverage_of
from lch_lens.latents.splice import Splice
from lch_lens.sae.evaluating.sae_report import BatchSums, FitSums, OutputSums

_MOST_LOGITS = 2**25
"""How many logits one pass may give on a CPU. Two such sets are held at once."""
_GPU_FACTOR = 8
_MOST_TOKENS = 2**13
"""How many tokens one pass may hold, however small the vocabulary."""
_LOGITS_AT_ONCE_ON_CPU = 2**16
_LOGITS_AT_ONCE_ON_DEVICE = 2**25
"""How many logits are compared at a time. On a CPU the temporary tensors then stay in its cache."""
_VALUES_AT_ONCE = 2**24
"""The most latent values that are held dense at a time."""


class _Target(NamedTuple):
    """The tensor that an SAE stands in for, in one pass."""

    tensor: Tensor
    is_covered: Bool[Tensor, "example pos"]

    def rows(self, tensor: Tensor) -> Float[Tensor, "row d"]:
        """Return the vectors of this tensor, or of the SAE's input, at the covered tokens."""
        return tensor.reshape(*self.is_covered.shape, -1)[self.is_covered.to(tensor.device)]

    def replaced(self, rows: Float[Tensor, "#row d"]) -> Tensor:
        """Return the tensor with other vectors at the covered tokens."""
        by_token = self.tensor.reshape(*self.is_covered.shape, -1).clone()
        by_token[self.is_covered] = rows.to(by_token)
        return by_token.view(self.tensor.shape)


class SplicedPasses:
    """Measures one SAE on batches of one model's input, of which `example` is a sample.

    Attributes:
        reason: Why the model gives no loss, or None if it does.
        most_tokens: How many tokens a batch should hold, for its logits to be of a bounded size.
    """

    def __init__(self, splice: Splice, preprocessor: Preprocessor, example: Example) -> None:
        self._splice = splice
        self._preprocessor = preprocessor
        self._anatomy = preprocessor.anatomy
        self._coverage = coverage_of(splice.sae, self._anatomy.model, preprocessor.known_tokenizer)
        self._predicts_text = writes_text(self._anatomy)
        self._gives_distributions = False
        self.most_tokens = _MOST_TOKENS
        self.reason = self._inspect_output(example)

    def _inspect_output(self, example: Example) -> str | None:
        """Find out whether the model gives distributions, and how large. Return why it gives no loss, if it doesn't."""
        clause = why_unmeasurable(self._anatomy)
        if clause is not None:
            return f"There is no KL or loss: {clause}."
        if self._predicts_text and example.tokens is not None:
            example = Unpadded(example.tokens[:2], example.name)
        batch = self._preprocessor.batch([example])
        shape = read_at(self._anatomy, batch, self._anatomy.output_site()).tensor.shape
        self._predicts_text = self._predicts_text and batch.is_text
        if len(shape) != (3 if self._predicts_text else 2) or shape[-1] < 2:
            return (
                f"There is no KL or loss: an output of the shape {tuple(shape)} is neither tokens' nor classes' logits."
            )
        self._gives_distributions = True
        most_logits = _MOST_LOGITS * (_GPU_FACTOR if batch.input.is_cuda else 1)
        self.most_tokens = max(1, min(most_logits // shape[-1], _MOST_TOKENS))
        return None if self._predicts_text else "There is no loss: this model gives classes, and not next tokens."

    @torch.no_grad()
    def target_rows(self, batch: Batch) -> Float[Tensor, "row d_out"]:
        """Return the target at the covered tokens, from a pass that goes no further."""
        target = self._target(batch, run(self._anatomy, batch, self._site_reads))
        return target.rows(target.tensor)

    @property
    def _site_reads(self) -> dict[object, Read]:
        """The reads of the SAE's input and of its target, by their sites."""
        return {site: Activation(site) for site in (self._splice.input, self._splice.written.site)}

    def _target(self, batch: Batch, results: Mapping[object, SiteTensor]) -> _Target:
        """Return the target that a pass read, with the tokens that the SAE covers."""
        splice = self._splice
        tensor, layout = results[splice.written.site]
        if layout.axis not in (None, 1) or len(tensor) != len(batch):
            raise SpanError(
                f"An SAE needs a vector for each token, and {layout.name} has the shape {tuple(tensor.shape)}."
            )
        by_token = tensor.reshape(len(tensor), layout.length(tensor), -1)
        numbers = layout.token_numbers(by_token)[..., 0]
        follows_input = batch.is_text and layout.axis is not None and self._anatomy.follows_tokens(splice.written.site)
        centroids = None
        if "centroids" in self._coverage.sink_limits:
            centroids = splice.rows_at(results[splice.input].tensor).reshape(*numbers.shape, -1)
        is_covered = self._coverage.mask(
            position=numbers - 1,
            token=batch.input.to(numbers) if follows_input else torch.full_like(numbers, -1),
            length=numbers.amax(dim=1, keepdim=True),
            activations=by_token,
            centroids=centroids,
        )
        return _Target(tensor, is_covered & (numbers > 0))

    @torch.no_grad()
    def measure(self, batch: Batch, mean: Float[Tensor, " d_out"]) -> BatchSums:
        """Return what a batch adds to an evaluation. `mean` is the target's, over all the data's covered tokens."""
        splice = self._splice
        stretches = self._stretches(batch)
        reads = self._site_reads
        if stretches:
            reads["logits"] = stretches[0].read
        results = run(self._anatomy, batch, reads)
        target = self._target(batch, results)
        reconstruction, fit, fires = self._fit(target, results[splice.input].tensor, mean)

        outputs = to_float64(target.tensor.new_zeros(len(OutputSums._fields), len(batch)))
        replacements = {"spliced": reconstruction, "mean": mean[None], "zero": torch.zeros_like(mean)[None]}
        edits = {name: Edit(splice.written.site, baseline=target.replaced(rows)) for name, rows in replacements.items()}
        for stretch in stretches:
            unedited = results.pop("logits") if "logits" in results else self._logits(stretch)
            outputs += torch.stack(self._compare(stretch, target.is_covered, unedited, edits)).to(outputs.device)
        return BatchSums(fit, OutputSums(*outputs), fires)

    # ---- The SAE

    def _fit(
        self, target: _Target, sae_input: Tensor, mean: Float[Tensor, " d_out"]
    ) -> tuple[Float[Tensor, "row d_out"], FitSums, Bool[Tensor, "example latent"]]:
        """Run the SAE on the covered tokens. Return its output, how well that fits, and where its latents fire."""
        splice = self._splice
        actual = target.rows(target.tensor)
        example_of_row, _ = target.is_covered.nonzero(as_tuple=True)
        n_examples = len(target.is_covered)
        n_latents = splice.sae.cfg.d_sae
        reconstruction = torch.empty_like(actual, dtype=torch.promote_types(actual.dtype, torch.float32))
        n_firings = actual.new_zeros(len(actual), dtype=torch.long)
        fires = actual.new_zeros(n_examples, n_latents, dtype=torch.bool)
        inputs = target.rows(sae_input)
        block_size = max(1, _VALUES_AT_ONCE // n_latents)
        for start in range(0, len(actual), block_size):
            block = slice(start, start + block_size)
            encoded = splice.encode(inputs[None, block])
            reconstruction[block] = splice.decode(encoded)[0]
            row, latent = encoded.codes[0].to(actual.device).nonzero(as_tuple=True)
            n_firings[block] = row.bincount(minlength=len(n_firings[block]))
            fires[example_of_row[block][row], latent] = True

        actual = to_float64(actual)
        differences = [actual - to_float64(reconstruction), actual - mean.to(actual), actual]
        if splice.written.is_centred:  # The SAE never saw a vector's own mean, so that counts neither way.
            differences = [vectors - vectors.mean(dim=-1, keepdim=True) for vectors in differences]
        n_firings = to_float64(n_firings)
        by_row = torch.stack([torch.ones_like(n_firings), n_firings, *(d.square().sum(dim=-1) for d in differences)])
        by_example = by_row.new_zeros(len(by_row), n_examples).index_add_(1, example_of_row.to(by_row.device), by_row)
        return reconstruction, FitSums(*by_example), fires

    # ---- The model's outputs

    def _stretches(self, batch: Batch) -> list[RetainedBatch]:
        """Return a batch's predictions, in parts whose logits are of a bounded size. Usually there is one part."""
        if not self._gives_distributions:
            return []
        if not self._predicts_text:
            return [RetainedBatch(batch, None, None, batch.input.new_ones(len(batch), 1, dtype=torch.bool))]
        n_examples, length = batch.input.shape
        columns = torch.arange(length, device=batch.input.device).expand(n_examples, -1)
        has_next_token = functional.pad(batch.token_mask[:, 1:], (0, 1))
        whole = RetainedBatch(batch, columns, batch.input.roll(-1, dims=1), has_next_token)
        steps_at_once = max(1, self.most_tokens // n_examples)
        return [whole.at(slice(start, start + steps_at_once)) for start in range(0, length, steps_at_once)]

    def _logits(self, stretch: RetainedBatch, *edits: Edit) -> Float[Tensor, "example step vocab"]:
        """Return the logits of some predictions."""
        return run(self._anatomy, stretch.batch, {"logits": stretch.read}, edits)["logits"]

    def _compare(
        self,
        stretch: RetainedBatch,
        is_covered: Bool[Tensor, "example pos"],
        unedited: Float[Tensor, "example step vocab"],
        edits: Mapping[str, Edit],
    ) -> OutputSums:
        """Run the edited passes for some predictions, and return the sums over those made at covered tokens."""
        next_tokens = stretch.next_tokens
        kl, loss, loss_spliced = _kl_and_losses(unedited, self._logits(stretch, edits["spliced"]), next_tokens)
        if stretch.columns is None or next_tokens is None:
            counts = stretch.counts
            has_loss = torch.zeros_like(counts)
            loss_mean = loss_zero = loss
        else:
            counts = is_covered.to(stretch.columns.device).gather(1, stretch.columns)
            has_loss = counts & stretch.counts
            loss_mean = _losses(self._logits(stretch, edits["mean"]), next_tokens)
            loss_zero = _losses(self._logits(stretch, edits["zero"]), next_tokens)

        def total(by_step: Float[Tensor, "example step"], mask: Bool[Tensor, "example step"]) -> Tensor:
            return to_float64(by_step.where(mask.to(by_step.device), 0)).sum(dim=1)

        ones = torch.ones_like(kl)
        return OutputSums(
            n_distributions=total(ones, counts),
            kl=total(kl, counts),
            n_losses=total(ones, has_loss),
            loss=total(loss, has_loss),
            loss_spliced=total(loss_spliced, has_loss),
            loss_mean=total(loss_mean, has_loss),
            loss_zero=total(loss_zero, has_loss),
        )


class _Block(NamedTuple):
    """A few predictions."""

    log_probs: Float[Tensor, "prediction vocab"]
    losses: Float[Tensor, " prediction"]


def _blocks(
    logits: Float[Tensor, "example step vocab"], next_tokens: Int[Tensor, "example step"] | None
) -> Iterator[_Block]:
    """Yield the predictions in order, in at least float32. Without `next_tokens`, their losses are zero."""
    logits_at_once = _LOGITS_AT_ONCE_ON_CPU if logits.is_cpu else _LOGITS_AT_ONCE_ON_DEVICE
    block_size = max(1, logits_at_once // logits.shape[-1])
    dtype = torch.promote_types(logits.dtype, torch.float32)
    rows = logits.flatten(end_dim=1)
    tokens = None if next_tokens is None else next_tokens.to(logits.device).reshape(-1, 1)
    for start in range(0, len(rows), block_size):
        block = slice(start, start + block_size)
        log_probs = rows[block].log_softmax(dim=-1, dtype=dtype)
        losses = log_probs.new_zeros(len(log_probs)) if tokens is None else -log_probs.gather(1, tokens[block])[:, 0]
        yield _Block(log_probs, losses)


def _losses(
    logits: Float[Tensor, "example step vocab"], next_tokens: Int[Tensor, "example step"]
) -> Float[Tensor, "example step"]:
    """Return each prediction's cross-entropy."""
    return torch.cat([block.losses for block in _blocks(logits, next_tokens)]).view(logits.shape[:2])


def _kl_and_losses(
    unedited: Float[Tensor, "example step vocab"],
    spliced: Float[Tensor, "example step vocab"],
    next_tokens: Int[Tensor, "example step"] | None,
) -> Float[Tensor, "3 example step"]:
    """Return each prediction's KL, its unedited loss and its spliced loss, from one softmax of each set of logits."""
    parts = []
    for before, after in zip(_blocks(unedited, next_tokens), _blocks(spliced, next_tokens), strict=True):
        kl, _ = kl_and_log_ratio(before.log_probs, after.log_probs)
        parts.append(torch.stack([kl, before.losses, after.losses]))
    return torch.cat(parts, dim=1).view(-1, *unedited.shape[:2])
