"""Training rows in an order that depends on the seed alone, and that can be entered at any step.

Examples are taken in one fixed order until their rows fill a buffer, which is shuffled and served in batches. A place
in that stream is three numbers, so a resumed run refills one buffer and goes on with the very same batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse, islice
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lch_lens.data.batching import Preprocessor, chunked
from lch_lens.data.distributed import Processes
from lch_lens.data.example import Example, Source
from lch_lens.data.packing import is_empty, pieces_of
from lch_lens.data.rows import RowMaker, Rows
from lch_lens.data.same_rows import gives_again, machine_of
from lch_lens.errors import DataError
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.spans import Span
from lch_lens.store import CentroidStore
from lch_lens.store.matching import rows_of

Kinds = list[Float[Tensor, "row d"]]
"""Centroids, and then the matching activations if they are wanted."""
_MOST_HELD_OUT = 4096
"""Examples."""


class RowSource(Protocol):
    """Rows without BOS, cut by example into a training part and a held-out part."""

    def training(self, cursor: int) -> Iterator[tuple[Rows, int]]:
        """Yield the training rows from a cursor on, a few at a time, each with the cursor that follows them."""

    def held_out(self) -> Iterator[Rows]:
        """Yield the held-out rows."""


@dataclass
class Place:
    """Where the next batch is."""

    epoch: int = 0
    cursor: int = 0
    """The source's, at the start of this buffer."""
    batch: int = 0
    """Within the buffer."""


def _random(*seed: int) -> np.random.Generator:
    return np.random.default_rng(seed)


def _n_held_out(n_examples: int, share: float) -> int:
    if share and n_examples < 2:
        raise DataError("One example can't be both trained on and held out. Pass more, or held_out=0.")
    return min(math.ceil(share * n_examples), n_examples - 1, _MOST_HELD_OUT)


def without_bos(rows: Rows, preprocessor: Preprocessor) -> Rows:
    """Leave out the token that starts and parts texts. Its rows are much alike, and several times longer than the
    rest."""
    bos = bos_of(preprocessor.anatomy.model, preprocessor.known_tokenizer)
    return rows if bos is None else rows.where(rows.token != bos)


def stored_without_bos(store: CentroidStore) -> Bool[Tensor, " row"]:
    """Return which rows aren't BOS. If a store doesn't name that token, it is one with which every text starts."""
    made, is_first = store.metadata, store.positions == 0
    if made["settings"]["tokens"] == "all" and made["model"].get("bos_token_id") is not None:
        return store.token_ids != made["model"]["bos_token_id"]
    firsts = store.token_ids[is_first]
    has_bos = made["settings"]["tokens"] == "all" and len(firsts) > 1 and not is_first.all()
    return ~is_first if has_bos and firsts[0] >= 0 and (firsts == firsts[0]).all() else torch.ones_like(is_first)


class ModelRows:
    """Rows computed as they are needed. The cursor counts examples, which are shuffled if they can be indexed.

    The processes take batches in turn and exchange their rows, so each has the rows that one process would make.
    """

    processes = Processes()

    def __init__(
        self, preprocessor: Preprocessor, maker: RowMaker, source: Source, batch_size: int, held_out: float, seed: int
    ) -> None:
        self.preprocessor, self.maker, self.source, self.batch_size = preprocessor, maker, source, batch_size
        self._order = None
        self.empty: set[int] = set()
        """The places of the empty examples that were met."""
        if source.length is None:  # Every so many of the first examples of a stream.
            self._held = set(range(1, _MOST_HELD_OUT, max(2, round(1 / held_out))) if held_out else ())
        else:
            order, count = _random(seed).permutation(source.length), _n_held_out(source.length, held_out)
            self._held, self._order = set(order[:count].tolist()), None if source.at is None else order

    def _examples(self, cursor: int, *, held: bool) -> Iterator[tuple[int, Example]]:
        if self._order is not None and self.source.at is not None:
            places = range(len(self._held)) if held else range(max(cursor, len(self._held)), len(self._order))
            return ((place, self.source.at(int(self._order[place]))) for place in places)
        each = islice(enumerate(self.source.read()), cursor, max(self._held, default=-1) + 1 if held else None)
        return ((place, example) for place, example in each if (place in self._held) == held)

    def _rows(self, examples: Iterator[tuple[int, Example]]) -> Iterator[tuple[Rows, int]]:
        device = self.preprocessor.anatomy.like.device
        for chunks in chunked(chunked(self._not_empty(examples), self.batch_size), self.processes.world):
            own = chunks[self.processes.rank : self.processes.rank + 1]
            made = self.processes.together(partial(self._made, [example for chunk in own for _, example in chunk]))
            yield from (
                (rows.to(device), chunk[-1][0] + 1)
                for rows, chunk in zip(made, chunks, strict=False)
                if rows is not None
            )

    def _not_empty(self, examples: Iterator[tuple[int, Example]]) -> Iterator[tuple[int, Example]]:
        for place, example in examples:
            if is_empty(example):
                self.empty.add(place)
            else:
                yield place, example

    def _made(self, examples: list[Example]) -> Rows | None:
        if self.maker.tokens == "all":
            examples = [piece for example in examples for piece in pieces_of(example, self.preprocessor)]
        parts = [self.maker(self.preprocessor.batch(batch)) for batch in chunked(examples, self.batch_size)]
        if not parts:
            return None
        rows = parts[0] if len(parts) == 1 else Rows.joined(parts)
        rows = without_bos(rows, self.preprocessor) if self.maker.tokens == "all" else rows
        return rows if self.processes.world == 1 else rows.to("cpu")

    def training(self, cursor: int) -> Iterator[tuple[Rows, int]]:
        return self._rows(self._examples(cursor, held=False))

    def held_out(self) -> Iterator[Rows]:
        return (rows for rows, _ in self._rows(self._examples(0, held=True)))


