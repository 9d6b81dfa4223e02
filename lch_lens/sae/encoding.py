"""`encode`: an SAE's codes for new inputs, or for the rows of a store."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from jaxtyping import Bool
from sae_lens import SAE
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.data.rows import RowMaker, Rows, Tokens
from lch_lens.engine.centroids.readout import Readout
from lch_lens.errors import CentroidError, DataError
from lch_lens.identity.model_entries import are_of_one_model
from lch_lens.latents.coverage import Coverage, coverage_of, example_lengths
from lch_lens.latents.dictionary import for_inference, with_training_bos
from lch_lens.latents.metadata import RowMetadata
from lch_lens.latents.splice import Splice
from lch_lens.models import anatomy_of
from lch_lens.models.pretrained.preprocessing import published_processor
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.sae.bos_rows import non_bos_mask
from lch_lens.sae.code_collector import CodeCollector
from lch_lens.sae.codes import Codes
from lch_lens.sae.hook_rows import HookRowMaker
from lch_lens.store import CentroidStore
from lch_lens.store.matching import as_store, require_made_with, stored_labels, stored_rows


@public
def encode(
    sae: SAE,
    model: nn.Module | None,
    input: Any,
    *,
    tokens: Tokens | None = None,
    readout: Readout = None,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> Codes:
    """Compute the centroids or activations that an SAE was trained on, and encode them. Another model is refused.

    Args:
        sae: A SAELens SAE or transcoder. One that is still in its training form is used in its form for inference.
        model: The SAE's model. It may be None if `input` is a store.
        input: Prompts, images or data, as in `neuron_attribution`; or a store.
        tokens: Which tokens get a row, as in `extract`. Defaults to those that the SAE was trained on. Padding never
            gets one, nor does a token that the SAE doesn't cover, and "all" leaves out BOS.
        readout: The readout function that the SAE was trained with, if any. A readout vector is in its metadata.
        batch_size: Examples in a forward pass. Defaults to up to 16, or a whole tensor, as fits in memory.
        processor: The tokenizer or image processor. Defaults to the model's.
        max_tokens: Cut texts to this length. By default, a text beyond the model's context is refused.
        progress: Whether to show a progress bar.
        **model_kwargs: `prepend_bos`, which defaults to the SAE's own, `template_options`, and other arguments of the
            model's forward pass.

    Returns:
        The codes: a sparse row for each token, with `top`, `frequencies` and `report`.

    Example:
        >>> codes = lch.sae.encode(sae, model, ["The cat sat", "The dogs ran"])
    """
    sae = for_inference(sae)
    record = RowMetadata.of(sae)
    store = None if isinstance(input, str) else as_store(input)  # Here a str is a prompt, and never a path.
    if store is not None:
        require_made_with(store, model, {"tokens": tokens, "max_tokens": max_tokens} | model_kwargs)
        _require_store_of_sae(record, store, model, readout)
        return _encode_store(sae, record, store, model, _tokenizer_for(store, model, processor), progress=progress)
    if model is None:
        raise CentroidError("Unless the input is a store, encode needs the model.")

    anatomy = anatomy_of(model)
    preprocessor = Preprocessor(anatomy, processor, max_tokens, with_training_bos(sae, anatomy, model_kwargs))
    maker: RowMaker | HookRowMaker
    if _is_ordinary_sae(sae, record):
        splice = Splice(sae, anatomy)
        maker = HookRowMaker(splice, preprocessor, tokens or "all")
    else:
        splice = None
        record.require_model(anatomy, readout)
        maker = record.row_maker(anatomy, readout, tokens)
    coverage = _coverage(sae, record, maker.tokens, model, preprocessor.known_tokenizer)
    if isinstance(maker, RowMaker) and "activations" in coverage.sink_limits:
        maker.activations = True
    collector = CodeCollector(sae, splice, _describe_sae(sae, record))
    batches = Batches(preprocessor, input, batch_size)
    return _encode_batches(collector, maker, coverage, record, batches, progress=progress)


def _coverage(sae: SAE, record: RowMetadata, tokens: Tokens, model: nn.Module | None, tokenizer: Any) -> Coverage:
    """Return which of the chosen `tokens` get a row. An SAE of class tokens or of patches may be asked for others."""
    coverage = coverage_of(sae, model, tokenizer, tokens=tokens)
    asks_for_others = record.tokens in ("cls", "patches") and tokens != record.tokens
    return replace(coverage, positions=(None,)) if asks_for_others else coverage


def _encode_batches(
    collector: CodeCollector,
    maker: RowMaker | HookRowMaker,
    coverage: Coverage,
    record: RowMetadata,
    batches: Batches,
    *,
    progress: bool,
) -> Codes:
    """Run the model on each batch, and return the codes of the rows that it gives and the SAE covers."""
    preprocessor = batches.preprocessor
    labels = []
    with Processes().bar(batches.length, "Encode", shown=progress, delay=2) as bar:
        for batch in batches:
            bos = bos_of(preprocessor.anatomy.model, preprocessor.known_tokenizer)
            for rows in batches.splitter.map(maker, [batch]):
                _add_rows(collector, record, rows, coverage.row_mask(rows), bos)
            labels += [example.label for example in batch.examples]
            bar.update(len(batch))
    # An iterator is used up, so it can't show examples later.
    source = None if batches.is_single_use else batches.source
    return collector.to_codes(_labels_or_none(labels), source, preprocessor.known_tokenizer)


def _encode_store(
    sae: SAE, record: RowMetadata, store: CentroidStore, model: nn.Module | None, tokenizer: Any, *, progress: bool
) -> Codes:
    """Return the codes of those of a store's rows, for the SAE's span, that the SAE covers. No model is run."""
    settings = store.metadata["settings"]
    coverage = _coverage(sae, record, settings["tokens"], model, tokenizer)
    judges_activations = "activations" in coverage.sink_limits and settings["activations"]
    reads_activations = record.kind == "activations" or judges_activations
    collector = CodeCollector(sae, description=_describe_sae(sae, record))
    index = non_bos_mask(store).nonzero()[:, 0]
    lengths = example_lengths(store.examples, store.positions)[index]
    n_read = 0
    with Processes().bar(len(index), "Encode", shown=progress, delay=2, unit=" rows") as bar:
        for rows in stored_rows(store, [record.span], index, activations=reads_activations):
            n_rows = len(rows.example)
            _add_rows(collector, record, rows, coverage.row_mask(rows, lengths[n_read : n_read + n_rows]), bos=None)
            n_read += n_rows
            bar.update(n_rows)
    return collector.to_codes(_labels_or_none(stored_labels(store)), tokenizer=tokenizer)


def _add_rows(
    collector: CodeCollector, record: RowMetadata, rows: Rows, is_covered: Bool[Tensor, " row"], bos: int | None
) -> None:
    """Encode the rows that the SAE covers, and keep the tokens of the others, but for BOS, to show in their texts."""
    covered = rows.where(is_covered)
    if record.kind == "centroids":
        collector.add(covered.centroids[0], covered)
    else:
        collector.add(covered.activations[0], covered, covered.activations[-1])
    collector.add_uncovered(rows.where(~is_covered if bos is None else ~is_covered & (rows.token != bos)))


def _is_ordinary_sae(sae: SAE, record: RowMetadata) -> bool:
    """Return whether an SAE reads a hook's activations and was trained elsewhere, so it has only SAELens's metadata."""
    return record.kind == "activations" and sae.cfg.metadata.lch_lens is None


def _describe_sae(sae: SAE, record: RowMetadata) -> str:
    """Return what an SAE was trained on, for the title of a page: "gpt2: centroids of Span.mlp(6)", for example."""
    metadata = sae.cfg.metadata
    location = metadata.hook_name if _is_ordinary_sae(sae, record) else record.span
    return f"{metadata.model_name}: {record.kind} of {location}"


def _labels_or_none(labels: list[Any]) -> list[Any] | None:
    """Return the examples' labels, or None if no example has one."""
    return labels if any(label is not None for label in labels) else None


