"""`compare`: the same probe on centroids and on activations."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.data.example import Source
from lch_lens.data.rows import RowMaker, Rows, Tokens
from lch_lens.data.sources import open_data
from lch_lens.engine.centroids.readout import Readout
from lch_lens.engine.positions import EndPos
from lch_lens.errors import CentroidError, DataError, check_choice
from lch_lens.models import anatomy_of
from lch_lens.models.pretrained.preprocessing import has_class_token
from lch_lens.probes.estimators import MassMeanProbe, as_array, logistic_probe, metrics, quadratic_probe
from lch_lens.probes.labels import Classes
from lch_lens.spans import Span
from lch_lens.store import CentroidStore
from lch_lens.store.matching import as_store, labels_of, require_made_as, rows_of

_PROBES = {
    "mass-mean": MassMeanProbe,
    "covariance": lambda: MassMeanProbe(covariance=True),
    "logistic": logistic_probe,
    "quadratic": quadratic_probe,
}
_KINDS = ("centroids", "activations")


@public
def compare(
    model: nn.Module,
    train: Any,
    tests: Any,
    layers: int | Iterable[int] | None = None,
    *,
    spans: Span | Sequence[Span] | None = None,
    probe: Any = "mass-mean",
    centre_each: bool = False,
    tokens: Tokens | None = None,
    readout: Readout = None,
    end_pos: EndPos = None,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> pd.DataFrame:
    """Fit a probe on one labelled set and test it on others, on each span's centroids and on its outputs.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        train: Labelled data, a store with activations, or a pair `(inputs, labels)`.
        tests: One such set, several by name, or a list of files.
        layers: The MLPs to probe. Left out: all, unless `spans` names others.
        spans: Any other spans, in place of `layers`.
        probe: "mass-mean", "covariance", "logistic", "quadratic", or an estimator with a `decision_function`.
        centre_each: Subtract each set's own mean from it. That looks at the test set, and suits only balanced ones.
        tokens: Whose mean stands for an example. Left out: "last" in a causal model, else "cls" or "all".
        readout: The `v` of `Jᵀv`: a tensor that broadcasts to the span's end, or a function from that end to one number
            for each example. Left out: all ones.
        end_pos: The end positions that are summed, or "own" for each position's own. Left out: all but padding.
        batch_size: Examples in a forward pass. Left out: 16.
        processor: The tokenizer or image processor, if not the model's own.
        max_tokens: Cut texts to this length. Left out: a text beyond the model's context is refused.
        progress: Whether to show a progress bar.
        **model_kwargs: `prepend_bos`, and other arguments of the model's forward pass.

    Returns:
        A row for each span, kind and test set, with the `metrics`.

    Example:
        >>> table = lch.probes.compare(model, "statements.csv", ["other-statements.csv"], layers=[4, 8])
    """
    if isinstance(probe, str):
        check_choice("probe", probe, tuple(_PROBES))
        probe = _PROBES[probe]()
    elif not hasattr(probe, "decision_function"):
        raise CentroidError(f"probe must be one of {list(_PROBES)}, or an estimator with a decision_function.")
    if layers is not None and spans is not None:
        raise CentroidError("layers= (--layers) and spans= (--span) each say what to probe. Choose one.")
    anatomy, sets = anatomy_of(model), [_Set.of("train", train), *(_Set.of(*named) for named in by_name(tests).items())]
    classes = Classes.of(sets[0].labels, "the training set")
    truths = [classes.codes(each.labels, f"the set {each.name!r}") for each in sets]

    stores = [each.data for each in sets if isinstance(each.data, CentroidStore)]
    if layers is not None:
        spans = [Span.mlp(layer) for layer in (layers if isinstance(layers, Iterable) else [layers])]
    elif spans is None:
        spans = stores[0].spans if stores else anatomy.mlp_spans()
    usual: Tokens = "cls" if has_class_token(model) else "last" if anatomy.is_causal else "all"
    tokens = tokens or (stores[0].metadata["settings"]["tokens"] if stores else usual)
    maker = RowMaker(anatomy, spans, tokens, readout, end_pos, activations=True)
    for store in stores:
        require_made_as(store, model, {"tokens": tokens, "readout": readout, "end_pos": end_pos}, exactly=True)
    preprocessor, table, fitted = Preprocessor(anatomy, processor, max_tokens, model_kwargs), [], []
    keys = [(span, kind) for kind in _KINDS for span in maker.spans]
    with Processes().bar(sum(map(len, truths)), "Probe", shown=progress, delay=2) as bar:
        for each, truth in zip(sets, truths, strict=True):
            features = _means(each.rows(maker, preprocessor, batch_size), len(truth), bar)
            for index, ((span, kind), tensor) in enumerate(zip(keys, features, strict=True)):
                x = as_array(tensor)
                x = x - x.mean(axis=0) if centre_each else x
                if each is sets[0]:
                    fitted.append(clone(probe).fit(x, truth))
                    continue
                described = {"span": repr(span), "kind": kind, "test": each.name, "n": len(truth)}
                layer = span._layers[0] if span._kind else None
                table.append({"layer": layer, **described, **metrics(fitted[index].decision_function(x), truth)})
    return pd.DataFrame(table)


def by_name(tests: Any) -> Mapping[str, Any]:
    """Return test sets with their names: a file's is its stem."""
    if isinstance(tests, Mapping) and tests:
        return tests
    listed = tests if isinstance(tests, list) else [tests]
    if not (listed and all(isinstance(item, str | os.PathLike) for item in listed)):
        return {"test": tests}
    stems = [Path(item).stem for item in listed]
    return dict(zip(stems if len(set(stems)) == len(stems) else map(str, listed), listed, strict=True))


