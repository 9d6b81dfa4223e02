"""An SAE's codes for many rows, held sparse, and what can be asked of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy import sparse
from torch import Tensor

from lch_lens.calls import public
from lch_lens.data.example import Source
from lch_lens.data.rows import Rows
from lch_lens.engine.modes import widened
from lch_lens.errors import CentroidError, check_count
from lch_lens.latents.splice import Splice
from lch_lens.models.pretrained.tokens import token_texts

_VALUES_AT_ONCE = 2**24
_DENSE = 0.1
"""A latent that fires on more than this share of rows is dense."""


@public
@dataclass(frozen=True, eq=False)
class Codes:
    """Each latent's value on each row, on the CPU.

    Attributes:
        matrix: `[row, latent]`.
        explained_variance: One less the SAE's squared error over that of these rows' own mean.
        labels: Each example's, if the data has them.
    """

    matrix: sparse.csr_array
    examples: Int[Tensor, " row"]
    positions: Int[Tensor, " row"]
    token_ids: Int[Tensor, " row"]
    explained_variance: float
    labels: Sequence[Any] | None = field(default=None, repr=False)
    _source: Source | None = field(default=None, repr=False)
    _tokenizer: Any = field(default=None, repr=False)
    _about: str = field(default="", repr=False)
    """What the SAE is of."""

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def dense(self) -> Float[Tensor, "row latent"]:
        """Return the codes as a tensor."""
        return torch.from_numpy(self.matrix.toarray())

    @property
    def frequencies(self) -> Float[Tensor, " latent"]:
        """The share of rows on which each latent fires."""
        return torch.from_numpy(np.bincount(self.matrix.indices, minlength=self.matrix.shape[1]) / len(self))

    def report(self) -> dict[str, float]:
        """Return the rows, the explained variance, the mean number of latents that fire (L0), and the numbers of dead
        latents, which never fire here, and of dense ones, which fire on more than a tenth of the rows."""
        dead, dense = int((self.frequencies == 0).sum()), int((self.frequencies > _DENSE).sum())
        quality = {"explained_variance": self.explained_variance, "l0": self.matrix.nnz / len(self)}
        return {"rows": len(self), **quality, "latents": self.matrix.shape[1], "dead": dead, "dense": dense}

    def pooled(self) -> Codes:
        """Return one row for each example: the mean of its rows."""
        examples, owners, counts = self.examples.unique(return_inverse=True, return_counts=True)
        means = sparse.csr_array(((1 / counts[owners]).numpy(), (owners.numpy(), np.arange(len(self)))))
        none = torch.full_like(examples, -1)
        return replace(self, matrix=means @ self.matrix, examples=examples, positions=none, token_ids=none)

    def neighbours(self, rows: int | Sequence[int] | None = None, n: int = 8) -> pd.DataFrame:
        """Return each of the `rows`' `n` nearest other rows, by the Jaccard similarity of the latents that fire.

        Args:
            rows: The rows' numbers. Left out: all.
            n: How many neighbours each gets.
        """
        check_count("n", n)
        queries = np.arange(len(self)) if rows is None else np.atleast_1d(rows)
        if queries.dtype.kind != "i" or not ((queries >= 0) & (queries < len(self))).all():
            raise CentroidError(f"rows must be numbers from 0 to {len(self) - 1}.")
        fired = (self.matrix != 0).astype(np.float32)
        sizes, by_latent, tables = torch.from_numpy(fired.sum(axis=1)), fired.T.tocsr(), []
        for part in torch.from_numpy(queries).split(max(1, _VALUES_AT_ONCE // len(self))):
            shared = torch.from_numpy((fired[part.numpy()] @ by_latent).toarray())
            jaccard = shared / (sizes[part, None] + sizes - shared).clamp_(min=1)
            jaccard[torch.arange(len(part), device="cpu"), part] = -1
            best, nearest = jaccard.topk(min(n, len(self) - 1))
            columns = {"row": part[:, None].expand_as(best), "neighbour": nearest, "example": self.examples[nearest]}
            tables.append(pd.DataFrame({name: c.flatten() for name, c in (columns | {"jaccard": best}).items()}))
        return pd.concat(tables, ignore_index=True)

    def top(self, latent: int, n: int = 9) -> pd.DataFrame:
        """Return the `n` examples on which a latent fires hardest, each with its row, position and value. For texts,
        also the `token`, and the `text` around it with the token in «guillemets».

        Args:
            latent: The latent's number.
            n: How many examples.
        """
        check_count("n", n)
        table = self._ranked(latent).head(n)
        if not self._is_text:
            return table
        marked = (
            "".join(f"«{text}»" if each == row else text for each, text in zip(near, self._texts(near), strict=True))
            for row in table["row"]
            for near in [self._near(row, 12)]
        )
        return table.assign(token=self._texts(table["row"].tolist()), text=list(marked))

    def _ranked(self, latent: int) -> pd.DataFrame:
        """Return each example's highest row, highest first. A negative value counts by its size."""
        values = self._column(latent)
        (rows,) = values.nonzero()
        table = {"example": self.examples[rows], "row": rows, "position": self.positions[rows], "value": values[rows]}
        ranked = pd.DataFrame(table).sort_values("value", key=abs, ascending=False, kind="stable")
        return ranked.drop_duplicates("example").reset_index(drop=True)

    @property
    def _is_text(self) -> bool:
        return self._tokenizer is not None and bool(self.token_ids[0] >= 0)

    def _near(self, row: int, reach: int) -> list[int]:
        """Return the rows of the same example around a row."""
        near = torch.arange(max(0, row - reach), min(len(self), row + reach + 1), device="cpu")
        return near[self.examples[near] == self.examples[row]].tolist()

    def _texts(self, rows: list[int]) -> list[str]:
        """Return the rows' tokens as text, if they are text."""
        return self._in_context(rows) if self._is_text and rows else []

    def _in_context(self, rows: list[int]) -> list[str]:
        """Decode each run of rows after the few before it, in which a character may begin."""
        texts = []
        for _, run in groupby(enumerate(rows), lambda item: (item[1] - item[0], int(self.examples[item[1]]))):
            own = [row for _, row in run]
            ids = self.token_ids[self._near(own[0], 4)[0] : own[-1] + 1].tolist()
            texts += token_texts(self._tokenizer, ids)[-len(own) :]
        return texts

    def _column(self, latent: int) -> np.ndarray:
        if not 0 <= latent < self.matrix.shape[1]:
            raise CentroidError(f"This SAE has latents 0 to {self.matrix.shape[1] - 1}, not {latent}.")
        return self.matrix[:, [latent]].toarray()[:, 0]


