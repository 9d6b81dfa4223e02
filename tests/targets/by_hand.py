"""Patching by hand, with a value inside the hand-written pass as the metric."""

import torch

from tests.judge.edits import Hook
from tests.judge.patching import BOTH, KEYS, Patching


class TargetPatching(Patching):
    """`value` turns the tensor at `place` into a number for each token. Only units up to the key `last` are masked."""

    def __init__(self, name, prompts, others, place, value, last, position=-1, kinds=BOTH, **options):
        self.place = place
        self.value_at_tokens = value
        super().__init__(name, prompts, others, lambda values, _: values[position], kinds=kinds, **options)
        self.keys = [key for key in self.keys if KEYS.index(key) <= KEYS.index(last)]

    def run(self, input, change=lambda key, live: live, others=()):
        tensors = []
        _, seen = super().run(input, change, [*others, Hook(self.place, lambda live: tensors.append(live) or live)])
        return self.value_at_tokens(tensors[0]), seen

    def removals(self, units):
        """Return the mean fall of the target when each of some (kind, layer, index, position) is removed alone."""
        whole = self.values(self.mask(1))
        return torch.stack([(whole - self.values(self.mask(1, [unit]))).mean() for unit in units]).tolist()
