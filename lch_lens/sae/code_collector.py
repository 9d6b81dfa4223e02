"""Encoding rows batch by batch into `Codes`, without keeping the rows themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from sae_lens import SAE
from scipy import sparse
from torch import Tensor

from lch_lens.data.example import Source
from lch_lens.data.rows import Rows
from lch_lens.engine.modes import to_float64
from lch_lens.errors import CentroidError
from lch_lens.latents.output_decoder import output_decoder
from lch_lens.latents.splice import Splice
from lch_lens.sae.codes import Codes

_VALUES_AT_ONCE = 2**24
"""The most latent values that are held dense at a time."""
_NEGLIGIBLE_VARIANCE = 1e-12
"""Rows whose variance is below this share of their mean square differ only by rounding."""


class CodeCollector:
    """Encodes rows as they come. It keeps only their sparse codes, and the sums that give the explained variance.

    Args:
        sae: The SAE or transcoder, in its form for inference.
        splice: For an SAE of a model's hook, its place in that model. The rows are then encoded as they would be when
            the SAE is spliced in, which centres them if the SAE was trained on centred weights.
        description: The SAE's model and span, for the title of a page.
        decodes_to_output: For an SAE of centroids, use its decoder to the MLP's output. Those are then the targets.
    """

    def __init__(
        self, sae: SAE, splice: Splice | None = None, description: str = "", *, decodes_to_output: bool = False
    ) -> None:
        self._sae = sae
        self._output_decoder = output_decoder(sae) if decodes_to_output else None
        self._splice = splice
        self._description = description
        self._code_blocks: list[sparse.csr_array] = []
        self._row_origins: list[Int[Tensor, "3 row"]] = []
        """Each row's example, position and token id."""
        self._uncovered: list[Int[Tensor, "3 token"]] = []
        """The same, of the tokens that get no row."""
        self._sums: Float[Tensor, "3 d_out"] | None = None
        """Over all rows so far: the sums of the targets, of their squares, and of the squared errors."""

    @torch.no_grad()
    def add(
        self, inputs: Float[Tensor, "row d_in"], rows: Rows, targets: Float[Tensor, "row d_out"] | None = None
    ) -> None:
        """Encode a batch, keep its sparse codes, and count its reconstruction error toward the explained variance.

        Args:
            inputs: What the SAE reads.
            rows: Says which example, position and token each input came from.
            targets: What a transcoder should predict. Defaults to the inputs.
        """
        config = self._sae.cfg
        if inputs.shape[1] != config.d_in:
            raise CentroidError(
                f"This SAE takes rows of {config.d_in} values, and these have {inputs.shape[1]}. "
                "Pass the model, and inputs of the size, that it was trained on."
            )
        if targets is None:
            targets = inputs
        self._row_origins.append(torch.stack([rows.example, rows.position, rows.token]).cpu())
        block_size = max(1, _VALUES_AT_ONCE // config.d_sae)
        for input_block, target_block in zip(inputs.split(block_size), targets.split(block_size), strict=True):
            codes, reconstruction = self._encode_and_decode(input_block.to(self._sae.W_dec))
            self._add_to_sums(reconstruction, target_block.to(self._sae.W_dec))
            nonzero = codes.to_dense().float().to_sparse().cpu()
            entries = (nonzero.values().numpy(), nonzero.indices().numpy())
            self._code_blocks.append(sparse.csr_array(entries, codes.shape))

    def add_uncovered(self, rows: Rows) -> None:
        """Keep the tokens of some rows that the SAE doesn't cover, so that the texts around them can be shown."""
        self._uncovered.append(torch.stack([rows.example, rows.position, rows.token]).cpu())

    def _encode_and_decode(
        self, inputs: Float[Tensor, "row d_in"]
    ) -> tuple[Float[Tensor, "row latent"], Float[Tensor, "row d_out"]]:
        """Return the codes of some inputs, and the SAE's reconstruction from those codes."""
        splice = self._splice
        if splice is None:
            codes = self._sae.encode(inputs)
            if self._output_decoder is None:
                return codes, self._sae.decode(codes)
            weight, bias = self._output_decoder
            return codes, codes.to_dense() @ weight + bias
        encoded = splice.encode(inputs)
        reconstruction = splice.decode(encoded)
        if splice.read.is_centred and splice.read is splice.written:
            # The splice adds each row's mean back. The SAE never saw that mean, so it gets no credit for it.
            reconstruction = reconstruction - inputs.mean(dim=-1, keepdim=True)
        return encoded.codes, reconstruction

    def _add_to_sums(self, reconstruction: Float[Tensor, "row d_out"], targets: Float[Tensor, "row d_out"]) -> None:
        """Add some rows to the running sums from which the explained variance is computed."""
        if self._splice is not None and self._splice.written.is_centred:
            targets = targets - targets.mean(dim=-1, keepdim=True)
        errors = to_float64(reconstruction - targets)
        targets = to_float64(targets)
        sums = torch.stack([targets.sum(dim=0), targets.square().sum(dim=0), errors.square().sum(dim=0)])
        self._sums = sums if self._sums is None else self._sums + sums

    def _explained_variance(self, n_rows: int) -> float:
        """Return the share of the targets' variance that the SAE reconstructs, or NaN if the targets don't vary."""
        assert self._sums is not None
        target_sum, target_squares, squared_errors = self._sums
        if not squared_errors.isfinite().all():
            raise CentroidError("This SAE's output isn't finite. Check its weights and its dtype.")
        squared_deviations = float((target_squares - target_sum.square() / n_rows).sum())
        if squared_deviations > _NEGLIGIBLE_VARIANCE * float(target_squares.sum()):
            return 1 - float(squared_errors.sum()) / squared_deviations
        return float("nan")

    def to_codes(
        self, labels: Sequence[Any] | None = None, source: Source | None = None, tokenizer: Any = None
    ) -> Codes:
        """Return the codes of every row that was added. With the `source` and `tokenizer`, they can show examples."""
        examples, positions, token_ids = torch.cat(self._row_origins, dim=1)
        if len(examples) == 0:
            raise CentroidError(
                "The input has no token but BOS or others that the SAE doesn't cover. Pass a longer one."
            )
        explained_variance = self._explained_variance(len(examples))
        matrix = sparse.vstack(self._code_blocks, format="csr")
        uncovered = torch.cat(self._uncovered, dim=1) if self._uncovered else None
        return Codes(
            matrix,
            examples,
            positions,
            token_ids,
            explained_variance,
            labels,
            source,
            tokenizer,
            self._description,
            uncovered,
        )