class Witness:
    """A few numbers for each row of the first examples, by which a change to a hook, a readout or a processor shows."""

    def __init__(self, rows: ModelRows) -> None:
        self._rows, self._anatomy = rows, rows.preprocessor.anatomy

    def _values(self) -> list[Tensor]:
        first = islice(filterfalse(is_empty, self._rows.source.read()), 8)
        pieces = (pieces_of(example, self._rows.preprocessor)[:1] for example in first)
        rows = torch.cat(
            [self._rows.maker(self._rows.preprocessor.batch(each)).centroids[0][-16:].cpu() for each in pieces]
        )
        return [
            rows.double()
            @ torch.arange(4 * rows.shape[1], dtype=torch.float64, device="cpu").square().sin().view(-1, 4)
        ]

    def record(self) -> dict[str, Any]:
        """Return it as JSON holds it."""
        values = [[float(f"{value:.8g}") for value in row] for row in self._values()[0].tolist()]
        return {"machine": machine_of(self._anatomy), "values": values}

    def agrees_with(self, recorded: Mapping[str, Any]) -> bool:
        """Return whether the model still gives what was recorded."""
        old, alike = (
            torch.tensor(recorded["values"], dtype=torch.float64, device="cpu"),
            recorded["machine"] == machine_of(self._anatomy),
        )
        return gives_again([old], self._values, self._anatomy.like.dtype, alike=alike)


class StoreRows:
    """Rows read from a store, in a random order. The cursor counts rows."""

    def __init__(self, store: CentroidStore, span: Span, activations: bool, held_out: float, seed: int) -> None:
        self._arguments = (store, [span], activations)
        n_examples, random = int(store.examples[-1]) + 1, _random(seed)
        held = torch.from_numpy(random.permutation(n_examples)[: _n_held_out(n_examples, held_out)])
        is_held, is_used = torch.isin(store.examples, held), stored_without_bos(store)
        self._training, self._held = (
            torch.from_numpy(random.permutation((is_used & side).nonzero()[:, 0].numpy()))
            for side in (~is_held, is_held)
        )

    def training(self, cursor: int) -> Iterator[tuple[Rows, int]]:
        for rows in rows_of(*self._arguments, self._training[cursor:]):
            cursor += len(rows.example)
            yield rows, cursor

    def held_out(self) -> Iterator[Rows]:
        return rows_of(*self._arguments, self._held)


class RowStream:
    """Endless batches from a source of rows. `place` is that of the next batch."""

    def __init__(
        self, row_source: RowSource, place: Place | None, buffer_size: int, batch_size: int, seed: int
    ) -> None:
        self.row_source, self.buffer_size, self.batch_size, self.seed = row_source, buffer_size, batch_size, seed
        self.place = place or Place()
        self._parts = row_source.training(self.place.cursor)
        self._fill()

    def _fill(self) -> None:
        self.buffer: Kinds = []
        parts, count = [], 0
        for rows, end in self._parts:
            self._end = end
            parts.append([*rows.centroids, *rows.activations])
            if (count := count + len(rows.example)) >= self.buffer_size:
                break
        if not count and not self.place.cursor:
            raise DataError("The data gives no rows to train on. Pass more, or longer, examples.")
        if not count:
            self.place, self._parts = Place(self.place.epoch + 1), self.row_source.training(0)
            self._fill()
            return
        self.buffer = [torch.cat(kind) for kind in zip(*parts, strict=True)]
        self._shuffle()

    def _shuffle(self) -> None:
        order = _random(self.seed, self.place.epoch, self.place.cursor, 1).permutation(len(self.buffer[0]))
        # The last batch is made whole with rows of the first.
        order = np.resize(order, (math.ceil(len(order) / self.batch_size), self.batch_size))
        self._batches = torch.from_numpy(order).to(self.buffer[0].device)

    def __next__(self) -> Kinds:
        if self.place.batch == len(self._batches):
            if not self.place.cursor and len(self.buffer[0]) < self.buffer_size:  # It holds all the data.
                self.place = Place(self.place.epoch + 1)
                self._shuffle()
            else:
                self.place = Place(self.place.epoch, self._end)
                self._fill()
        self.place.batch += 1
        return [rows[self._batches[self.place.batch - 1]] for rows in self.buffer]
