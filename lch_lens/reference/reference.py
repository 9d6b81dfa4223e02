"""`Reference`: what a model's units do on ordinary data, computed once."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor, nn
from tqdm.auto import tqdm

from lch_lens.calls import public
from lch_lens.data.batching import Preprocessor
from lch_lens.data.distributed import SECONDS_BEFORE_BAR, Processes
from lch_lens.engine.batch import Batch
from lch_lens.engine.flow.model_heads import mixer_heads
from lch_lens.engine.reads import SiteTensor
from lch_lens.errors import CentroidError, check_count
from lch_lens.files import Format
from lch_lens.latents.marks import matching_key
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.parts.layer_units import SAE_KINDS, Units
from lch_lens.models.pretrained.tokens import vocabulary_texts
from lch_lens.patching.means import Means, fit_means
from lch_lens.patching.precision import float32_if_possible
from lch_lens.patching.units.unit_choice import as_list, given_saes, unit_table, units_of, with_tokens
from lch_lens.patching.units.unit_set import UnitSet
from lch_lens.reference.reference_data import DEFAULT_BATCH_SIZE, Description, reference_batches
from lch_lens.reference.sampled_texts import sample_texts
from lch_lens.reference.stored_means import StoredMeans
from lch_lens.reference.top_examples import NO_TOKEN, TOKENS_BEFORE, Extremes, NeuronRecord

_FORMAT = Format("reference", 2, "Reference.save")
_SAMPLED_TEXTS_BATCH_SIZE = 16
"""The model's own texts are short, so their batches can be larger than those of other data."""
_UNKNOWN_SAES = (
    "This reference doesn't know these SAEs, or they have changed since it was made. Make it with "
    "Reference.of(model, data, saes=...)."
)


