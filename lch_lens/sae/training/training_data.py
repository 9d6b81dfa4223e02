"""What `train_sae` needs to know of its data, whether the rows come from a model or from a store."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import filterfalse
from typing import Any

from torch import Tensor

from lch_lens.data.batching import Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.data.example import Source
from lch_lens.data.packing import is_empty, pack_documents, split_document
from lch_lens.data.rows import RowMaker
from lch_lens.engine.centroids.readout import describe_readout
from lch_lens.engine.positions import to_json_value
from lch_lens.errors import DataError
from lch_lens.identity.behaviour import find_input_changed_by_hooks
from lch_lens.identity.model_entries import are_of_one_model, model_entry, why_not_resumable
from lch_lens.latents.coverage import Coverage
from lch_lens.latents.metadata import RowMetadata
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.sae.training.row_sources import ModelRows, RowSource, StoreRows
from lch_lens.sae.training.sinks import choose_coverage
from lch_lens.sae.training.witness import Witness
from lch_lens.spans import Span
from lch_lens.store import CentroidStore


class TrainingData(ABC):
    """A run's rows, and the records by which a later call tells whether it has the same ones."""

    rows: RowSource
    record: RowMetadata
    """What the rows are: their span, readout, tokens and model. It goes into the SAE's metadata."""
    model_entry: Mapping[str, Any]
    """The name and identity of the model that gives the rows."""
    data_digest: object
    """A JSON value that changes with the data, and is cheap to have. It is the setting "data"."""
    sample_input: Tensor | None
    """An input of the kind that the model takes, without a batch axis, if one is known."""
    witness: Witness | None = None
    """Reveals changed hooks. Only rows that come from a model have one."""

    @abstractmethod
    def examples_digest(self) -> object:
        """Return a JSON value by which a resumed run notices changed data that the quicker `data_digest` misses."""

    @abstractmethod
    def first_token(self) -> int | None:
        """Return the first text's first token, or None if unknown. It shows whether the SAE is trained with BOS."""

    @abstractmethod
    def rows_with_mlp_outputs(self) -> RowSource | None:
        """Return the training rows with the MLP's outputs added, to fit a decoder on, or None if there are none."""

    @abstractmethod
    def bos(self) -> int | None:
        """Return the id of BOS, or None if the model has none or it is unknown."""

    @abstractmethod
    def _rows_to_find_sinks_in(self) -> RowSource:
        """Return the rows, with the span's outputs if those can be had."""

    def new_coverage(self, training_tokens: int) -> Coverage:
        """Return which tokens a new SAE of this data is to cover, judging by the first training rows."""
        source = copy.copy(self._rows_to_find_sinks_in())
        source.coverage = Coverage()
        batches = (chunk.rows for chunk in source.training(0))
        is_searched = self.record.tokens == "all" and self.first_token() is not None
        return choose_coverage(batches, self.record.tokens, self.bos(), training_tokens if is_searched else 1)

    def coverage_before_version_3(self) -> Coverage:
        """Return which tokens a run covered if its checkpoint doesn't say: all but BOS."""
        bos = self.bos()
        return Coverage(excluded_tokens=(bos,) if bos is not None and self.record.tokens == "all" else ())

    @abstractmethod
    def share_passes(self, processes: Processes) -> None:
        """Have a job's processes share the forward passes that make the rows."""

    @abstractmethod
    def count_empty_examples(self) -> int:
        """Return how many empty examples have been skipped so far, for the warning at the end of the run."""

    def model_difference(self, recorded_entry: Mapping[str, Any]) -> str | None:
        """Return a clause that says how this model differs from the one that a run recorded, or None if it doesn't."""
        if are_of_one_model(recorded_entry, self.model_entry):
            return None
        return "it has other weights, adapters or hooks"


class DataFromStore(TrainingData):
    """Training data that was extracted earlier. `span` may be None if the store has only one, or has a default."""

    rows: StoreRows

    def __init__(
        self, store: CentroidStore, span: Span | None, held_out: float, seed: int, *, activations: bool
    ) -> None:
        self._store = store
        self._settings = store.metadata["settings"]
        self.model_entry = store._manifest.model
        self.record = RowMetadata(
            span=store.spans[store._span_index(span)],
            kind="centroids",
            readout=self._settings["readout"],
            end_pos=self._settings["end_pos"],
            tokens=self._settings["tokens"],
            model=self.model_entry,
        )
        is_text = store.token_ids[0] >= 0
        self.sample_input = store.token_ids if is_text else None
        self.rows = StoreRows(store, self.record.span, held_out, seed, activations=activations)
        self.data_digest = store._examples_digest

    def examples_digest(self) -> object:
        """Return the store's settings and sampled centroid, so that no run resumes on other rows of the same data."""
        return [self._settings, self._store._manifest.sample]

    def first_token(self) -> int | None:
        """Return the first row's token, to tell if texts start with BOS. None unless the store has all their tokens."""
        if self.sample_input is None or self.record.tokens != "all":
            return None
        return int(self.sample_input[0])

    def rows_with_mlp_outputs(self) -> RowSource | None:
        """Return the rows with the MLP's outputs, to fit a decoder on. None for other spans, or if none were stored."""
        if not self._settings["activations"] or self.record.span._kind != "mlp":
            return None
        return self.rows.with_activations()

    def bos(self) -> int | None:
        """Return the id of BOS, if the store records it."""
        return self.model_entry.get("bos_token_id")

    def _rows_to_find_sinks_in(self) -> RowSource:
        """Return the rows, with the outputs of an MLP or a block if they were stored."""
        has_outputs = self._settings["activations"] and self.record.span._kind is not None
        return self.rows.with_activations() if has_outputs else self.rows

    def share_passes(self, processes: Processes) -> None:
        """Do nothing: no model is run, and every process reads the store for itself."""

    def count_empty_examples(self) -> int:
        """Return 0, since a store holds no empty example."""
        return 0


