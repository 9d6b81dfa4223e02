"""`evaluate`: splicing an SAE into its model over some data.

The data is gone through twice. The first time gives the mean of the tensor that the SAE stands in for, from passes that
stop there. The second time, `spliced_passes.py` measures each batch, and `sae_report.py` adds the batches up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from jaxtyping import Float
from sae_lens import SAE
from torch import Tensor, nn

from lch_lens.calls import public, warn
from lch_lens.circuits.interventions.edit_effects import checked_preprocessor
from lch_lens.circuits.interventions.retained_text import read_examples
from lch_lens.data.batching import BATCH_SIZE, Preprocessor, chunked
from lch_lens.data.distributed import SECONDS_BEFORE_BAR, Processes
from lch_lens.data.example import Example, Source
from lch_lens.data.packing import is_empty, pack_documents, split_document
from lch_lens.data.pass_limit import Part, PassLimit
from lch_lens.engine.batch import Batch
from lch_lens.engine.modes import to_float64
from lch_lens.errors import DataError, check_count
from lch_lens.latents.dictionary import for_inference, with_training_bos
from lch_lens.latents.sae_sites import Place, require_own_decoder
from lch_lens.latents.splice import Splice
from lch_lens.models import anatomy_of
from lch_lens.sae.evaluating.sae_report import Evaluation, EvaluationTotals
from lch_lens.sae.evaluating.spliced_passes import SplicedPasses
from lch_lens.store import CentroidStore

Result = TypeVar("Result")

_READ_TWICE = "evaluate reads the data twice, first for the mean"


@public
def evaluate(
    sae: SAE,
    model: nn.Module,
    data: Any,
    *,
    max_tokens: int | None = None,
    pack: int | None = None,
    batch_size: int | None = None,
    processor: Any = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> Evaluation:
    """Splice an SAE into its model, and measure how much of the model's behaviour is left.

    Only the tokens that the SAE covers are replaced and scored. It takes four forward passes over the data, and one
    that stops at the SAE. A classifier gets no losses, and a model that gives no distribution gets no KL either.

    Args:
        sae: A SAELens SAE or transcoder. An SAE of an MLP's centroids is spliced in by its decoder to the MLP's output.
        model: The SAE's model.
        data: Texts, chats, tokens, images, a dataset, or the `Path` of a file. It is read twice, so it can't be an
            iterator.
        max_tokens: Cut texts to this length. By default, a text beyond the model's context is split.
        pack: Put the texts end to end, in contexts of this many tokens.
        batch_size: Examples in a forward pass. Defaults to up to 16.
        processor: The tokenizer or image processor. Defaults to the model's.
        progress: Whether to show a progress bar, once the call has taken two seconds.
        **model_kwargs: `prepend_bos`, which defaults to the SAE's own, `template_options`, and other arguments of the
            model's forward pass.

    Returns:
        The `kl`, `loss_recovered`, `loss_recovered_zero`, `explained_variance`, `l0` and `dead` share, with
        `intervals`. It prints as a summary.

    Example:
        >>> lch.sae.evaluate(sae, model, ["The keys are on the table.", "It rained all day."])
    """
    sae = for_inference(sae)
    if isinstance(data, CentroidStore):
        raise DataError("A store holds rows, and evaluate runs the model. Pass the data that it was extracted from.")
    if isinstance(data, Iterator) or (isinstance(data, Source) and data.is_single_use):
        raise DataError(f"{_READ_TWICE}, and an iterator can be read once. Pass a list or a dataset.")
    anatomy = anatomy_of(model)
    preprocessor = checked_preprocessor(model, processor, batch_size, with_training_bos(sae, anatomy, model_kwargs))
    if max_tokens is not None:
        check_count("max_tokens", max_tokens)
    preprocessor.max_tokens = max_tokens
    preprocessor.find_tokenizer()
    documents = Source(partial(read_examples, preprocessor, data))
    preprocessor.require_chat(documents)
    source = documents if pack is None else pack_documents(documents, preprocessor, pack)
    return evaluate_splice(Splice(sae, anatomy), preprocessor, source.read, batch_size=batch_size, progress=progress)


def evaluate_splice(
    splice: Splice,
    preprocessor: Preprocessor,
    read_documents: Callable[[], Iterable[Example]],
    *,
    batch_size: int | None = None,
    progress: bool = False,
) -> Evaluation:
    """Return the evaluation of an SAE on some documents. An empty one is skipped, and a long one split."""

    def read_pieces() -> Iterator[Example]:
        for document in read_documents():
            if not is_empty(document):
                pieces = split_document(document, preprocessor)
                _warn_if_longer_than_trained(splice.sae, pieces[0])
                yield from pieces

    first_example = next(read_pieces(), None)
    if first_example is None:
        raise DataError("The data is empty. Pass at least one text, image or example.")
    require_own_decoder(splice.sae)
    passes = SplicedPasses(splice, preprocessor, first_example)
    sweep = _Sweep(preprocessor, read_pieces, batch_size, passes.most_tokens, progress)

    mean, n_tokens = _mean_and_count(sweep.map(passes.target_rows, "Take the mean"))
    totals = EvaluationTotals(splice.sae.cfg.d_sae)
    for sums in sweep.map(partial(passes.measure, mean=mean), "Evaluate"):
        totals.add(sums)
    if totals.n_tokens != n_tokens:
        raise DataError(f"{_READ_TWICE}, and this gave {n_tokens:,} tokens and then {totals.n_tokens:,}. Pass a list.")
    return totals.result(_describe(splice.written), passes.reason)


def _warn_if_longer_than_trained(sae: SAE, example: Example) -> None:
    """Warn if a text has positions beyond those that an SAE was trained on, where it may fit badly."""
    size = sae.cfg.metadata.context_size
    if size and example.tokens is not None and len(example.tokens) > size:
        warn(
            f"This SAE was trained on contexts of {size} tokens, and these texts are longer, so its figures may be "
            f"worse than published ones. Pass pack={size} or max_tokens={size}."
        )


def _mean_and_count(batches: Iterable[Float[Tensor, "row d"]]) -> tuple[Float[Tensor, " d"], int]:
    """Return the mean and the number of some batches' rows. Refuse data that has none."""
    total: Tensor | int = 0
    n_rows = 0
    for rows in batches:
        total = total + to_float64(rows).sum(dim=0)
        n_rows += len(rows)
    if n_rows == 0:
        raise DataError("This SAE covers none of the data's tokens. Pass longer texts.")
    assert isinstance(total, Tensor)
    return total / n_rows, n_rows