@public
@dataclass(frozen=True, repr=False, eq=False)
class Reference:
    """The means of a model's tokens, heads and neurons over some data, with each neuron's usual range and top examples.

    Make one with `Reference.of`, and pass it as `reference=` to `trace`, `effects` or `find`.

    Attributes:
        description: What the data was, in words.
    """

    description: str
    _means: StoredMeans
    _ranges: Mapping[str, Float[Tensor, "2 neuron"]]
    """The low and high ends of each neuron's usual range, by the key of its group of units, such as "neurons.6"."""
    _extremes: Mapping[str, Extremes]
    """Each neuron's top examples, by the same keys."""
    _vocabulary: Mapping[int, str]
    """The text of each token in those examples, so that they can be shown without the tokenizer."""
    _n_tokens: int | None = None
    """How many tokens the top examples were chosen from. None if an older file doesn't say."""

    def __post_init__(self) -> None:
        """Mark the description, so that it is refused if it is passed as `reference=` by mistake."""
        object.__setattr__(self, "description", Description(self.description))

    @classmethod
    def of(
        cls,
        model: nn.Module,
        data: Any = None,
        *,
        saes: nn.Module | Sequence[nn.Module] = (),
        units: str | Sequence[str] = (),
        seed: int = 0,
        batch_size: int | None = None,
        processor: Any = None,
        progress: bool = True,
        **model_kwargs: Any,
    ) -> Reference:
        """Run a model once over some data, and record what its units do. A causal model's first token is left out.

        Args:
            model: The model.
            data: Texts, images, tensors, a dataset, the `Path` of a file, or a task. Defaults to 64 texts of 32 tokens
                that the model writes itself.
            saes: SAEs whose latents are to have means and examples too.
            units: Kinds of unit that are to have means too, besides the heads and neurons, such as "experts".
            seed: The seed for the texts that the model writes.
            batch_size: How many examples go in one pass. Defaults to up to 4, or 16 for the model's own texts, and to
                fewer if the texts are long or the SAEs have many latents.
            processor: The tokenizer or image processor. Defaults to the model's.
            progress: Whether to show a progress bar, once the call has taken two seconds.
            **model_kwargs: `prepend_bos`, `template_options`, and the arguments of the model's forward pass.

        Returns:
            The reference.

        Example:
            >>> reference = lch.circuits.Reference.of(model, Path("statements.csv"))
            >>> reference.examples(6, 0)
        """
        check_count("seed", seed, least=0)
        anatomy = anatomy_of(model)
        if given_saes(saes):
            from lch_lens.latents.dictionary import for_inference, with_training_bos  # SAELens takes seconds to import.

            model_kwargs = with_training_bos(for_inference(given_saes(saes)[0]), anatomy, model_kwargs)
        preprocessor = Preprocessor(anatomy, processor, None, model_kwargs)
        preprocessor.find_tokenizer()  # The top examples are stored as text, also if the data is tokens.
        is_sampled = data is None
        if is_sampled:
            data = list(sample_texts(preprocessor, seed))
        default_size = _SAMPLED_TEXTS_BATCH_SIZE if is_sampled else DEFAULT_BATCH_SIZE
        this_process = Processes()
        batches, splitter = reference_batches(preprocessor, data, batch_size, this_process, default_size)
        sae_groups = units_of(anatomy, saes, None, False).groups if given_saes(saes) else ()
        first_batch = next(batches)
        first_example = first_batch.part(slice(0, 1))
        table = with_tokens(anatomy, first_example, [*_model_groups(anatomy, units), *sae_groups])

        with (
            this_process.bar(None, "Reference", shown=progress, delay=SECONDS_BEFORE_BAR) as bar,
            float32_if_possible(anatomy, first_example),
        ):
            recorder = _Recorder(table, bar)
            all_batches = chain([first_batch], batches)
            means = fit_means(table, all_batches, splitter, this_process, by_position=False, also=recorder.add)

        if is_sampled:
            description = f"a sample of the model's own text (seed {seed})"
        else:
            description = "1 example" if recorder.n_examples == 1 else f"{recorder.n_examples:,} examples"
        stored_means = StoredMeans.of(means, table, preprocessor.kwargs)
        ranges = {key: record.usual_range for key, record in recorder.records.items()}
        extremes = {key: record.extremes for key, record in recorder.records.items()}
        vocabulary = _vocabulary_of(extremes.values(), preprocessor)
        n_tokens = max((record.n_values for record in recorder.records.values()), default=None)
        return cls(description, stored_means, ranges, extremes, vocabulary, n_tokens)

    def __repr__(self) -> str:
        return f"Reference of {self._means.model}, over {self.description}"

    def usual_range(self, layer: int, neuron: int) -> tuple[float, float]:
        """Return a neuron's mean less and plus two standard deviations, within its lowest and highest values.

        Args:
            layer: The neuron's layer.
            neuron: The neuron's index in that layer.
        """
        low, high = self._ranges[self._neurons_key(layer, neuron)][:, neuron].tolist()
        return low, high

    def examples(self, layer: int, neuron: int, *, lowest: bool = False) -> pd.DataFrame:
        """Return the examples, up to four, in which a neuron is highest.

        Args:
            layer: The neuron's layer.
            neuron: The neuron's index in that layer.
            lowest: Take the examples in which it is lowest. A gated neuron can mean something there too.

        Returns:
            A row for each: the `example`, `position` and `value`, and for texts the `token` with the text `before` and
            `after` it.
        """
        return self._top_examples(self._neurons_key(layer, neuron), neuron, lowest=lowest)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the reference as a safetensors file. The file holds short pieces of the data.

        Args:
            path: The file to write.
        """
        tensors, means_fields = self._means.to_file_contents()
        for key, ranges in self._ranges.items():
            tensors[f"range/{key}"] = ranges
        for key, extremes in self._extremes.items():
            for field, tensor in extremes._asdict().items():
                tensors[f"{field}/{key}"] = tensor
        fields = {
            "description": self.description,
            "means": means_fields,
            "vocabulary": self._vocabulary,
            "n_tokens": self._n_tokens,
        }
        _FORMAT.save(path, tensors, fields)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Reference:
        """Read a reference that `save` wrote.

        Args:
            path: The file to read.
        """
        tensors, fields = _FORMAT.load(path)
        keys = [name.removeprefix("range/") for name in tensors if name.startswith("range/")]
        ranges = {key: tensors[f"range/{key}"] for key in keys}
        extremes = {}
        for key in keys:
            extremes[key] = Extremes(*(tensors[f"{field}/{key}"] for field in Extremes._fields))
        vocabulary = {int(token): text for token, text in fields["vocabulary"].items()}  # JSON's keys are texts.
        return cls(
            fields["description"],
            StoredMeans.from_file_contents(tensors, fields["means"]),
            ranges,
            extremes,
            vocabulary,
            fields.get("n_tokens"),
        )

    def _neurons_key(self, layer: int, neuron: int) -> str:
        """Return the key under which a layer's neurons are recorded, and refuse a neuron that the model lacks."""
        key = f"neurons.{layer}"
        if key not in self._ranges or not 0 <= neuron < self._ranges[key].shape[1]:
            raise CentroidError(f"{self._means.model} has no neuron {layer}.{neuron}. Count both from 0.")
        return key

    def _latents_key(self, layer: int, site: str | None, unit_keys: Iterable[str]) -> str:
        """Return the key under which the latents of the SAE at a layer and site are recorded.

        `unit_keys` are the keys of a circuit's or a graph's units. They hold the fingerprint of the SAE that it has at
        that site, so that another SAE's examples are never shown for it.
        """
        prefix = f"latents.{layer}.{site}."
        unit_key = next((key for key in unit_keys if key.startswith(prefix)), None)
        recorded_key = None if unit_key is None else matching_key(unit_key, self._ranges)
        if recorded_key is None:
            raise CentroidError(_UNKNOWN_SAES)
        return recorded_key

    def _top_examples(self, key: str, index: int, *, lowest: bool) -> pd.DataFrame:
        """Return the examples where a neuron or latent is highest, or lowest, with the text around each peak.

        `key` names its group, such as "neurons.6", and `index` is its place there.
        """
        extremes = self._extremes[key]
        side = int(lowest)
        peaks = extremes.values[side, index].tolist()
        places = extremes.places[side, index].tolist()
        contexts = extremes.tokens[side, index].tolist()
        # A latent at zero isn't firing. For a neuron, only the empty places are left out.
        floor = 0 if key.startswith("latents") else -math.inf
        rows = []
        for peak, (example, position), context in zip(peaks, places, contexts, strict=True):
            if peak > floor:
                texts = [self._vocabulary.get(token, "") for token in context]
                before = "".join(texts[:TOKENS_BEFORE])
                after = "".join(texts[TOKENS_BEFORE + 1 :])
                value = -peak if lowest else peak
                rows.append((example, position, value, before, texts[TOKENS_BEFORE], after))
        return pd.DataFrame(rows, columns=["example", "position", "value", "before", "token", "after"])

    def _ranges_and_examples(self, table: pd.DataFrame, keys: Iterable[str]) -> pd.DataFrame:
        """Return the usual range and the top examples of each neuron and latent in a table, for a page to show.

        Args:
            table: The units of a circuit or a graph. Rows of other kinds are skipped.
            keys: The keys of its groups of units, which tell which SAEs its latents belong to.

        Returns:
            The `unit` (its row in the table), `low`, `high`, `examples`, and whether those are its `lowest`. They are
            if the unit is below its baseline and its range reaches well below zero, as a gated neuron's can.
        """
        rows = []
        for unit, row in table[table["kind"].isin(["neurons", "latents"])].iterrows():
            if row["kind"] == "neurons":
                key = self._neurons_key(row["layer"], row["index"])
            else:
                key = self._latents_key(row["layer"], row.get("site"), keys)
            low, high = self._ranges[key][:, row["index"]].tolist()
            is_below_baseline = row.get("activation", 0) < row.get("baseline", 0)
            has_negative_side = -low > high / 2
            shows_lowest = bool(is_below_baseline and has_negative_side)
            examples = self._top_examples(key, row["index"], lowest=shows_lowest).to_dict("records")
            rows.append((unit, low, high, shows_lowest, examples))
        return pd.DataFrame(rows, columns=["unit", "low", "high", "lowest", "examples"])

    def _means_for(self, units: UnitSet, kwargs: Mapping[str, Any]) -> StoredMeans:
        """Return the means of these units. Refuse kinds or SAEs that weren't recorded, and any other model.

        `kwargs` are the arguments of the model's forward pass.
        """
        recorded = self._means.means.overall
        recorded_kinds = {key.partition(".")[0] for key in recorded}
        if not set(units.kinds) <= {"tokens", "heads", "neurons", *SAE_KINDS, *recorded_kinds}:
            raise CentroidError(
                "A Reference has the means of heads and neurons, and of any kinds that Reference.of was given as "
                "units=. For other units, pass its data itself."
            )
        if any(group.coding and matching_key(group.key, recorded) is None for group in units.groups):
            raise CentroidError(_UNKNOWN_SAES)
        return self._means.for_units(units, kwargs)