class DataFromModel(TrainingData):
    """Training data whose rows are computed during the run.

    Args:
        preprocessor: Turns examples into batches.
        maker: Turns a batch into rows of one span.
        documents: The user's examples, before any packing.
        pack: The length of the contexts that the texts are packed into, or None.
        batch_size: Examples in a forward pass, if the user chose that.
        held_out: The share of examples to hold out.
        seed: Decides the examples' order, and which are held out.
    """

    rows: ModelRows
    sample_input: Tensor

    def __init__(
        self,
        preprocessor: Preprocessor,
        maker: RowMaker,
        documents: Source,
        pack: int | None,
        batch_size: int | None,
        held_out: float,
        seed: int,
    ) -> None:
        self._anatomy = preprocessor.anatomy
        self._documents = documents
        source = documents if pack is None else pack_documents(documents, preprocessor, pack)
        if source.is_single_use:
            raise DataError(
                "Training reads the data again, and an iterator can be read once. Pass a list or a dataset."
            )
        first_example = next(filterfalse(is_empty, source.read()), None)
        if first_example is None:
            raise DataError("The data is empty. Pass at least one text, image or example.")
        first_batch = preprocessor.batch(split_document(first_example, preprocessor)[:1])
        self.sample_input = first_batch.input[0]
        self.model_entry = model_entry(
            self._anatomy, self.sample_input, find_input_changed_by_hooks(self._anatomy, first_batch)
        )
        self.record = RowMetadata(
            span=maker.spans[0],
            kind="centroids",
            readout=describe_readout(maker.readout),
            end_pos=to_json_value(maker.end_pos),
            tokens=maker.tokens,
            model=self.model_entry,
        )
        self.rows = ModelRows(preprocessor, maker, source, batch_size, held_out, seed)
        self.witness = Witness(self.rows)
        self.data_digest = [source.length, source.quick_digest()]

    def examples_digest(self) -> object:
        """Return the number of documents and a hash of their contents, so that no run is resumed on other data."""
        return [self._documents.length, self._documents.fingerprint()]

    def first_token(self) -> int | None:
        """Return the first example's first token, to tell if texts start with BOS. None if the input isn't tokens."""
        is_tokens = self.sample_input.ndim == 1 and not self.sample_input.is_floating_point()
        return int(self.sample_input[0]) if is_tokens else None

    def rows_with_mlp_outputs(self) -> RowSource | None:
        """Return the rows with the MLP's outputs, to fit a decoder on. None for other spans or a readout function."""
        mlp = self._anatomy.locate(self.record.span).mlp
        if mlp is None or mlp.hidden is None or callable(self.rows.maker.readout):
            return None
        return self.rows.with_activations()

    def bos(self) -> int | None:
        """Return the id of BOS, or None if the model has none."""
        return bos_of(self._anatomy.model, self.rows.preprocessor.known_tokenizer)

    def _rows_to_find_sinks_in(self) -> RowSource:
        """Return the rows, with the outputs of an MLP or a block. Another span's needn't have a row for each token."""
        has_outputs = self.record.span._kind is not None and self.first_token() is not None
        return self.rows.with_activations() if has_outputs else self.rows

    def share_passes(self, processes: Processes) -> None:
        """Have the processes run the batches in turn, and exchange the rows."""
        self.rows.processes = processes

    def count_empty_examples(self) -> int:
        """Return how many different empty examples were skipped, for the warning at the end of the run."""
        return len(self.rows.empty_examples)

    def model_difference(self, recorded_entry: Mapping[str, Any]) -> str | None:
        """Return a clause that says why this model can't resume a run, or None. Older runs recorded no identity."""
        if "identity" in recorded_entry:
            return why_not_resumable(recorded_entry, self._anatomy)
        return super().model_difference(recorded_entry)