def _describe(place: Place) -> str:
    """Return what a report calls the tensor that an SAE stands in for, such as "mlp_out of layer 3"."""
    is_hooks_own_name = "." in place.name or place.name.startswith("hook_")
    return place.name if is_hooks_own_name else f"{place.name} of layer {place.layer}"


class _Sweep:
    """Goes through the examples in batches of a bounded size, as often as it is asked to."""

    def __init__(
        self,
        preprocessor: Preprocessor,
        read: Callable[[], Iterable[Example]],
        batch_size: int | None,
        most_tokens: int,
        progress: bool,
    ) -> None:
        self._preprocessor = preprocessor
        self._read = read
        self._batch_size = batch_size or BATCH_SIZE
        self._limit = PassLimit(most_tokens, is_fixed=batch_size is not None)
        self._progress = progress
        self._n_examples: int | None = None

    def map(self, work: Callable[[Batch], Result], title: str) -> Iterator[Result]:
        """Yield the result of `work` on each batch. It may be called again if memory runs out."""
        n_examples = 0
        with Processes().bar(self._n_examples, title, shown=self._progress, delay=SECONDS_BEFORE_BAR) as bar:
            for examples in chunked(self._read(), self._batch_size):
                lengths = [1 if example.tokens is None else len(example.tokens) for example in examples]
                yield from self._limit.map(partial(self._run_part, work, examples), lengths)
                n_examples += len(examples)
                bar.update(len(examples))
        self._n_examples = n_examples

    def _run_part(self, work: Callable[[Batch], Result], examples: Sequence[Example], part: Part) -> Result:
        """Return the result of `work` on some of the examples."""
        return work(self._preprocessor.batch(examples[part.rows]))
