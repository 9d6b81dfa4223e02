"""A store given in place of data: whether it holds what was asked for, and its rows."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from lch_lens.data.rows import Rows
from lch_lens.engine.centroids.readout import described
from lch_lens.errors import CentroidError, DataError
from lch_lens.identity.same_model import compared_with_entry, other_processing
from lch_lens.models import anatomy_of
from lch_lens.spans import Span
from lch_lens.store.reader import CentroidStore
from lch_lens.store.store_format import MANIFEST, SHARDS

_ROWS_AT_ONCE = 4096


def as_store(data: Any) -> CentroidStore | None:
    """Return the store that `data` is or names, if any."""
    if isinstance(data, str | os.PathLike):
        folder = Path(data).expanduser()
        return CentroidStore(folder) if (folder / MANIFEST).is_file() and any(folder.glob(SHARDS)) else None
    return data if isinstance(data, CentroidStore) else None


def require_made_as(
    store: CentroidStore, model: nn.Module | None, options: Mapping[str, Any], *, exactly: bool = False
) -> None:
    """Refuse a store of another model, or made with other options. Unless `exactly`, None means any value."""
    made = store.metadata
    if model is not None:
        entry = store._manifest.model
        anatomy = anatomy_of(model)
        if difference := other_processing(entry, anatomy) or compared_with_entry(entry, anatomy).difference:
            raise DataError(
                f"The store {store.path} holds the centroids of {entry['name']}, and this model is another: "
                f"{difference}. Pass that model, or None."
            )
    for name, value in options.items():
        is_setting = name in made["settings"] or name == "pack"
        then = made["settings"].get(name) if is_setting else made["settings"]["model_kwargs"].get(name)
        now = described(value) if is_setting or value is None else repr(value)
        if (exactly or value is not None) and now != then:
            raise CentroidError(
                f"The store {store.path} was made with {name} = {then!r:.80}, and its rows "
                f"can't be changed. Pass the same, or extract again."
            )


def rows_at(store: CentroidStore, index: Int[Tensor, " row"], spans: Sequence[Span], activations: bool) -> Rows:
    """Return some of a store's rows. Values that aren't finite are refused, with their place."""
    rows = Rows(
        [store.read(index, span=span) for span in spans],
        [store.read(index, span=span, activations=True) for span in spans if activations],
        store.examples[index],
        store.positions[index],
        store.token_ids[index],
    )
    for tensor in (*rows.centroids, *rows.activations):
        if len(bad := (~tensor.isfinite().all(dim=1)).nonzero()[:, 0]):
            raise DataError(
                f"Row {int(index[bad[0]])} of the store {store.path}, from example {int(rows.example[bad[0]])}, "
                "isn't finite. Extract it again, with overwrite=True (--overwrite)."
            )
    return rows


def rows_of(
    store: CentroidStore, spans: Sequence[Span], activations: bool, index: Int[Tensor, " row"] | None = None
) -> Iterator[Rows]:
    """Yield a store's rows, or those at `index`, a few thousand at a time."""
    for part in (torch.arange(len(store), device="cpu") if index is None else index).split(_ROWS_AT_ONCE):
        yield rows_at(store, part, spans, activations)


def labels_of(store: CentroidStore) -> list[Any]:
    """Return each example's label, as the data had it."""
    return store._listed("labels")