def _tokenizer_for(store: CentroidStore, model: nn.Module | None, processor: Any) -> Any:
    """Return a tokenizer to show a store's tokens with: the user's `processor`, or else the model's, or else None."""
    if processor is None and model is not None and store.token_ids[0] >= 0:
        with suppress(CentroidError):  # A plain module may have no tokenizer.
            return published_processor(model, images=False)
    return processor


def _require_store_of_sae(record: RowMetadata, store: CentroidStore, model: nn.Module | None, readout: Readout) -> None:
    """Refuse a store whose rows come from another readout, `end_pos` or model than the SAE was trained on.

    The caller has checked that `model`, if given, is the store's. So where the records of the SAE and of the store
    can't show that they are of one model, the SAE is checked against `model` itself.
    """
    settings = store.metadata["settings"]
    if settings["readout"] != record.readout or settings["end_pos"] != record.end_pos:
        raise DataError(f"The store {store.path} has another readout or end_pos than this SAE. Extract it again.")
    sae_model = record.model or {}
    store_model = store._manifest.model
    if are_of_one_model(sae_model, store_model):
        return
    if model is None:
        raise DataError(
            f"This SAE was trained on {sae_model['name']}, and the store {store.path} is of other weights or hooks "
            f"({store_model['name']}). If only the dtype or the library differs, pass the store's model."
        )
    record.require_model(anatomy_of(model), readout)
