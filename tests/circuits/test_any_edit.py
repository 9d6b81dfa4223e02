"""Any edits of any units, on any model and in any surroundings, against the hand-written pass.

`LCH_TEST_EXAMPLES=10000 pytest tests/circuits/test_any_edit.py` tries fifty times as many.
"""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, note, seed, settings
from hypothesis import strategies as st

import lch_lens as lch
from lch_lens import circuits
from tests import zoo
from tests.circuits import hosts
from tests.circuits.helpers import model_of
from tests.judge import edits as by_hand
from tests.judge.forward import SOURCES, Pass, constant_baseline, edges_of
from tests.judge.transformer import transformer
from tests.sae.dictionaries import N_LATENTS, dictionary_for

HOSTS = {2: ["module", "hooked"], 3: ["module", "bridge", "hooked"], 4: ["module", "bridge"]}[zoo.LENS]
NAMES = ["gpt2", "llama", "neox", "gptj", "gemma2", "mixtral"]
PROMPTS, COUNTERFACTUALS, REFERENCE = (list(zoo.tokens(rows, 4, seed)) for rows, seed in ((2, 1), (2, 2), (3, 3)))
DONORS = [REFERENCE[0], REFERENCE[1][:2], REFERENCE[2][:3]]
N_STEPS = 3
LONGEST = 4 + N_STEPS
ON_THE_STREAM = ("resid_pre", "resid_post")


def random_numbers(number, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(number), dtype=torch.float64)


@dataclass(frozen=True)
class CircuitEdit:
    kind: str
    sae: str
    """For latents, which SAE."""
    by_position: bool
    verb: str
    factor: float
    baseline: str
    choice: int
    """Seeds the choice of units."""

    def circuit(self, model, name):
        if self.kind == "edges":
            edges = edges_of(name)
            return circuits.Circuit(
                [edge for edge, is_in in zip(edges, self._chosen(len(edges))[0], strict=True) if is_in]
            )
        rows = []
        for (_, layer), chosen in self._chosen_by_place(name).items():
            for position, index in chosen.nonzero().tolist():
                unit = (
                    ("error", layer, 0) if (self.kind, index) == ("latents", N_LATENTS) else (self.kind, layer, index)
                )
                rows.append((*unit, position) if self.by_position else unit)
        units = dictionary_for(model, name, self.sae).sae if self.kind == "latents" else self.kind
        return circuits.Circuit(rows, units, layers=self._layers if self._is_of_one_layer else None)

    @property
    def _is_of_one_layer(self):
        """`only` is refused on the residual stream of several layers."""
        return self.kind == "residual" and self.verb == "only"

    @property
    def _layers(self):
        return [self.choice % zoo.N_LAYERS] if self._is_of_one_layer else range(zoo.N_LAYERS)

    def _chosen(self, count, layer=0):
        """Return [#position, unit]: about a third of the units, and never none."""
        is_by_position = self.by_position and self.kind != "edges"
        numbers = random_numbers(3 * self.choice + layer, LONGEST - 1 if is_by_position else 1, count)
        return (numbers < 0.3) | (numbers == numbers.min())

    def _chosen_by_place(self, name):
        if self.kind == "latents":
            return {("", 1): self._chosen(N_LATENTS + 1)}
        point = by_hand.POINT_OF_KIND[self.kind]
        if self.kind in ("mlps", "residual"):  # The layers are drawn from together, so that some have no unit.
            chosen = self._chosen(len(self._layers))
            return {(point, layer): chosen[:, [column]] for column, layer in enumerate(self._layers)}
        count = {"heads": 2, "experts": 3, "neurons": zoo.D_MLP * (3 if name == "mixtral" else 1)}[self.kind]
        return {(point, layer): self._chosen(count, layer) for layer in self._layers}

    def context(self, model, name, counterfactuals, arguments):
        circuit = self.circuit(model, name)
        if self.verb == "set_to":
            return circuit.set_to(model, DONORS, strength=1 - self.factor)
        options = {"baseline": self.baseline}
        if self.baseline == "counterfactual":
            options = {"counterfactuals": counterfactuals, **arguments}
        elif self.baseline != "zero":
            options["reference"] = REFERENCE
        if self.verb == "scaled":
            return circuit.scaled(model, self.factor, **options)
        return getattr(circuit, self.verb)(model, **options)

    def _keep(self, chosen, length, prompt_length):
        inside, outside = {"knockout": (0, 1), "only": (1, 0)}.get(self.verb, (self.factor, 1))
        keep = outside + (inside - outside) * chosen.expand(max(length, len(chosen)), -1)[:length].double()
        if self.baseline == "mean":
            keep[0] = 1
        if self.verb == "set_to":
            keep[: prompt_length - 1] = 1
        return keep

    def sources(self, counterfactual):
        """Return the rows that the baseline is from."""
        return {"counterfactual": [counterfactual], "donors": DONORS}.get(self.baseline, REFERENCE)

    def by_hand(self, model, name, length, prompt_length, others):
        """Return the judge's edits for one row. `others` are the passes that the baseline is from."""
        keep_of = partial(self._keep, length=length, prompt_length=prompt_length)

        def baseline(values):
            values = [each.detach() for each in values]
            if self.baseline == "counterfactual":
                return values[0]
            if self.baseline == "donors":
                return torch.stack([each[-1] for each in values]).mean(dim=0).expand(length, -1)
            like = values[0].new_zeros(length, values[0].shape[1])
            return constant_baseline(self.baseline, like, values, skips_first=True)

        def baseline_at(place):
            return baseline([other.seen[place] for other in others])

        if self.kind == "edges":
            edges = edges_of(name)
            keep = keep_of(self._chosen(len(edges))).T[..., None]
            return [
                by_hand.Edges(dict(zip(edges, keep, strict=True)), {place: baseline_at(place) for place in SOURCES})
            ]
        if self.kind == "latents":
            dictionary = dictionary_for(model, name, self.sae)
            values = baseline([other.latents(dictionary) for other in others])
            return [by_hand.Latents(dictionary, keep_of(self._chosen(N_LATENTS + 1)), values)]
        keeps = {place: keep_of(chosen) for place, chosen in self._chosen_by_place(name).items()}
        # A layer that is kept whole needs no baseline, so its counterfactual may have any shape.
        return [by_hand.Units(place, keep, baseline_at(place)) for place, keep in keeps.items() if (keep != 1).any()]


