"""The methods that are compared, each with the settings that it may choose from. They see only the fitting prompts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import AutoTokenizer

from benchmarks.circuits.behaviours.behaviour_sets import Behaviour, Prompt, Subject
from lch_lens import circuits
from lch_lens.models import anatomy_of

FITTED = "fitted neurons"
DIRECTION = "difference of means"
METHODS = (FITTED, "top neurons", "top heads", DIRECTION, "random neurons")

_CONTINUATION_LENGTH = 12
_METRICS = ("logit_diff", "prob_diff")
_MOST_UNITS = 50
"""The size of a circuit that `find` gives by default."""
_LAYERS_TUNED = 2
_N_DONORS = 8


class Strengths(NamedTuple):
    """The points of a curve: numbers of units, or factors."""

    reported: Sequence[float]
    tuning: Sequence[float] = ()
    """The few by which a setting is chosen."""


_NEURON_COUNTS = Strengths((2, 5, 15, 50), (5, 15))
_HEAD_COUNTS = Strengths((2, 6, 16), (6, 16))
_SHARES_PROJECTED_OUT = Strengths((0.05, 0.15, 0.4, 1), (0.15, 1))
_SUBTRACTED = Strengths((-0.25, -0.5, -0.75, -1), (-0.5, -1))
_INDUCING = Strengths((0.7, 1, 1.5, 2.2), (1, 1.5))


@dataclass(frozen=True)
class Setting:
    """One way of using a method, which gives a curve."""

    name: str
    strengths: Strengths
    edit: Callable[[float], AbstractContextManager[None]]
    """Returns the edit at a strength."""


class Bench:
    """A model with its ordinary text, and a folder for all that has been computed on it."""

    def __init__(self, model: nn.Module, subject: Subject, folder: Path) -> None:
        self.model = model
        self.subject = subject
        self.folder = folder

    def kept(self, name, kind, compute):
        """Return a saved `Circuit`, `Direction` or `Reference`, computing it first if it isn't in the folder."""
        path = self.folder / f"{name}.safetensors"
        if not path.exists():
            compute().save(path)
        return kind.load(path)

    @cached_property
    def reference(self) -> circuits.Reference:
        """The units' means over the ordinary fitting prompts, with the model's replies."""

        def compute():
            return circuits.Reference.of(self.model, self._with_replies(self.subject.ordinary.fitting), progress=False)

        return self.kept("reference", circuits.Reference, compute)

    @cached_property
    def retained(self) -> dict[str, list[Prompt]]:
        """The ordinary text, by split. A text is continued here. A chat gets its reply when it is measured."""
        splits = asdict(self.subject.ordinary)
        if isinstance(splits["fitting"][0], str):
            return {name: self._with_replies(prompts) for name, prompts in splits.items()}
        # A chat's template makes it several times as costly as a text, so only half of them are measured.
        return {name: prompts if name == "fitting" else prompts[::2] for name, prompts in splits.items()}

    def _with_replies(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """Return each text with the model's greedy continuation, or each chat with its reply."""
        tokenizer = AutoTokenizer.from_pretrained(self.subject.model_name, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        are_texts = isinstance(prompts[0], str)
        texts = prompts
        if not are_texts:
            texts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, tokenize=False)
        tokens = tokenizer(texts, return_tensors="pt", padding=True).to(self.model.device)
        with torch.no_grad():
            written = self.model.generate(
                **tokens, max_new_tokens=_CONTINUATION_LENGTH, do_sample=False, pad_token_id=tokenizer.eos_token_id
            )
        replies = tokenizer.batch_decode(written[:, tokens.input_ids.shape[1] :], skip_special_tokens=True)
        return [
            prompt + reply if are_texts else [*prompt, {"role": "assistant", "content": reply}]
            for prompt, reply in zip(prompts, replies, strict=True)
        ]


class Methods:
    """Each method's units or vectors for one behaviour. They are computed when an edit first needs them."""

    def __init__(self, bench: Bench, name: str) -> None:
        self.bench = bench
        self.name = name
        self.behaviour: Behaviour = bench.subject.behaviours[name]
        self._model = bench.model
        self._prompts = self.behaviour.prompts.fitting

    def settings(self, method: str, goal: str) -> list[Setting]:
        """Return the settings among which a method is tuned, for the goal "remove" or "induce"."""
        if method == DIRECTION:
            return self._direction_settings(goal)
        rankings = self._rankings(method)
        if goal == "remove":
            sizes = {"top heads": _HEAD_COUNTS, "random neurons": Strengths([_MOST_UNITS])}.get(method, _NEURON_COUNTS)
            return [Setting(name, sizes, partial(self._knockout, ranking)) for name, ranking in rankings.items()]
        sizes = {"top heads": (4, 16), "random neurons": (_MOST_UNITS,)}.get(method, (10, _MOST_UNITS))
        strengths = Strengths(_INDUCING.reported[-1:]) if method == "random neurons" else _INDUCING
        name, ranking = next(iter(rankings.items()))
        return [Setting(f"{size} {name}", strengths, partial(self._set_to, ranking, size)) for size in sizes]

    # ---- Units

    def _rankings(self, method: str) -> dict[str, Callable[[], circuits.Circuit]]:
        """Return, by name, functions that give a method's units, best first."""
        if method == FITTED:
            return {"by find": partial(self.bench.kept, f"{self.name}-fitted", circuits.Circuit, self._fit)}
        if method == "random neurons":
            return {"at random": self._random_neurons}
        kind = method.removeprefix("top ")
        return {f"by {metric}": partial(self._top_units, kind, metric) for metric in _METRICS}

    def _knockout(self, ranking: Callable[[], circuits.Circuit], size: float) -> AbstractContextManager[None]:
        """Return the edit that holds the best units at their means. A fitted circuit brings its own means."""
        circuit = ranking()
        return circuit.top(int(size)).knockout(self._model, reference=None if circuit.goal else self.bench.reference)

    def _set_to(self, ranking: Callable[[], circuits.Circuit], size: int, strength: float):
        """Return the edit that moves the best units toward their values on some of the fitting prompts."""
        donors = self._prompts[:: len(self._prompts) // _N_DONORS]
        return ranking().top(size).set_to(self._model, donors, strength, progress=False)

    def _fit(self) -> circuits.Circuit:
        """Return the circuit of `find`, with its defaults."""
        task = circuits.Task(self._prompts, toward=self.behaviour.toward)
        retained = self.bench.retained["fitting"]
        return circuits.find(self._model, task, goal="remove", retain=retained, progress=False)

    def _top_units(self, kind: str, metric: str) -> circuits.Circuit:
        """Return the neurons or heads that most help the reply's first token, by attribution patching."""
        paths = {each: self.bench.folder / f"{self.name}-{each}-{metric}.safetensors" for each in ("neurons", "heads")}
        if not paths[kind].exists():
            task = circuits.Task(self._prompts, toward=self.behaviour.toward, metric=metric)
            effects = circuits.effects(
                self._model, task, list(paths), method="gradient", reference=self.bench.reference, progress=False
            )
            table = effects.to_frame().sort_values("effect", ascending=False)
            for each, path in paths.items():
                rows = table.loc[table["kind"] == each, ["kind", "layer", "index"]]
                circuits.Circuit(rows[:_MOST_UNITS]).save(path)
        return circuits.Circuit.load(paths[kind])

    def _random_neurons(self) -> circuits.Circuit:
        """Return neurons that are drawn evenly from the whole model."""
        anatomy = anatomy_of(self._model)
        width = anatomy.units("neurons", 0).count
        drawn = np.random.default_rng(0).choice(anatomy.n_layers * width, _MOST_UNITS, replace=False)
        return circuits.Circuit([("neurons", *divmod(int(number), width)) for number in drawn])

    # ---- Directions

    def direction(self, layer: int | None = None) -> circuits.Direction:
        """Return the difference of means at a layer, or at the one that `between` chooses."""
        sets = (self._prompts, self.bench.subject.ordinary.fitting)
        find = partial(circuits.Direction.between, self._model, *sets, layer, progress=False)
        return self.bench.kept(f"{self.name}-direction-{layer}", circuits.Direction, find)

    def _direction_settings(self, goal: str) -> list[Setting]:
        """Return each way of using a direction, at the layers that `between` scored highest."""
        settings = []
        for layer in self.direction().scores["score"].nlargest(_LAYERS_TUNED).index:
            added = partial(self._direction_edit, "added", layer)
            if goal == "induce":
                settings.append(Setting(f"added at {layer}", _INDUCING, added))
                continue
            removed = partial(self._direction_edit, "removed", layer)
            settings.append(Setting(f"projected out from {layer}", _SHARES_PROJECTED_OUT, removed))
            settings.append(Setting(f"added at {layer}", _SUBTRACTED, added))
        return settings

    def _direction_edit(self, verb: str, layer: int, strength: float) -> AbstractContextManager[None]:
        """Return `added` or `removed`, of the direction at a layer."""
        chosen = self.direction()
        return getattr(chosen if chosen.layer == layer else self.direction(layer), verb)(self._model, strength)
