"""A training run's witness: a small record of what the model gives for the first examples.

A hook, a readout function or a processor changes the rows, but can't be written among a run's settings. So a run's
folder keeps a witness, and a later call goes on with that run only if the model still agrees with it.
"""

from __future__ import annotations

from itertools import filterfalse, islice
from typing import TypedDict

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.data.packing import is_empty, split_document
from lch_lens.data.same_rows import machine_of, reproduces_rows
from lch_lens.sae.training.row_sources import ModelRows

_N_EXAMPLES = 8
_ROWS_PER_EXAMPLE = 16
_VALUES_PER_ROW = 4


class WitnessRecord(TypedDict):
    """A witness as a checkpoint or an SAE's config stores it."""

    machine: str
    """What `machine_of` says of the device. The same machine must reproduce the values more closely than another."""
    values: list[list[float]]
    """A few numbers for each row."""


class Witness:
    """Makes and checks the witness of a run whose rows come from a model."""

    def __init__(self, rows: ModelRows) -> None:
        self._rows = rows
        self._anatomy = rows.preprocessor.anatomy

    def record(self) -> WitnessRecord:
        """Return a few numbers from the first examples' centroids, by which a resumed run detects changed hooks."""
        values = [[float(f"{value:.8g}") for value in row] for row in self._project_first_rows().tolist()]
        return {"machine": machine_of(self._anatomy), "values": values}

    def agrees_with(self, recorded: WitnessRecord) -> bool:
        """Return whether the first examples' centroids are still as recorded, but for rounding, so a run may resume."""
        expected = torch.tensor(recorded["values"], dtype=torch.float64, device="cpu")
        is_same_machine = recorded["machine"] == machine_of(self._anatomy)
        return reproduces_rows(
            [expected],
            lambda: [self._project_first_rows()],
            self._anatomy.activation_template.dtype,
            alike=is_same_machine,
        )

    def _project_first_rows(self) -> Float[Tensor, "row value"]:
        """Return the last few centroids of each of the first examples, projected to a few numbers to store.

        The examples are run one at a time, so that the rounding doesn't depend on the run's batch size.
        """
        preprocessor = self._rows.preprocessor
        parts = []
        for example in islice(filterfalse(is_empty, self._rows.source.read()), _N_EXAMPLES):
            first_piece = split_document(example, preprocessor)[:1]
            rows = self._rows.maker(preprocessor.batch(first_piece))
            parts.append(rows.centroids[0][-_ROWS_PER_EXAMPLE:].cpu())
        centroids = torch.cat(parts)
        # The sines of squares look random, and unlike a generator's draws they are the same in every release of torch.
        counter = torch.arange(_VALUES_PER_ROW * centroids.shape[1], dtype=torch.float64, device="cpu")
        projection = counter.square().sin().view(-1, _VALUES_PER_ROW)
        return centroids.double() @ projection