class Coder:
    """Encodes rows a few at a time, and keeps only the codes and a few sums."""

    def __init__(self, sae: Any, splice: Splice | None = None, about: str = "") -> None:
        """The `splice` is for an SAE that SAELens's own metadata describes."""
        self.sae, self._splice, self._about = sae, splice, about
        self._codes: list[sparse.csr_array] = []
        self._places: list[Tensor] = []
        self._sums: Any = 0

    @torch.no_grad()
    def add(
        self, tensor: Float[Tensor, "row d_in"], rows: Rows, targets: Float[Tensor, "row d_out"] | None = None
    ) -> None:
        """Encode one kind of the rows. The `targets` are what a transcoder is to predict."""
        if tensor.shape[1] != self.sae.cfg.d_in:
            raise CentroidError(
                f"This SAE takes rows of {self.sae.cfg.d_in} values, and these have {tensor.shape[1]}. "
                "Pass the model, and inputs of the size, that it was trained on."
            )
        self._places.append(torch.stack([rows.example, rows.position, rows.token]).cpu())
        size = max(1, _VALUES_AT_ONCE // self.sae.cfg.d_sae)
        for part, target in zip(tensor.split(size), (tensor if targets is None else targets).split(size), strict=True):
            x = target.to(self.sae.W_dec)
            codes, decoded = self._coded(part.to(x))
            x = x - x.mean(dim=-1, keepdim=True) if self._splice and self._splice.written.is_centred else x
            error, x = widened(decoded - x), widened(x)
            self._sums += torch.stack([x.sum(dim=0), x.square().sum(dim=0), error.square().sum(dim=0)])
            entries = codes.to_dense().float().to_sparse().cpu()
            self._codes.append(sparse.csr_array((entries.values().numpy(), entries.indices().numpy()), codes.shape))

    def _coded(self, x: Float[Tensor, "row d_in"]) -> tuple[Tensor, Tensor]:
        if self._splice is None:
            return (codes := self.sae.encode(x)), self.sae.decode(codes)
        decoded = self._splice.decode(found := self._splice.encode(x))
        is_shifted = self._splice.read.is_centred and self._splice.read is self._splice.written
        return found.codes, decoded - x.mean(dim=-1, keepdim=True) * is_shifted

    def codes(self, labels: Sequence[Any] | None = None, source: Source | None = None, tokenizer: Any = None) -> Codes:
        """Return all that was added. The source and the tokenizer are for showing examples."""
        places = torch.cat(self._places, dim=1)
        if not places.shape[1]:
            raise CentroidError("The input has no token but BOS, which isn't encoded. Pass a longer one.")
        total, squares, errors = self._sums
        if not errors.isfinite().all():
            raise CentroidError("This SAE's output isn't finite. Check its weights and its dtype.")
        spread = float((squares - total.square() / places.shape[1]).sum())
        explained = 1 - float(errors.sum()) / spread if spread > 1e-12 * float(squares.sum()) else float("nan")
        examples, positions, tokens = places
        matrix = sparse.vstack(self._codes, format="csr")
        return Codes(matrix, examples, positions, tokens, explained, labels, source, tokenizer, self._about)
