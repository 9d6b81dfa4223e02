"""`encode`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from sae_lens import SAE
from torch import nn

from lch_lens.calls import public, warn
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.data.rows import RowMaker, Rows, Tokens
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.readout import Readout
from lch_lens.engine.forward import run
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError, DataError
from lch_lens.identity.same_model import are_of_one_model
from lch_lens.latents.dictionary import for_inference, with_own_bos
from lch_lens.latents.metadata import RowMetadata
from lch_lens.latents.splice import Splice
from lch_lens.models import anatomy_of
from lch_lens.models.pretrained.preprocessing import own_processor
from lch_lens.sae.codes import Coder, Codes
from lch_lens.sae.row_stream import stored_without_bos, without_bos
from lch_lens.spans import Span
from lch_lens.store import CentroidStore
from lch_lens.store.matching import as_store, labels_of, require_made_as, rows_of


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
        sae: A SAELens SAE or transcoder. One from training is taken in its form for inference.
        model: The SAE's model, or None if `input` is a store.
        input: As in `neuron_attribution`, or a store.
        tokens: Which get a row. Left out: those that the SAE was trained on. Padding and BOS never do.
        readout: The readout function that it was trained with, if any. A vector is in its metadata.
        batch_size: Examples in a forward pass. Left out: 16.
        processor: The tokenizer or image processor, if not the model's own.
        max_tokens: Cut texts to this length. Left out: a text beyond the model's context is refused.
        progress: Whether to show a progress bar.
        **model_kwargs: `prepend_bos`, if not the SAE's own, and other arguments of the model's forward pass.

    Returns:
        The codes: a sparse row for each token, with `top`, `frequencies` and `report`.

    Example:
        >>> codes = lch.sae.encode(sae, model, ["The cat sat", "The dogs ran"])
    """
    sae = for_inference(sae)
    record, metadata = RowMetadata.of(sae), sae.cfg.metadata
    is_saelens = record.kind == "activations" and metadata.lch_lens is None
    about = f"{metadata.model_name}: {record.kind} of {metadata.hook_name if is_saelens else record.span}"
    coder = Coder(sae, about=about)
    if not isinstance(input, str) and (store := as_store(input)) is not None:
        require_made_as(store, model, {"tokens": tokens, "max_tokens": max_tokens} | model_kwargs)
        _require_rows_of(record, store, model, readout)
        index = stored_without_bos(store).nonzero()[:, 0]
        for rows in rows_of(store, [record.span], record.kind == "activations", index):
            coder.add((rows.activations or rows.centroids)[0], rows)
        if model is not None and processor is None and store.token_ids[0] >= 0:
            with suppress(CentroidError):
                processor = own_processor(model, images=False)
        return coder.codes(_if_any(labels_of(store)), None, processor)
    if model is None:
        raise CentroidError("Unless the input is a store, encode needs the model.")

    anatomy, labels = anatomy_of(model), []
    preprocessor = Preprocessor(anatomy, processor, max_tokens, with_own_bos(sae, anatomy, model_kwargs))
    if is_saelens:
        coder = Coder(sae, splice := Splice(sae, anatomy), about)
        maker: Any = _HookRows(splice, preprocessor, tokens or "all")
    else:
        record.require_model(anatomy, readout)
        maker = record.maker(anatomy, readout, tokens)
    batches = Batches(preprocessor, input, batch_size)
    with Processes().bar(batches.length, "Encode", shown=progress, delay=2) as bar:
        for batch in batches:
            rows = without_bos(maker(batch), preprocessor) if maker.tokens == "all" else maker(batch)
            coder.add((rows.activations or rows.centroids)[0], rows, rows.activations[-1] if is_saelens else None)
            labels += [example.label for example in batch.examples]
            bar.update(len(batch))
    return coder.codes(_if_any(labels), None if batches.once else batches.source, preprocessor.known_tokenizer)


class _HookRows:
    """Makes the rows of an SAE that SAELens's own metadata describes: what it reads, and what it is to predict."""

    def __init__(self, splice: Splice, preprocessor: Preprocessor, tokens: Tokens) -> None:
        self._splice, self._preprocessor, self.tokens = splice, preprocessor, tokens
        self._maker = RowMaker(preprocessor.anatomy, Span(), tokens)

    def __call__(self, batch: Batch) -> Rows:
        metadata, sites = self._splice.sae.cfg.metadata, (self._splice.input, self._splice.written.site)
        found = run(self._preprocessor.anatomy, batch, {site: Activation(site) for site in sites})
        x, layout = found[sites[0]]
        is_real = (layout.places(x) > 0)[..., 0].reshape(len(x), -1)
        chosen = layout.mask(x, self._maker.positions(batch), "pos")
        example, position = (
            (is_real if chosen is None else chosen[..., 0]).to(batch.input.device).nonzero(as_tuple=True)
        )
        token = batch.input[example, position] if batch.is_text else torch.full_like(position, -1)
        if metadata.context_size and is_real.shape[1] > metadata.context_size:
            warn(f"This SAE was trained on contexts of {metadata.context_size} tokens, and these texts are longer.")
        own = [found[site].tensor.to(example.device).reshape(*is_real.shape, -1)[example, position] for site in sites]
        rows, excluded = Rows([], own, batch.first + example, position, token), metadata.exclude_special_tokens or []
        if excluded is True:
            excluded = getattr(self._preprocessor.find_tokenizer(), "all_special_ids", [])
        return rows.where(~torch.isin(token, token.new_tensor(excluded)))


def _if_any(labels: list[Any]) -> list[Any] | None:
    return labels if any(label is not None for label in labels) else None


def _require_rows_of(record: RowMetadata, store: CentroidStore, model: nn.Module | None, readout: Readout) -> None:
    made, trained = store.metadata, record.model or {}
    if (made["settings"]["readout"], made["settings"]["end_pos"]) != (record.readout, record.end_pos):
        raise DataError(f"The store {store.path} has another readout or end_pos than this SAE. Extract it again.")
    if are_of_one_model(trained, store._manifest.model):
        return
    if model is None:
        raise DataError(
            f"This SAE was trained on {trained['name']}, and the store {store.path} is of other weights or hooks "
            f"({made['model']['name']}). If only the dtype or the library differs, pass the store's model."
        )
    record.require_model(anatomy_of(model), readout)