@dataclass(frozen=True)
class SteerEdit:
    latent: int
    value: float
    positions: tuple | None

    def context(self, model, name, *_):
        sae = dictionary_for(model, name, "centroids").sae
        pos = None if self.positions is None else list(self.positions)
        return lch.sae.steer(sae, model, self.latent, self.value, pos=pos, best_effort=True)

    def steered(self, length):
        return [position for position in range(length) if self.positions is None or position in self.positions]


@dataclass(frozen=True)
class DirectionEdit:
    verb: str
    layer: int
    strength: float
    choice: int
    kind = "direction"

    @property
    def vector(self):
        return random_numbers(self.choice, zoo.D_MODEL) - 0.4

    def context(self, model, *_):
        return getattr(circuits.Direction(self.vector, self.layer), self.verb)(model, self.strength)

    def by_hand(self):
        if self.verb == "added":
            return [by_hand.Added(("resid_pre", self.layer), self.strength * self.vector)]
        return by_hand.removed(self.vector, self.layer, self.strength)


@dataclass(frozen=True)
class UsersHook:
    place: tuple
    multiplies: bool
    is_added_inside: bool

    def __call__(self, tensor):
        numbers = random_numbers(7, tensor.shape[-1]).to(tensor)
        return tensor * (0.25 + numbers) if self.multiplies else tensor + (numbers - 0.5)


