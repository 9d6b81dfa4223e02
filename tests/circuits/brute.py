"""Patching by brute force: one example at a time, on the plain float64 model, with torch's own hooks."""

from contextlib import ExitStack

import torch

from tests import oracle, zoo
from tests.attribution.brute import NEURONS

PROJECTIONS = {
    "gpt2": "c_proj",
    "neox": "dense",
    "bloom": "dense",
    "gptj": "out_proj",
    "opt": "out_proj",
    "falcon": "dense",
    "modernbert": "Wo",
}
COUNTS = {"heads": 2, "neurons": zoo.D_MLP}
BOTH = ["heads", "neurons"]


def constant(baseline, own, seen, is_causal):
    """Return what some units become at each position of a prompt, given their values there and on the reference."""
    first = int(is_causal and baseline != "mean of all tokens")
    mean = torch.cat([values[first:] for values in seen]).mean(dim=0)
    if baseline == "position_mean":
        at = ([values[position] for values in seen if position < len(values)] for position in range(len(own)))
        return torch.stack([sum(values) / len(values) if values else mean for values in at])
    return 0 * own if baseline == "zero" else torch.cat([own[:first], mean.expand(len(own) - first, -1)])


class Brute:
    """A mask is a dict from (kind, layer) to a [position, unit] tensor."""

    def __init__(self, name, prompts, counterfactuals, metric, baseline="counterfactual", kinds=BOTH, reference=None):
        self.model, self.metric, architecture = oracle.model(name), metric, zoo.EVERY[name]
        attention = self.model.get_submodule(f"{architecture.blocks}.0.{architecture.attn[0]}")
        projection = "output.dense" if hasattr(attention, "output") else PROJECTIONS.get(name, "o_proj")
        paths = {"heads": f"{architecture.attn[0]}.{projection}", "neurons": NEURONS.get(name)}
        self.readers = {
            (kind, layer): self.model.get_submodule(f"{architecture.blocks}.{layer}.{paths[kind]}")
            for layer in range(zoo.N_LAYERS)
            for kind in BOTH
            if paths[kind]
        }
        self.keys = [key for key in self.readers if key[0] in kinds]
        self.prompts = prompts
        self.clean = [self.run(prompt, lambda key, a: a)[1] for prompt in prompts]
        if baseline == "counterfactual":
            self.baselines = [self.run(other, lambda key, a: a)[1] for other in counterfactuals]
        else:
            seen = self.clean if reference is None else [self.run(prompt, lambda key, a: a)[1] for prompt in reference]
            is_causal = "CausalLM" in architecture.model or name == "gpt2"
            self.baselines = [
                {key: constant(baseline, own[key], [other[key] for other in seen], is_causal) for key in own}
                for own in self.clean
            ]
        self.length = max(len(own[self.keys[0]]) for own in self.clean)

    def run(self, input, change):
        """Return the logits, and what each layer's units were before `change`."""
        seen = {}

        def hook(key, args):
            seen[key] = (rows := args[0].reshape(-1, args[0].shape[-1])).detach()
            return change(key, rows).reshape(args[0].shape)

        with ExitStack() as stack:
            for key, module in self.readers.items():
                stack.enter_context(module.register_forward_pre_hook(lambda _, args, key=key: hook(key, args)))
            return self.model((input.double() if input.is_floating_point() else input)[None]).logits[0], seen

    def mask(self, value, units=()):
        """Return a mask of `value`, with one less that at some (kind, layer, index, position)."""
        mask = {key: torch.full((self.length, COUNTS[key[0]]), float(value), dtype=torch.float64) for key in self.keys}
        for kind, layer, index, position in units:
            mask[kind, layer][position if isinstance(position, int) else slice(None), index] = 1 - value
        return mask

    def blended(self, example, mask):
        def blend(key, a):
            if key not in mask:
                return a
            b, k = self.baselines[example][key], mask[key][: len(a)]
            return b + k.repeat_interleave(a.shape[1] // k.shape[1], dim=1) * (a - b)

        return blend

    def value(self, example, mask):
        return self.metric(self.run(self.prompts[example], self.blended(example, mask))[0], example)

    def values(self, mask):
        return torch.stack([self.value(example, mask) for example in range(len(self.prompts))]).detach()

    def gradients(self, t):
        """Return [example, position, unit]."""
        rows = []
        for example in range(len(self.prompts)):
            mask = {key: k.requires_grad_() for key, k in self.mask(t).items()}
            rows.append(torch.cat(torch.autograd.grad(self.value(example, mask), list(mask.values())), dim=1))
        return torch.stack(rows)

    def path(self, steps=40):
        return sum(self.gradients((step + 0.5) / steps) for step in range(steps)) / steps

    def report(self, table):
        units = units_in(table)
        whole, empty, kept, removed = map(
            self.values, (self.mask(1), self.mask(0), self.mask(0, units), self.mask(1, units))
        )
        gap = (whole - empty).mean()
        figures = (
            (kept - empty).mean() / gap,
            (kept - whole).abs().mean() / (whole - empty).abs().mean(),
            (whole - removed).mean() / gap,
            (removed - empty).abs().mean() / (whole - empty).abs().mean(),
        )
        return list(map(float, figures))

    def edge(self, source, target):
        """Return each example's effect of a source on a target, or with None on the logits."""
        effects = []
        for example, prompt in enumerate(self.prompts):
            clean, remove = self.clean[example], self.blended(example, self.mask(1, [source]))
            logits, seen = self.run(
                prompt, lambda key, a, clean=clean, remove=remove: remove(key, clean[key]) if key in self.keys else a
            )
            if target is not None:
                here = self.mask(0, [target])

                def patch(key, a, here=here, seen=seen):
                    k = here[key][: len(a)].repeat_interleave(a.shape[1] // COUNTS[key[0]], dim=1) if key in here else 0
                    return a + k * (seen[key] - a)

                logits = self.run(prompt, patch)[0]
            effects.append(self.value(example, {}) - self.metric(logits, example))
        return torch.stack(effects).detach()


def units_in(table):
    return list(table[["kind", "layer", "index", "position"]].astype(object).itertuples(index=False, name=None))


def last(logits):
    return logits if logits.ndim == 1 else logits[-1]


def examples(name, count=3, *, ragged=True, seed=1, shared=()):
    """Return prompts, counterfactuals, and right and wrong answers, as the plain model prefers them.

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
    logits = [
        [last(oracle.model(name)(x[None].double() if name in zoo.VISION else x[None]).logits[0]) for x in side]
        for side in (prompts, others)
    ]
    changes = [own - other for own, other in zip(*logits, strict=True)]
    return prompts, others, [int(change.argmax()) for change in changes], [int(change.argmin()) for change in changes]


def task_and_brute(name, count=3, *, ragged=True, seed=1, shared=(), **options):
    from lch_lens.circuits import Task

    prompts, others, toward, versus = parts = examples(name, count, ragged=ragged, seed=seed, shared=shared)
    return Task(*parts), Brute(name, prompts, others, lambda z, i: last(z)[toward[i]] - last(z)[versus[i]], **options)
