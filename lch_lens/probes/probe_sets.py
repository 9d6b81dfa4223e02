"""The training set and the test sets of `compare`: opening them, and reducing each example to one vector a span."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.data.example import Source
from lch_lens.data.rows import RowMaker, Rows
from lch_lens.data.sources import open_data
from lch_lens.errors import DataError
from lch_lens.probes.estimators import as_array
from lch_lens.store import CentroidStore
from lch_lens.store.matching import as_store, stored_labels, stored_rows


def name_test_sets(tests: Any) -> Mapping[str, Any]:
    """Return the `tests` argument of `compare` as a mapping from each set's name to its data.

    A file is named by its stem, or by its whole path if two stems are the same. Any other single set is named "test".
    """
    if isinstance(tests, Mapping) and tests:
        return tests
    paths = tests if isinstance(tests, list) else [tests]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        return {"test": tests}
    by_stem = {Path(path).stem: path for path in paths}
    if len(by_stem) == len(paths):
        return by_stem
    return {str(path): path for path in paths}


@dataclass(frozen=True)
class LabelledSet:
    """A set of examples that a probe is trained or tested on."""

    name: str
    """What the table and error messages call it."""
    data: Source | CentroidStore
    """The examples, or a store of their rows."""
    labels: list[Any]
    """Each example's label, as the user spelled it."""

    @classmethod
    def open(cls, name: str, data: Any) -> LabelledSet:
        """Open a store, labelled data, or a pair `(inputs, labels)`.

        All the labels are read now, so that a fault in them is met before the model runs.
        """
        store = as_store(data)
        if store is not None:
            return cls(name, store, stored_labels(store))
        separate_labels = None
        if _is_inputs_and_labels(data):
            data, label_column = data
            separate_labels = np.asarray(as_array(label_column), dtype=object).tolist()
        source = open_data(data)
        if source.is_single_use:
            raise DataError(f"The set {name!r} is read twice, and an iterator can be read once. Pass a list.")
        example_labels = [example.label for example in source.read()]
        if separate_labels is None:
            return cls(name, source, example_labels)
        if len(separate_labels) != len(example_labels):
            raise DataError(
                f"The set {name!r} has {len(example_labels)} inputs and {len(separate_labels)} labels. "
                "Give one for each."
            )
        return cls(name, source, separate_labels)

    def mean_rows(
        self, maker: RowMaker, preprocessor: Preprocessor, batch_size: int | None, bar: tqdm
    ) -> list[Float[Tensor, "example d"]]:
        """Return the probes' inputs: each example's mean row, for all spans' centroids and then their activations.

        The progress `bar` advances by one for each example.
        """
        n_examples = len(self.labels)
        sums: list[Float[Tensor, "example d"]] = []
        row_counts = torch.zeros(n_examples, device="cpu")
        for rows in self._rows(maker, preprocessor, batch_size):
            tensors = [*rows.centroids, *rows.activations]
            example_of_row = rows.example.cpu()
            if not sums:
                sums = [torch.zeros(n_examples, tensor.shape[1], device="cpu") for tensor in tensors]
            for total, tensor in zip(sums, tensors, strict=True):
                total.index_add_(0, example_of_row, tensor.to(total))
            # A store may give an example's rows in two parts, and the bar is to count it once.
            is_new_example = row_counts[example_of_row.unique()] == 0
            bar.update(int(is_new_example.sum()))
            row_counts.index_add_(0, example_of_row, torch.ones(len(example_of_row), device="cpu"))
        return [total.div_(row_counts[:, None]) for total in sums]

    def _rows(self, maker: RowMaker, preprocessor: Preprocessor, batch_size: int | None) -> Iterator[Rows]:
        """Yield the set's centroids and activations: read from its store, or else computed by the model."""
        if isinstance(self.data, CentroidStore):
            return stored_rows(self.data, maker.spans, activations=True)
        return Batches(preprocessor, self.data, batch_size).map(maker)


def _is_inputs_and_labels(data: object) -> bool:
    """Return whether data is a pair of columns, `(inputs, labels)`, and not a tuple of two examples."""
    if not isinstance(data, tuple) or len(data) != 2:
        return False
    # One example is a text, a tuple of an input and its label, or a mapping.
    return all(isinstance(part, Sized) and not isinstance(part, str | tuple | Mapping) for part in data)