@dataclass(frozen=True)
class Scenario:
    host: str
    name: str
    edits: tuple
    hook: UsersHook | None
    call: str
    padding: str | None

    @property
    def generates(self):
        return self.call.startswith("generate")

    def rows(self, rows):
        return rows if self.padding is None else [rows[0], rows[1][:2]]

    @property
    def excuse(self):
        """What a refusal has to say, where one is documented."""
        circuit_edits = [edit for edit in self.edits if isinstance(edit, CircuitEdit)]
        causes = []
        if self.generates and any(edit.baseline == "counterfactual" for edit in circuit_edits):
            causes.append("Counterfactuals need the shape")
        if self.generates and (self.host, self.name) == ("module", "gemma2") and zoo.IS_TRANSFORMERS_4:
            causes.append("a static one")  # There, Gemma 2 has no other cache.
        if any(edit.by_position and edit.kind in ("mlps", "residual") for edit in circuit_edits):
            causes.append("nothing was edited in that row")  # They have so few units that all may come late.
        edge_verbs = [edit.verb for edit in circuit_edits if edit.kind == "edges"]
        if "set_to" in edge_verbs[1:] and edge_verbs[0] != "set_to":
            causes.append("Enter set_to first")
        scales_stream = self.hook is not None and self.hook.multiplies and self.hook.place[0] in ON_THE_STREAM
        splices_stream = any(edit.kind == "latents" and "resid" in edit.sae for edit in circuit_edits)
        edits_stream = any(getattr(edit, "kind", None) in ("residual", "direction") for edit in self.edits)
        if any(edit.kind == "edges" for edit in circuit_edits) and (scales_stream or splices_stream or edits_stream):
            causes.append("don't add up")
        return "|".join(causes) or None


def draw_circuit_edit(random, name, like=None):
    """With `like`, the units are of that edit's kind, and of its SAE."""
    kinds = [
        "neurons",
        "heads",
        "mlps",
        "residual",
        "edges",
        "edges",
        "latents",
        "latents",
        *(["experts"] * 2 if name == "mixtral" else []),
    ]
    saes = ["resid_pre", "resid_post", "mlp_out", "z", "transcoder", *([] if name == "mixtral" else ["centroids"])]
    verb = random.choice(["knockout", "only", "scaled", "set_to"])
    baselines = ["zero", "mean", "position_mean", *([] if verb == "scaled" else ["counterfactual"])]
    return CircuitEdit(
        kind=like.kind if like else random.choice(kinds),
        sae=like.sae if like else random.choice(saes),
        by_position=verb != "set_to" and random.choice([False, True]),
        verb=verb,
        factor=random.choice([2, -1, 0.5, -0.25, 10]),
        baseline="donors" if verb == "set_to" else random.choice(baselines),
        choice=random.randrange(100),
    )


def draw_direction_edit(random):
    verb, strength = random.choice(["added", "removed"]), random.choice([1, 1, 0.5, -1.5])
    return DirectionEdit(verb, random.randrange(zoo.N_LAYERS), strength, random.randrange(100))


def draw_edits(random, name):
    first = draw_circuit_edit(random, name)
    choices = [[first], [first, draw_circuit_edit(random, name, first)], [first, draw_circuit_edit(random, name)]]
    direction, other = draw_direction_edit(random), draw_direction_edit(random)
    choices.append(random.choice([[direction], [direction, other], [direction, first], [first, direction]]))
    if name != "mixtral":
        steer = SteerEdit(random.randrange(N_LATENTS), random.choice([0, 1.5]), random.choice([(1,), (0, 3, 4), None]))
        choices.append(random.choice([[steer], [steer, first], [first, steer], [direction, steer]]))
    return tuple(random.choice(choices))


def draw_hook(random, name):
    points = [*ON_THE_STREAM, "attention_norm", "attn_in", "z", "attn_out", "mlp_norm", "mlp_in", "mlp_out"]
    points += [] if name == "mixtral" else ["neurons"]
    points += ["after_attention", "after_mlp"] if name == "gemma2" else []
    place = (random.choice(points), random.choice([0, 1, 1, 1, 2]))
    return UsersHook(place, multiplies=random.random() < 0.5, is_added_inside=random.random() < 0.5)


def draw_scenario(random):
    host = random.choice(HOSTS)
    # GPT-J's one norm feeds both of a block's parts, but a HookedTransformer has two.
    name = random.choice([name for name in NAMES if (host, name) != ("hooked", "gptj")])
    calls = ["forward", "run_with_cache", "backward"]
    # Even unedited, transformer-lens 2 generates from other logits than GPT-2's forward pass gives.
    if (host, name, zoo.LENS) != ("hooked", "gpt2", 2):
        calls += ["generate", "generate without a cache"]
    call = random.choice(calls)
    paddings = [None, "left", "right"]
    if call.startswith("generate"):
        paddings = [None, "left"] if host == "module" or zoo.LENS > 3 else [None]
    hook = draw_hook(random, name) if random.random() < 0.6 else None
    return Scenario(host, name, draw_edits(random, name), hook, call, random.choice(paddings))


