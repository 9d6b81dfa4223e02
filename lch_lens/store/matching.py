"""Using a store in place of data: checking that it holds what a call asks for, and reading its rows."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from lch_lens.data.rows import Rows
from lch_lens.engine.centroids.readout import describe_readout
from lch_lens.errors import CentroidError, DataError
from lch_lens.identity.model_entries import compare_with_entry, processing_difference
from lch_lens.models import anatomy_of
from lch_lens.models.pretrained.chat_template import TemplateOptions
from lch_lens.spans import Span
from lch_lens.store.reader import CentroidStore
from lch_lens.store.store_format import MANIFEST, SHARD_PATTERN

_ROWS_AT_ONCE = 4096


def as_store(data: object) -> CentroidStore | None:
    """Return `data` as a store if it is one, or is the path of one. Return None for any other data."""
    if isinstance(data, CentroidStore):
        return data
    if not isinstance(data, str | os.PathLike):
        return None
    folder = Path(data).expanduser()
    is_store = (folder / MANIFEST).is_file() and any(folder.glob(SHARD_PATTERN))
    return CentroidStore(folder) if is_store else None


def require_made_with(
    store: CentroidStore, model: nn.Module | None, arguments: Mapping[str, Any], *, exactly: bool = False
) -> None:
    """Refuse a store that was extracted from another model, or with other arguments, than a call asks for.

    The rows are already computed, so the call would otherwise ignore its model and arguments without a word.

    Args:
        store: The store that was given as data.
        model: The call's model. None accepts any.
        arguments: The call's arguments, under the names that `extract` gives them. A value of None accepts any.
        exactly: Require that an argument which is None was None in the extraction too.
    """
    if model is not None:
        _require_same_model(store, model)
    settings = store.metadata["settings"]
    requested: object
    for name, value in arguments.items():
        if value is None and not exactly:
            continue
        if name == "template_options":
            recorded = settings.get(name)
            requested = TemplateOptions(value).requested or None
        elif name in settings or name == "pack":  # A store of version 1 doesn't record "pack".
            recorded = settings.get(name)
            requested = describe_readout(value)
        else:
            recorded = settings["model_kwargs"].get(name)
            requested = None if value is None else repr(value)
        if requested != recorded:
            raise CentroidError(
                f"The store {store.path} was made with {name} = {recorded!r:.80}, and its rows "
                f"can't be changed. Pass the same, or extract again."
            )


def _require_same_model(store: CentroidStore, model: nn.Module) -> None:
    """Refuse a model other than the store's, or the same one with its weights processed in another way."""
    entry = store._manifest.model
    anatomy = anatomy_of(model)
    difference = processing_difference(entry, anatomy) or compare_with_entry(entry, anatomy).difference
    if difference:
        raise DataError(
            f"The store {store.path} holds the centroids of {entry['name']}, and this model is another: "
            f"{difference}. Pass that model, or None."
        )


def stored_rows(
    store: CentroidStore, spans: Sequence[Span], index: Int[Tensor, " row"] | None = None, *, activations: bool
) -> Iterator[Rows]:
    """Yield all of a store's rows, or the rows at `index`, a few thousand at a time.

    They come in the form in which a `RowMaker` computes them from a model, so that callers can take either.
    """
    if index is None:
        index = torch.arange(len(store), device="cpu")
    for part in index.split(_ROWS_AT_ONCE):
        yield _read_rows(store, spans, part, activations)


def stored_rows_in_runs(
    store: CentroidStore, span: Span, order: Int[Tensor, " row"], start: int, *, activations: bool
) -> Iterator[Rows]:
    """Yield what `stored_rows` does for ``order[start:]``, more quickly, if `Windows.shuffled` made that order."""
    for stretch in store._windows(len(order)).reads(_ROWS_AT_ONCE, start):
        rows, places = order[stretch].sort()
        window = _read_rows(store, [span], rows, activations)
        for places_of_chunk in places.argsort().split(_ROWS_AT_ONCE):
            yield window._map(itemgetter(places_of_chunk))
        del window  # It is freed before the next is read.


def _read_rows(store: CentroidStore, spans: Sequence[Span], index: Int[Tensor, " row"], activations: bool) -> Rows:
    """Return the rows at `index`. Refuse one that isn't finite, as a damaged store without checksums may hold."""
    rows = Rows(
        [store.read(index, span=span) for span in spans],
        [store.read(index, span=span, activations=True) for span in spans] if activations else [],
        store.examples[index],
        store.positions[index],
        store.token_ids[index],
    )
    for tensor in (*rows.centroids, *rows.activations):
        # The extremes show any infinity or NaN, without a mask as large as the tensor.
        if len(tensor) and not torch.stack(tensor.aminmax()).isfinite().all():
            first_bad = (~tensor.isfinite().all(dim=1)).nonzero()[0, 0]
            raise DataError(
                f"Row {int(index[first_bad])} of the store {store.path}, from example {int(rows.example[first_bad])}, "
                "isn't finite. Extract it again, with overwrite=True (--overwrite)."
            )
    return rows


def stored_labels(store: CentroidStore) -> list[Any]:
    """Return each example's label as JSON stored it. `CentroidStore.labels` instead gives a number for each row."""
    return store._per_example("labels")
