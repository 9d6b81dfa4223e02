"""The scores of `lch.sae.evaluate`, by window, for many dictionaries that share their unedited and ablated passes."""

from functools import cached_property, partial

import torch

from benchmarks.circuits.dictionaries.prose_rows import cached, read_mlps
from benchmarks.circuits.dictionaries.topk_dictionaries import explained_variance, reconstruct

_WINDOWS_PER_PASS = 4


class SplicedScores:
    """Scores dictionaries on some windows of unseen text. Only the tokens that they cover are replaced and scored."""

    def __init__(self, model, windows):
        self._model = model
        self._windows = windows.to(model.cfg.device)

    @cached_property
    def _tensors(self):
        return read_mlps(self._model, self._windows)

    @cached_property
    @torch.no_grad()
    def _unedited(self):
        """The model's log-probabilities, for each batch of windows."""
        return [self._model(batch).float().log_softmax(dim=-1) for batch in self._windows.split(_WINDOWS_PER_PASS)]

    def of(self, mlp, kind, rate, seed):
        """Return a dictionary's explained variance, L0 and dead share, and each window's sums of KL and of losses."""
        folder = mlp.folder / f"scores-on-{len(self._windows)}"
        with_mean = cached(folder / "mean.pt", partial(self._score_mean, mlp))
        scores = cached(folder / f"{kind}-{rate}-{seed}.pt", lambda: self._score(mlp, kind, mlp.get(kind, rate, seed)))
        return scores | {"added loss, mean": with_mean["added loss"], "KL, mean": with_mean["KL"]}

    def _covered_rows(self, mlp):
        """Return which tokens are covered, and the MLP's rows there."""
        is_covered = mlp.is_covered(self._tensors[mlp.layer, "outputs"])
        is_covered[:, 0] = False
        rows = {name: tensor[is_covered] for (layer, name), tensor in self._tensors.items() if layer == mlp.layer}
        return is_covered, rows

    def _score_mean(self, mlp):
        is_covered, rows = self._covered_rows(mlp)
        return self._damage(mlp.layer, is_covered, rows["outputs"].mean(dim=0))

    def _score(self, mlp, kind, sae):
        is_covered, rows = self._covered_rows(mlp)
        codes, estimates = reconstruct(sae, kind, rows)
        return self._damage(mlp.layer, is_covered, estimates) | {
            "explained variance": explained_variance(estimates, rows["outputs"]),
            "L0": float(codes.count_nonzero() / len(codes)),
            "dead": float((codes == 0).all(dim=0).float().mean()),
        }

    @torch.no_grad()
    def _damage(self, layer, is_covered, estimates):
        """Return each window's count of covered tokens, and its KL and added loss with the MLP's outputs replaced."""
        outputs = self._tensors[layer, "outputs"].clone()
        outputs[is_covered] = estimates.to(outputs)
        batches = zip(self._windows.split(_WINDOWS_PER_PASS), outputs.split(_WINDOWS_PER_PASS), strict=True)
        divergences = []
        added_losses = []
        for (tokens, replacement), unedited in zip(batches, self._unedited, strict=True):
            hook = (f"blocks.{layer}.mlp.hook_out", lambda _, hook, replacement=replacement: replacement)
            logits = self._model.run_with_hooks(tokens, fwd_hooks=[hook])
            for window, before, after in zip(tokens, unedited, logits, strict=True):
                log_ratios = before - after.float().log_softmax(dim=-1)
                divergences.append(torch.linalg.vecdot(before.exp(), log_ratios))
                added_losses.append(log_ratios[:-1].gather(1, window[1:, None])[:, 0])
        return {
            "tokens": is_covered.sum(dim=1).cpu(),
            "KL": (torch.stack(divergences) * is_covered).sum(dim=1).cpu(),
            "added loss": (torch.stack(added_losses) * is_covered[:, :-1]).sum(dim=1).cpu(),
        }