def scenarios():
    """Drawn choice by choice, most of Hypothesis's examples are small changes to its last. These are spread evenly."""
    return st.randoms(use_true_random=True).map(draw_scenario)


@dataclass
class Outcome:
    """What the real model gave. Tensors have a row for each prompt, and are padded as the prompts were."""

    logits: torch.Tensor
    new_tokens: torch.Tensor | None = None
    cache: dict | None = None
    gradients: dict | None = None
    mlp_inputs: list | None = None
    steering: object = None


@cache
def loss_weights():
    return random_numbers(0, len(zoo.VOCAB)) - 0.5


def call_model(scenario, model, tokens, arguments):
    if scenario.generates:
        with_cache = scenario.call == "generate"
        new_tokens, logits = hosts.generated(
            model, scenario.name, tokens, arguments, steps=N_STEPS, with_cache=with_cache
        )
        return Outcome(logits, new_tokens)
    if scenario.call == "run_with_cache":
        logits, values = hosts.cached(model, scenario.name, tokens, arguments)
        return Outcome(logits, cache=values)
    output = model(tokens, **arguments)
    logits = getattr(output, "logits", output)
    if scenario.call == "forward":
        return Outcome(logits)
    try:
        (logits[tokens != 0] @ loss_weights().to(logits)).sum().backward()
        return Outcome(logits, gradients=hosts.weight_gradients(model, scenario.name))
    finally:
        model.zero_grad()
        getattr(model, "original_model", model).zero_grad()


def outcome_of(scenario):
    model, name, hook = model_of(scenario.host, scenario.name), scenario.name, scenario.hook
    tokens, arguments = hosts.padded(model, scenario.rows(PROMPTS), scenario.padding)
    counterfactuals, _ = hosts.padded(model, scenario.rows(COUNTERFACTUALS), scenario.padding)
    with ExitStack() as stack:
        if hook and not hook.is_added_inside:
            stack.enter_context(hosts.hooked_at(model, name, hook.place, hook))
        entered = [
            stack.enter_context(edit.context(model, name, counterfactuals, arguments)) for edit in scenario.edits
        ]
        if hook and hook.is_added_inside:
            stack.enter_context(hosts.hooked_at(model, name, hook.place, hook))
        steering = next((each for each in entered if each is not None), None)
        inputs = None if steering is None else stack.enter_context(hosts.mlp_inputs(model, name, 1))
        outcome = call_model(scenario, model, tokens, arguments)
    outcome.steering, outcome.mlp_inputs = steering, inputs
    return outcome


def real_part(scenario, tensor, length):
    """Return one row's positions that aren't padding."""
    return tensor[-length:] if scenario.padding == "left" else tensor[:length]


@lru_cache(256)
@torch.no_grad()
def baseline_pass(name, tokens, hook):
    """A baseline is taken when its block is made, under the user's hooks but under no other edit."""
    return Pass(transformer(name), torch.tensor(tokens), [] if hook is None else [by_hand.Hook(hook.place, hook)])


def judged(scenario, outcome, row):
    """Return the hand-written pass of one row, with the tokens that were generated and then read."""
    model, name, hook = model_of(scenario.host, scenario.name), scenario.name, scenario.hook
    judge = transformer(name)
    tokens = scenario.rows(PROMPTS)[row]
    if scenario.generates:
        tokens = torch.cat([tokens, outcome.new_tokens[row, :-1]])
    edits = [] if hook is None else [by_hand.Hook(hook.place, hook)]
    earlier_hook = hook if hook and not hook.is_added_inside else None
    for edit in scenario.edits:
        if isinstance(edit, SteerEdit):
            passes = outcome.mlp_inputs if scenario.call == "generate" else outcome.mlp_inputs[-1:]
            inputs = real_part(scenario, torch.cat(passes, dim=1)[row], len(tokens))
            edits.append(by_hand.Steer(("mlp_in", 1), inputs, edit.steered(len(tokens))))
        elif isinstance(edit, DirectionEdit):
            edits += edit.by_hand()
        else:
            sources = edit.sources(scenario.rows(COUNTERFACTUALS)[row])
            others = [baseline_pass(name, tuple(source.tolist()), earlier_hook) for source in sources]
            edits += edit.by_hand(model, name, len(tokens), len(scenario.rows(PROMPTS)[row]), others)
    return Pass(judge, tokens, edits), edits