@dataclass(frozen=True)
class _Set:
    name: str
    data: Source | CentroidStore
    labels: list[Any]

    @classmethod
    def of(cls, name: str, data: Any) -> _Set:
        """Read the labels, so that a fault in them is met before the model runs."""
        if (store := as_store(data)) is not None:
            return cls(name, store, labels_of(store))
        labels = None
        if isinstance(data, tuple) and len(data) == 2 and all(_is_column(part) for part in data):
            data, labels = data[0], np.asarray(as_array(data[1]), dtype=object).tolist()
        source = open_data(data)
        if source.once:
            raise DataError(f"The set {name!r} is read twice, and an iterator can be read once. Pass a list.")
        own = [example.label for example in source.read()]
        if labels is not None and len(labels) != len(own):
            raise DataError(f"The set {name!r} has {len(own)} inputs and {len(labels)} labels. Give one for each.")
        return cls(name, source, own if labels is None else labels)

    def rows(self, maker: RowMaker, preprocessor: Preprocessor, batch_size: int | None) -> Iterator[Rows]:
        if isinstance(self.data, CentroidStore):
            return rows_of(self.data, maker.spans, activations=True)
        return map(maker, Batches(preprocessor, self.data, batch_size))


def _is_column(part: Any) -> bool:
    return isinstance(part, Sized) and not isinstance(part, str | tuple | Mapping)


def _means(each: Iterator[Rows], n_examples: int, bar: Any) -> list[Tensor]:
    """Return each example's mean row: of every span's centroids, and then of every span's activations."""
    sums: list[Tensor] = []
    counts = torch.zeros(n_examples, device="cpu")
    for rows in each:
        tensors, owners = [*rows.centroids, *rows.activations], rows.example.cpu()
        sums = sums or [torch.zeros(n_examples, tensor.shape[1], device="cpu") for tensor in tensors]
        for total, tensor in zip(sums, tensors, strict=True):
            total.index_add_(0, owners, tensor.to(total))
        bar.update(int((counts[owners.unique()] == 0).sum()))
        counts.index_add_(0, owners, torch.ones(len(owners), device="cpu"))
    return [total.div_(counts[:, None]) for total in sums]
