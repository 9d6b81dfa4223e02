"""Activation patching by hand: a task's examples, one at a time, through the hand-written pass."""

import torch

from tests import zoo
from tests.judge.edits import POINT_OF_KIND, Edges, Hook, blend
from tests.judge.forward import Pass, constant_baseline
from tests.judge.transformer import N_HEADS, transformer

COUNTS = {"residual": 1, "heads": N_HEADS, "neurons": zoo.D_MLP, "mlps": 1}
"""How many units of each kind a layer has, in the order of a block."""
BOTH = ["heads", "neurons"]
KEYS = [(kind, layer) for layer in range(zoo.N_LAYERS) for kind in COUNTS]


class Patching:
    """A mask is a dict from (kind, layer) to a [position, unit] tensor."""

    def __init__(
        self, name, prompts, counterfactuals, metric, baseline="counterfactual", kinds=BOTH, reference=None, hooks=()
    ):
        self.hooks = hooks
        self.model = transformer(name)
        self.metric = metric
        self.prompts = prompts
        self.keys = [key for key in KEYS if key[0] in kinds]
        self.clean = [self.run(prompt)[1] for prompt in prompts]
        if baseline == "counterfactual":
            self.baselines = [self.run(other)[1] for other in counterfactuals]
        else:
            seen = self.clean if reference is None else [self.run(prompt)[1] for prompt in reference]
            self.baselines = [
                {key: self._constant(baseline, live[key], [other[key] for other in seen]) for key in live}
                for live in self.clean
            ]
        self.length = max(len(live[self.keys[0]]) for live in self.clean)

    def _constant(self, baseline, live, reference):
        if baseline == "mean of all tokens":  # As the first circuits' files have it.
            return constant_baseline("mean", live, reference, skips_first=False)
        return constant_baseline(baseline, live, reference, skips_first=self.model.design.is_causal)

    def run(self, input, change=lambda key, live: live, others=()):
        """Return the logits, and what each layer's units were before `change`. `others` are more edits."""
        seen = {}

        def hook(key):
            def changed(live):
                seen[key] = live.detach()
                return change(key, live)

            return Hook((POINT_OF_KIND[key[0]], key[1]), changed)

        return Pass(self.model, input, [*self.hooks, *map(hook, self.keys), *others]).logits, seen

    def mask(self, value, units=()):
        """Return a mask of `value`, with one less that at some (kind, layer, index, position)."""
        mask = {key: torch.full((self.length, COUNTS[key[0]]), float(value), dtype=torch.float64) for key in self.keys}
        for kind, layer, index, position in units:
            mask[kind, layer][position if isinstance(position, int) else slice(None), index] = 1 - value
        return mask

    def blended(self, example, mask, baselines=None):
        """Return the `change` that puts one example under a mask."""
        baselines = self.baselines[example] if baselines is None else baselines

        def change(key, live):
            if key not in mask:
                return live
            keep = mask[key][: len(live)].repeat_interleave(live.shape[1] // COUNTS[key[0]], dim=1)
            return blend(live, keep, baselines[key])

        return change

    def value(self, example, mask):
        return self.metric(self.run(self.prompts[example], self.blended(example, mask))[0], example)

    @torch.no_grad()
    def values(self, mask):
        return torch.stack([self.value(example, mask) for example in range(len(self.prompts))])

    def gradients(self, kept):
        """Return [example, position, unit], with so much of every unit kept."""
        rows = []
        for example in range(len(self.prompts)):
            mask = {key: keep.requires_grad_() for key, keep in self.mask(kept).items()}
            rows.append(torch.cat(torch.autograd.grad(self.value(example, mask), list(mask.values())), dim=1))
        return torch.stack(rows)

    def path(self, steps=40):
        return sum(self.gradients((step + 0.5) / steps) for step in range(steps)) / steps

    def report(self, table):
        """Return a circuit's faithfulness, error, knockout and remainder."""
        units = units_in(table)
        whole, empty = self.values(self.mask(1)), self.values(self.mask(0))
        kept, removed = self.values(self.mask(0, units)), self.values(self.mask(1, units))
        gaps = whole - empty
        figures = (
            (kept - empty).mean() / gaps.mean(),
            (kept - whole).abs().mean() / gaps.abs().mean(),
            (whole - removed).mean() / gaps.mean(),
            (removed - empty).abs().mean() / gaps.abs().mean(),
        )
        return list(map(float, figures))

    @torch.no_grad()
    def edge(self, source, target):
        """Return each example's effect of a source on a target, or with None on the logits."""
        effects = []
        for example, prompt in enumerate(self.prompts):
            clean, remove = self.clean[example], self.blended(example, self.mask(1, [source]))

            def held(key, live, clean=clean, remove=remove):
                return remove(key, clean[key]) if key in self.keys else live

            logits, moved = self.run(prompt, held)
            if target is not None:
                logits = self.run(prompt, self.blended(example, self.mask(1, [target]), moved))[0]
            effects.append(self.value(example, {}) - self.metric(logits, example))
        return torch.stack(effects)


def under_edges(name, input, keep, baseline):
    """Return the last logits under a number for each edge. `baseline` has the sources' values, by place."""
    baseline = {place: values.detach() for place, values in baseline.items()}
    return last(Pass(transformer(name), input, [Edges(keep, baseline)]).logits)


def units_in(table):
    return list(table[["kind", "layer", "index", "position"]].astype(object).itertuples(index=False, name=None))


def last(logits):
    return logits if logits.ndim == 1 else logits[-1]


@torch.no_grad()
def examples(name, count=3, *, ragged=True, seed=1, shared=()):
    """Return prompts, counterfactuals, and right and wrong answers, as the model prefers them.

    Each counterfactual begins with as many of its prompt's tokens as `shared` lists.
    """
    if name in zoo.VISION:
        prompts, others = (list(zoo.noise(count, 3, 8, 8, seed=seed + side)) for side in (0, 1))
    else:
        prompts, others = (
            [row[: 5 - ragged * (i % 3)] for i, row in enumerate(zoo.tokens(count, seed=seed + side))]
            for side in (0, 1)
        )
    for i, length in enumerate(shared):
        others[i] = torch.cat([prompts[i][:length], others[i][length:]])
    changes = [
        last(Pass(transformer(name), prompt).logits) - last(Pass(transformer(name), other).logits)
        for prompt, other in zip(prompts, others, strict=True)
    ]
    return prompts, others, [int(change.argmax()) for change in changes], [int(change.argmin()) for change in changes]