def assert_same(actual, expected, what):
    actual, expected = actual.detach().cpu().double().reshape(expected.shape), expected.detach()
    assert (actual - expected).norm() <= 5e-4 * expected.norm() + 1e-5, what


def assert_steered(scenario, outcome, row, expected, edits):
    """The judge was told where the input went. That it moved as far as was said shows where it came from."""
    (steer,) = (edit for edit in edits if isinstance(edit, by_hand.Steer))
    (asked,) = (edit for edit in scenario.edits if isinstance(edit, SteerEdit))
    tokens = scenario.rows(PROMPTS)[row]
    tokens = torch.cat([tokens, outcome.new_tokens[row, :-1]]) if scenario.generates else tokens
    unsteered = Pass(expected.model, tokens, [edit for edit in edits if edit is not steer]).seen[steer.place]
    table = outcome.steering.to_frame().query("example == @row").drop_duplicates("position", keep="last")
    assert table["position"].tolist() == steer.positions
    moves = (expected.seen[steer.place] - unsteered).norm(dim=-1) / unsteered.norm(dim=-1).clamp(min=1e-6)
    assert_same(torch.tensor(table["change"].to_numpy()), moves[steer.positions], "the size of the move")
    dictionary = dictionary_for(model_of(scenario.host, scenario.name), scenario.name, "centroids")
    before = dictionary.encode(unsteered, expected.model)[steer.positions, asked.latent]
    assert_same(torch.tensor(table["before"].to_numpy()), before, "the latent before")
    if scenario.hook is None and all(getattr(edit, "kind", "heads") == "heads" for edit in scenario.edits):
        after = dictionary.encode(expected.seen[steer.place], expected.model)[steer.positions, asked.latent]
        assert ((after - asked.value).abs() <= 0.0201 * asked.value).tolist() == table["reached"].tolist()


def assert_cached(scenario, outcome, row, expected):
    """Compare one row of the library's own cache, if there is one, with what each of the judge's places passed on."""
    length = len(expected.logits)
    for place, cached in (outcome.cache or {}).items():
        if place[0] == "pattern":
            real_keys = real_part(scenario, cached[row].permute(2, 1, 0), length)
            values = real_part(scenario, real_keys.movedim(1, 0), length).movedim(2, 0)
        else:
            values = real_part(scenario, cached[row], length)
        assert_same(values, expected.seen[place], f"the cache at {place}")


def assert_gradients(scenario, outcome, loss):
    """Compare the gradients that the real backward pass left with those of the judge's loss."""
    weights = [transformer(scenario.name).weights[key] for key in outcome.gradients]
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    noise = 1e-5 * max(gradient.norm() for gradient in gradients)
    for (key, left), gradient in zip(outcome.gradients.items(), gradients, strict=True):
        actual = torch.zeros_like(gradient) if left is None else left.cpu().double()
        assert (actual - gradient).norm() <= 1e-3 * gradient.norm() + noise, f"the gradient of {key}"


@seed(0)
@settings(
    max_examples=int(os.environ.get("LCH_TEST_EXAMPLES", 200)),
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(scenarios())
def test_logits_caches_and_gradients_are_the_judges(scenario):
    note(scenario)
    try:
        outcome = outcome_of(scenario)
    except lch.CentroidError:
        if scenario.excuse is None:
            raise
        with pytest.raises(lch.CentroidError, match=scenario.excuse):
            raise
        return
    # TransformerLens takes this token for padding.
    assume(outcome.new_tokens is None or (outcome.new_tokens != 0).all())
    loss = 0
    for row in range(len(PROMPTS)):
        expected, edits = judged(scenario, outcome, row)
        length = len(expected.logits)
        if scenario.generates:
            assert_same(outcome.logits[row], expected.logits[-N_STEPS:], "logits")
        else:
            assert_same(real_part(scenario, outcome.logits[row], length), expected.logits, "logits")
        assert_cached(scenario, outcome, row, expected)
        if outcome.steering is not None:
            assert_steered(scenario, outcome, row, expected, edits)
        loss = loss + (expected.logits @ loss_weights()).sum()
    if outcome.gradients is not None:
        assert_gradients(scenario, outcome, loss)
