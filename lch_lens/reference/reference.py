"""`Reference`: what a model's units do on ordinary data, computed once."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.data.batching import Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.engine.batch import Batch
from lch_lens.engine.reads import SiteTensor
from lch_lens.errors import CentroidError, check_count
from lch_lens.files import Format
from lch_lens.latents.marks import matching_key
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.parts.layer_units import CODED, Units
from lch_lens.models.pretrained.tokens import vocabulary_texts
from lch_lens.patching.means import Means, fit_means
from lch_lens.patching.precision import float32_if_possible
from lch_lens.patching.units.kinds import as_list, given_saes, unit_table, units_of, with_tokens
from lch_lens.patching.units.unit_set import UnitSet
from lch_lens.reference.reference_data import Description, reference_batches
from lch_lens.reference.sampled_texts import own_text
from lch_lens.reference.stored_means import StoredMeans
from lch_lens.reference.top_examples import BEFORE, Extremes, NeuronRecord

_FORMAT = Format("reference", 2, "Reference.save")
_NO_SAES = (
    "This reference doesn't know these SAEs, or they have changed since it was made. Make it with "
    "Reference.of(model, data, saes=...)."
)


@public
@dataclass(frozen=True, repr=False, eq=False)
class Reference:
    """The means of a model's tokens, heads and neurons over some data, with each neuron's usual range and top examples.

    Make one with `Reference.of`, and pass it as `reference=` to `trace`, `effects` or `find`.

    Attributes:
        description: What the data was.
    """

    description: str
    _means: StoredMeans
    _ranges: Mapping[str, Tensor]
    _extremes: Mapping[str, Extremes]
    _vocabulary: Mapping[int, str]

    def __post_init__(self) -> None:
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
        **options: Any,
    ) -> Reference:
        """Run a model once over some data. A causal model's first token is left out.

        Args:
            model: The model.
            data: Texts, images, tensors, a dataset, the `Path` of a file, or a task. Left out: 64 texts of 32 tokens
                that the model writes itself.
            saes: SAEs whose latents are to have means and examples too.
            units: Kinds of unit that are to have means too, besides the heads and neurons, such as "experts".
            seed: For the model's own texts.
            **options: `batch_size`, `processor`, `prepend_bos` and the model's own arguments.

        Example:
            >>> reference = lch.circuits.Reference.of(model, Path("statements.csv"))
            >>> reference.examples(6, 0)
        """
        check_count("seed", seed, least=0)
        anatomy, size, processor = anatomy_of(model), options.pop("batch_size", None), options.pop("processor", None)
        preprocessor, is_own = Preprocessor(anatomy, processor, None, options), data is None
        preprocessor.find_tokenizer()
        data, size = (list(own_text(preprocessor, seed)), size or 16) if is_own else (data, size)
        batches = iter(reference_batches(preprocessor, data, size, Processes()))
        coded = units_of(anatomy, saes, None, False).groups if given_saes(saes) else ()
        table, count = with_tokens(anatomy, first := next(batches), [*_model_groups(anatomy, units), *coded]), 0
        records = {
            key: NeuronRecord(int(anatomy.is_causal)) for key in table.keys if key.startswith(("neurons", "latents"))
        }

        def record(batch: Batch, found: Mapping[str, SiteTensor]) -> None:
            for key, own in records.items():
                own.add(replace(batch, first=count), found[key])

        def counted() -> Any:
            nonlocal count
            for batch in (each for part in ([first], batches) for each in part):
                yield batch
                count += len(batch)

        with float32_if_possible(anatomy, first):
            means = fit_means(table, counted(), Processes(), by_position=False, also=record)
        extremes = {key: Extremes(*(part.cpu() for part in own.extremes or ())) for key, own in records.items()}
        ids = sorted({token for own in extremes.values() for token in own.tokens.unique().tolist()} - {-1})
        return cls(
            f"a sample of the model's own text (seed {seed})" if is_own else f"{count:,} example" + "s" * (count > 1),
            StoredMeans.of(means, table, preprocessor.kwargs),
            {key: own.usual_range for key, own in records.items()},
            extremes,
            dict(zip(ids, vocabulary_texts(preprocessor.known_tokenizer, ids), strict=True)),
        )

    def __repr__(self) -> str:
        return f"Reference of {self._means.model}, over {self.description}"

    def _key(self, layer: int, neuron: int) -> str:
        if (key := f"neurons.{layer}") not in self._ranges or not 0 <= neuron < self._ranges[key].shape[1]:
            raise CentroidError(f"{self._means.model} has no neuron {layer}.{neuron}. Count both from 0.")
        return key

    def usual_range(self, layer: int, neuron: int) -> tuple[float, float]:
        """Return a neuron's mean less and plus two standard deviations, within its lowest and highest values.

        Args:
            layer: Its layer.
            neuron: Its number.
        """
        low, high = self._ranges[self._key(layer, neuron)][:, neuron].tolist()
        return low, high

    def examples(self, layer: int, neuron: int, *, lowest: bool = False) -> pd.DataFrame:
        """Return the four examples in which a neuron is highest: the `example`, `position` and `value`, and for texts
        the `token` with the text `before` and `after` it.

        Args:
            layer: Its layer.
            neuron: Its number.
            lowest: Take those in which it is lowest. A gated neuron can mean something there too.
        """
        return self._examples(self._key(layer, neuron), neuron, lowest=lowest)

    def _examples(self, key: str, neuron: int, *, lowest: bool) -> pd.DataFrame:
        extremes, rows = self._extremes[key], []
        for value, place, window in zip(*(part[int(lowest), neuron].tolist() for part in extremes), strict=True):
            texts = [self._vocabulary.get(token, "") for token in window]
            around = "".join(texts[:BEFORE]), texts[BEFORE], "".join(texts[BEFORE + 1 :])
            rows += [(*place, -value if lowest else value, *around)] * (
                value > (0 if key.startswith("latents") else -torch.inf)
            )
        return pd.DataFrame(rows, columns=["example", "position", "value", "before", "token", "after"])

    def _described(self, table: pd.DataFrame, keys: Iterable[str]) -> pd.DataFrame:
        """Return the range and the examples of a table's neurons and latents, on the side where each one's activation
        is. The `keys` of its units tell which SAEs those are."""
        rows = []
        for unit, row in table[table["kind"].isin(["neurons", "latents"])].iterrows():
            if row["kind"] == "neurons":
                key = self._key(row["layer"], row["index"])
            else:
                key = self._latents_key(f"latents.{row['layer']}.{row.get('site')}.", keys)
            low, high = self._ranges[key][:, row["index"]].tolist()
            is_low = bool(row.get("activation", 0) < row.get("baseline", 0) and -low > high / 2)
            examples = self._examples(key, row["index"], lowest=is_low).to_dict("records")
            rows.append((unit, low, high, is_low, examples))
        return pd.DataFrame(rows, columns=["unit", "low", "high", "lowest", "examples"])

    def _latents_key(self, start: str, keys: Iterable[str]) -> str:
        """Return its own key for the latents whose key among some others has this start."""
        key = next((key for key in keys if key.startswith(start)), None)
        if key is None or (match := matching_key(key, self._ranges)) is None:
            raise CentroidError(_NO_SAES)
        return match

    def _means_for(self, units: UnitSet, kwargs: Mapping[str, Any]) -> StoredMeans:
        """Return those of some units, unless their model is another."""
        stored_kinds = {key.partition(".")[0] for key in self._means.means.overall}
        if not set(units.kinds) <= {"tokens", "heads", "neurons", *CODED, *stored_kinds}:
            raise CentroidError(
                "A Reference has the means of heads and neurons, and of any kinds that Reference.of was given as "
                "units=. For other units, pass its data itself."
            )
        if any(group.coding and matching_key(group.key, self._means.means.overall) is None for group in units.groups):
            raise CentroidError(_NO_SAES)
        return self._means.for_units(units, kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as a safetensors file. That holds short pieces of the data.

        Args:
            path: The file to write.
        """
        tensors, about = self._means.saved()
        tensors |= {f"range/{key}": own for key, own in self._ranges.items()}
        tensors |= {
            f"{name}/{key}": part for key, own in self._extremes.items() for name, part in own._asdict().items()
        }
        _FORMAT.save(path, tensors, {"description": self.description, "means": about, "vocabulary": self._vocabulary})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Reference:
        """Read what `save` wrote.

        Args:
            path: The file to read.
        """
        tensors, fields = _FORMAT.load(path)
        ranges = {name.removeprefix("range/"): own for name, own in tensors.items() if name.startswith("range/")}
        extremes = {key: Extremes(*(tensors[f"{name}/{key}"] for name in Extremes._fields)) for key in ranges}
        vocabulary = {int(token): text for token, text in fields["vocabulary"].items()}
        return cls(fields["description"], StoredMeans.loaded(tensors, fields["means"]), ranges, extremes, vocabulary)


def _model_groups(anatomy: Anatomy, further_kinds: str | Sequence[str]) -> list[Units]:
    """Return all the heads and neurons that can be found, and then the units of some further kinds."""
    groups = {group.key: group for group in anatomy.every_unit()}
    for kind in as_list(further_kinds):  # One at a time, since kinds that overlap can each have their means.
        for group in unit_table(anatomy, [kind], layers=None, by_position=False).groups:
            groups.setdefault(group.key, group)
    return list(groups.values())


def means_in(reference: Any, units: UnitSet, kwargs: Mapping[str, Any]) -> Means | None:
    """Return the means of some units, if a reference has been computed already."""
    return reference._means_for(units, kwargs).means if isinstance(reference, Reference) else None
