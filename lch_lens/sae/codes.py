"""`Codes`: an SAE's latents on many rows, held sparse, and what can be asked of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy import sparse
from torch import Tensor

from lch_lens.calls import public
from lch_lens.data.distributed import Processes
from lch_lens.data.example import Source
from lch_lens.errors import CentroidError, check_count
from lch_lens.models.pretrained.tokens import token_texts

_VALUES_AT_ONCE = 2**24
"""The most similarities between rows that are held at a time."""
_DENSE_SHARE = 0.1
"""A latent that fires on more than this share of rows is dense."""
_SHOWN_CONTEXT = 12
"""How many tokens `top` shows on each side of the one where a latent fires."""
_DECODING_CONTEXT = 4
"""How many earlier tokens are decoded along with a token, since one character may be split over several."""


@public
@dataclass(frozen=True, eq=False, repr=False)
class Codes:
    """Each latent's value on each row, on the CPU. A row is one token of one example.

    Attributes:
        matrix: The values, `[row, latent]`.
        examples: The index of each row's example in the data.
        positions: Each row's position in its example.
        token_ids: Each row's token id, or -1 if the input wasn't text.
        explained_variance: The share of these rows' variance that the SAE reconstructs.
        labels: Each example's label, if the data has labels.
    """

    matrix: sparse.csr_array
    examples: Int[Tensor, " row"]
    positions: Int[Tensor, " row"]
    token_ids: Int[Tensor, " row"]
    explained_variance: float
    labels: Sequence[Any] | None = None
    _source: Source | None = None
    """The data that was encoded, if it can be read again to show examples."""
    _tokenizer: Any = None
    """The tokenizer that shows token ids as text, if one is known."""
    _description: str = ""
    """The SAE's model and span, for the title of a page."""
    _uncovered: Int[Tensor, "3 token"] | None = None
    """The example, position and id of each token but BOS that the SAE doesn't cover, so that texts are shown whole."""

    def __repr__(self) -> str:
        n_rows, n_latents = self.matrix.shape
        return f"Codes of {n_latents:,} latents on {n_rows:,} rows"

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def dense(self) -> Float[Tensor, "row latent"]:
        """Return the codes as a dense tensor."""
        return torch.from_numpy(self.matrix.toarray())

    @property
    def frequencies(self) -> Float[Tensor, " latent"]:
        """The share of rows on which each latent fires."""
        # A CSR matrix's `indices` has the column, here the latent, of each nonzero entry.
        firing_counts = np.bincount(self.matrix.indices, minlength=self.matrix.shape[1])
        return torch.from_numpy(firing_counts / len(self))

    def report(self) -> dict[str, float]:
        """Return the usual measures of an SAE on these rows.

        They are the number of `rows`, the `explained_variance`, the mean number of latents that fire on a row (`l0`),
        and the numbers of `latents`, of `dead` ones, which never fire here, and of `dense` ones, which fire on more
        than a tenth of the rows.
        """
        frequencies = self.frequencies
        return {
            "rows": len(self),
            "explained_variance": self.explained_variance,
            "l0": self.matrix.nnz / len(self),
            "latents": self.matrix.shape[1],
            "dead": int((frequencies == 0).sum()),
            "dense": int((frequencies > _DENSE_SHARE).sum()),
        }

    def pooled(self) -> Codes:
        """Return codes with one row for each example: the mean of its rows. Their positions and token ids are -1."""
        examples, example_of_row, row_counts = self.examples.unique(return_inverse=True, return_counts=True)
        row_weights = 1 / row_counts[example_of_row]
        averaging_matrix = sparse.csr_array((row_weights.numpy(), (example_of_row.numpy(), np.arange(len(self)))))
        no_token = torch.full_like(examples, -1)
        return replace(
            self,
            matrix=averaging_matrix @ self.matrix,
            examples=examples,
            positions=no_token,
            token_ids=no_token,
            _uncovered=None,
        )

    def neighbours(self, rows: int | Sequence[int] | None = None, n: int = 8, *, progress: bool = True) -> pd.DataFrame:
        """Return the nearest other rows to some rows, by the Jaccard similarity of the sets of latents that fire.

        Args:
            rows: The rows' indices. Defaults to all rows.
            n: How many neighbours each row gets.
            progress: Whether to show a progress bar.

        Returns:
            A table of each `row`, its `neighbour`, that neighbour's `example` and their `jaccard`, nearest first.
        """
        check_count("n", n)
        n_rows = len(self)
        queries = np.arange(n_rows) if rows is None else np.atleast_1d(rows)
        if queries.dtype.kind != "i" or not ((queries >= 0) & (queries < n_rows)).all():
            raise CentroidError(f"rows must be numbers from 0 to {n_rows - 1}.")
        fires = (self.matrix != 0).astype(np.float32)
        fires_by_latent = fires.T.tocsr()
        n_firing = torch.from_numpy(fires.sum(axis=1))

        tables = []
        with Processes().bar(len(queries), "Neighbours", shown=progress, delay=2, unit=" rows") as bar:
            for part in torch.from_numpy(queries).split(max(1, _VALUES_AT_ONCE // n_rows)):
                intersection = torch.from_numpy((fires[part.numpy()] @ fires_by_latent).toarray())
                jaccard = intersection / (n_firing[part, None] + n_firing - intersection).clamp_(min=1)
                jaccard[torch.arange(len(part), device="cpu"), part] = -1  # No row is its own neighbour.
                similarities, nearest = jaccard.topk(min(n, n_rows - 1))
                columns = {
                    "row": part[:, None].expand_as(nearest),
                    "neighbour": nearest,
                    "example": self.examples[nearest],
                    "jaccard": similarities,
                }
                tables.append(pd.DataFrame({name: column.flatten() for name, column in columns.items()}))
                bar.update(len(part))
        return pd.concat(tables, ignore_index=True)

    def top(self, latent: int, n: int = 9) -> pd.DataFrame:
        """Return up to `n` examples on which a latent fires hardest.

        Args:
            latent: The latent's number.
            n: How many examples.

        Returns:
            A table of each `example`, with the `row`, `position` and `value` of its strongest token. For texts it also
            has that `token`, and the `text` around it with the token in «guillemets».
        """
        check_count("n", n)
        table = self._strongest_row_per_example(latent).head(n)
        if not self._is_text:
            return table
        rows = table["row"].tolist()
        return table.assign(token=self._token_texts(rows), text=[self._marked_text(row) for row in rows])

    def _strongest_row_per_example(self, latent: int) -> pd.DataFrame:
        """Return the row where a latent is strongest in each example that it fires on, strongest first.

        A negative value, as an AbsTopK SAE gives, counts by its size.
        """
        values = self._latent_values(latent)
        (rows,) = values.nonzero()
        table = pd.DataFrame(
            {"example": self.examples[rows], "row": rows, "position": self.positions[rows], "value": values[rows]}
        )
        strongest_first = table.sort_values("value", key=abs, ascending=False, kind="stable")
        return strongest_first.drop_duplicates("example").reset_index(drop=True)

    def _latent_values(self, latent: int) -> Float[np.ndarray, " row"]:
        """Return one latent's value on every row, zeros included."""
        n_latents = self.matrix.shape[1]
        if not 0 <= latent < n_latents:
            raise CentroidError(f"This SAE has latents 0 to {n_latents - 1}, not {latent}.")
        return self.matrix[:, [latent]].toarray()[:, 0]

    @property
    def _is_text(self) -> bool:
        """Whether the rows can be shown as text: they are tokens, and a tokenizer is known."""
        return self._tokenizer is not None and bool(self.token_ids[0] >= 0)

    def _rows_around(self, row: int, reach: int) -> list[int]:
        """Return a row and up to `reach` rows on each side of it, in order, without crossing into another example."""
        window = torch.arange(max(0, row - reach), min(len(self), row + reach + 1), device="cpu")
        return window[self.examples[window] == self.examples[row]].tolist()

    def _tokens_between(self, row: int, first: int, last: int) -> dict[int, int]:
        """Return by position the known token ids of a row's example, from position `first` to `last`, in order."""
        origins = [(self.examples, self.positions, self.token_ids)]
        if self._uncovered is not None:
            origins.append((self._uncovered[0], self._uncovered[1], self._uncovered[2]))
        tokens: dict[int, int] = {}
        for examples, positions, token_ids in origins:
            is_between = (examples == self.examples[row]) & (positions >= first) & (positions <= last)
            tokens |= zip(positions[is_between].tolist(), token_ids[is_between].tolist(), strict=True)
        return dict(sorted(tokens.items()))

    def _text_around(self, row: int, reach: int) -> list[tuple[str, int | None]]:
        """Return the texts of a row's token and of up to `reach` on each side, each with its row, if it has one."""
        position = int(self.positions[row])
        tokens = self._tokens_between(row, position - reach - _DECODING_CONTEXT, position + reach)
        texts = token_texts(self._tokenizer, list(tokens.values()))
        row_at = {int(self.positions[other]): other for other in self._rows_around(row, reach)}
        return [
            (text, row_at.get(place)) for place, text in zip(tokens, texts, strict=True) if place >= position - reach
        ]

    def _marked_text(self, row: int) -> str:
        """Return the text around a row's token, with that token in «guillemets»."""
        context = self._text_around(row, _SHOWN_CONTEXT)
        return "".join(f"«{text}»" if other == row else text for text, other in context)

    def _token_texts(self, rows: list[int]) -> list[str]:
        """Return the text of each row's token, or an empty list if the rows can't be shown as text.

        A token may hold only the end of a character, so each is decoded after the tokens that come before it.
        """
        if not self._is_text:
            return []
        texts = []
        for run in self._consecutive_runs(rows):
            context_start = self._rows_around(run[0], _DECODING_CONTEXT)[0]
            token_ids = self.token_ids[context_start : run[-1] + 1].tolist()
            texts += token_texts(self._tokenizer, token_ids)[-len(run) :]
        return texts

    def _consecutive_runs(self, rows: list[int]) -> list[list[int]]:
        """Split row indices into runs of adjacent tokens of one example, so that each run is decoded as one text."""
        runs: list[list[int]] = []
        for row in rows:
            if runs and row == runs[-1][-1] + 1 and self.examples[row] == self.examples[row - 1]:
                runs[-1].append(row)
            else:
                runs.append([row])
        return runs