class _Recorder:
    """Follows the pass that takes the means: it counts the examples, and keeps a record of each group of neurons."""

    def __init__(self, units: UnitSet, bar: tqdm) -> None:
        """Start a record of usual ranges and top examples for each group of neurons or latents, for `Reference.of`."""
        first_position = 1 if units.anatomy.is_causal else 0
        keys = [key for key in units.keys if key.startswith(("neurons", "latents"))]
        self.records = {key: NeuronRecord(first_position) for key in keys}
        self.n_examples = 0
        self._bar = bar

    def add(self, batch: Batch, activations: Mapping[str, SiteTensor]) -> None:
        """Update the neurons' ranges and top examples, and the progress bar, from a batch that is run for the means."""
        # Copies are updated, so that a batch which runs out of memory halfway has changed no record.
        records = {key: copy.copy(record) for key, record in self.records.items()}
        for key, record in records.items():
            record.add(batch, activations[key], first_example=self.n_examples)
        self.records = records
        self.n_examples += len(batch)
        self._bar.update(len(batch))


def _model_groups(anatomy: Anatomy, further_kinds: str | Sequence[str]) -> list[Units]:
    """Return the groups whose means a reference takes: all heads and neurons, and the kinds in the user's `units=`."""
    groups = {group.key: group for group in [*anatomy.every_unit(), *mixer_heads(anatomy)]}
    for kind in as_list(further_kinds):  # One at a time, since kinds that overlap can each have their means.
        if kind == "neurons":  # Those are all there, and a model that is only mixers has none.
            continue
        for group in unit_table(anatomy, [kind], layers=None, by_position=False).groups:
            groups.setdefault(group.key, group)
    return list(groups.values())


def _vocabulary_of(extremes: Iterable[Extremes], preprocessor: Preprocessor) -> dict[int, str]:
    """Return the text of every token in the neurons' top examples, so that they can be shown without a tokenizer."""
    used = {token for layer in extremes for token in layer.tokens.unique().tolist()}
    tokens = sorted(used - {NO_TOKEN})
    if not tokens:  # Images have none, and their processor is no tokenizer.
        return {}
    return dict(zip(tokens, vocabulary_texts(preprocessor.known_tokenizer, tokens), strict=True))


def precomputed_means(reference: Any, units: UnitSet, kwargs: Mapping[str, Any]) -> Means | None:
    """Return the units' means if the user's `reference=` is a `Reference`, or None if it is data yet to be run."""
    if not isinstance(reference, Reference):
        return None
    return reference._means_for(units, kwargs).means
