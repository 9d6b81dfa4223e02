"""The rows of an ordinary SAELens SAE or transcoder, which reads a model's activations at a hook."""

from __future__ import annotations

import torch
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.data.batching import Preprocessor
from lch_lens.data.rows import RowMaker, Rows, Tokens
from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import run
from lch_lens.engine.reads import Activation
from lch_lens.latents.splice import Splice
from lch_lens.spans import Span


class HookRowMaker:
    """Does a `RowMaker`'s job for an SAE that only SAELens's own metadata describes.

    Its rows have no centroids, and two activations: what the SAE reads, and what it should predict. Those differ only
    for a transcoder.
    """

    def __init__(self, splice: Splice, preprocessor: Preprocessor, tokens: Tokens) -> None:
        self.tokens = tokens
        self._metadata = splice.sae.cfg.metadata
        self._sites = (splice.input, splice.written.site)
        self._preprocessor = preprocessor
        self._token_chooser = RowMaker(preprocessor.anatomy, Span(), tokens)
        """Used only to turn `tokens` into positions, so its span doesn't matter."""

    def __call__(self, batch: Batch) -> Rows:
        """Run a batch, and return the SAE's input and target at each chosen token that isn't padding."""
        reads = run(self._preprocessor.anatomy, batch, {site: Activation(site) for site in self._sites})
        sae_input, layout = reads[self._sites[0]]
        is_real = (layout.token_numbers(sae_input) > 0)[..., 0].reshape(len(sae_input), -1)
        chosen_mask = layout.mask(sae_input, self._token_chooser.positions(batch), "pos")
        is_chosen = is_real if chosen_mask is None else chosen_mask[..., 0]
        example, position = is_chosen.to(batch.input.device).nonzero(as_tuple=True)
        token = batch.input[example, position] if batch.is_text else torch.full_like(position, -1)
        self._warn_if_longer_than_trained(n_positions=is_real.shape[1])

        activations: list[Tensor] = []
        for site in self._sites:
            by_token = reads[site].tensor.to(example.device).reshape(*is_real.shape, -1)
            activations.append(by_token[example, position])
        return Rows([], activations, batch.first + example, position, token)

    def _warn_if_longer_than_trained(self, n_positions: int) -> None:
        """Warn if a batch has positions beyond those that the SAE was trained on, where it may fit badly."""
        context_size = self._metadata.context_size
        if context_size and n_positions > context_size:
            warn(f"This SAE was trained on contexts of {context_size} tokens, and these texts are longer.")
