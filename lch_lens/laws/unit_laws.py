"""Laws 1 to 4, which show that heads, neurons and tokens' nodes are on the model's path, and leave nothing out."""

from __future__ import annotations

from dataclasses import replace

import torch

from lch_lens.engine.logits import Logits
from lch_lens.engine.modes import restored_generators
from lch_lens.engine.reads import Activation
from lch_lens.engine.taps import output_at
from lch_lens.laws.held_units import findable_units, holding, holding_last_vector, last_vector, masking
from lch_lens.laws.law_trial import OTHER_ARITHMETIC, SAME_ARITHMETIC, Breaches, LawTrial, percent
from lch_lens.laws.stray_neurons import stray_hidden_layers
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.patching.kinds import KINDS
from lch_lens.patching.units.unit_choice import unit_table, with_tokens

_HEADS_LAW = (
    "With every head at another prompt's values, a token that both prompts end in must be computed as in that prompt."
)


def kept_units_change_nothing(kind: str, trial: LawTrial) -> Breaches:
    """Test law 1: with every unit of a kind kept, the logits are those that the model itself returns."""
    anatomy = trial.anatomy
    prompt = trial.inputs.prompt
    units = unit_table(anatomy, [kind], layers=None, by_position=False)
    with torch.no_grad(), restored_generators(anatomy.activation_template.device):
        output = output_at(anatomy.output_site(), anatomy.call(prompt.input, prompt.kwargs))
    expected = output[:, -1] if output.ndim == 3 else output
    if not expected.isfinite().all():
        return {None: "The model's own output isn't finite, so nothing can be compared with it."}

    baselines = trial.tensors(trial.inputs.unrelated, [group.site for group in units.groups])
    ones = torch.ones(1, 1, device="cpu", requires_grad=True)  # Without a gradient, such a mask makes no edit.
    error = trial.logit_mismatch(trial.logits(prompt, masking(units, ones, baselines)), expected, OTHER_ARITHMETIC)
    if not error:
        return {}
    return {
        None: f"With every {KINDS[kind].noun} kept, the logits must be the model's. They differ by {percent(error)}."
    }


def heads_carry_all_mixing(trial: LawTrial) -> Breaches:
    """Test law 2: with every head at another prompt's values, a shared last token is computed as in that prompt.

    Each block is judged alone, as its input at that token is set to the other prompt's too. So a breach has a layer,
    no router sees another rounding, and the law suits images, which share no token.
    """
    anatomy = trial.anatomy
    heads = findable_units(anatomy, "heads")
    blocks = trial.blocks
    # Other models may pool their positions, between blocks or after them.
    is_language_model = trial.inputs.prompt.is_text and anatomy.unembed_module() is not None
    reads = {block.end: Activation(block.end, optional=True) for block in blocks}
    reads |= {block.start: Activation(block.start, optional=True, before_edits=True) for block in blocks}
    logit_read = {"logits": Logits()} if is_language_model else {}

    head_reads = {group.site: Activation(group.site, optional=True) for group in heads}
    other = trial.run(trial.inputs.same_ending, {**reads, **head_reads, **logit_read})
    values = {site: other[site].tensor for site in (*reads, *head_reads) if site in other}
    same_inputs = [holding_last_vector(block.start, values[block.start]) for block in blocks if block.start in values]
    patched = trial.run(trial.inputs.prompt, {**reads, **logit_read}, [*same_inputs, *holding(anatomy, heads, values)])
    errors = {
        site: trial.mismatch(last_vector(patched[site].tensor), last_vector(values[site]), SAME_ARITHMETIC)
        for site in reads
        if site in patched and site in values
    }

    breaches: Breaches = {}
    for layer, block in enumerate(blocks):
        if errors.get(block.end):
            breaches[layer] = (
                f"{_HEADS_LAW} The output of layer {layer} differs by {percent(errors[block.end])}, so something "
                "there mixes positions and isn't among the heads."
            )
    if is_language_model and not breaches:
        logit_error = trial.logit_mismatch(patched["logits"], other["logits"], SAME_ARITHMETIC)
        error = max(logit_error, *errors.values())
        if error:
            breaches[None] = (
                f"{_HEADS_LAW} It differs by {percent(error)}, so something outside the layers mixes positions."
            )
    return breaches


def units_make_the_mlp(kind: str, trial: LawTrial) -> Breaches:
    """Test law 3 for "neurons", "experts" or "mlps": they alone give each MLP's output, and no other MLP is left."""
    anatomy = trial.anatomy
    groups = [held for group in findable_units(anatomy, kind) for held in _with_routing(anatomy, group)]
    if not groups:
        return {}
    breaches = stray_hidden_layers(trial, groups)
    if KINDS[kind].is_whole_layer:  # The unit is the MLP's output itself.
        return breaches

    ends = {group.layer: anatomy.mlp(group.layer).end for group in groups}
    other = trial.tensors(trial.inputs.unrelated, [*ends.values(), *(group.site for group in groups)])
    patched = trial.tensors(trial.inputs.prompt, ends.values(), holding(anatomy, groups, other))
    for layer, end in ends.items():
        error = trial.mismatch(patched[end], other[end], OTHER_ARITHMETIC) if end in other else 0
        if error:
            breaches[layer] = (
                f"With all of a layer's {kind} at another prompt's values, its MLP must give that prompt's output. In "
                f"layer {layer} it differs by {percent(error)}, so part of that MLP isn't among the {kind}."
            )
    return breaches


def _with_routing(anatomy: Anatomy, group: Units) -> list[Units]:
    """Return a mixture's experts in place of its neurons. They add only the output biases, which the router weighs."""
    is_of_mixture = group.kind == "neurons" and group.site.derived is not None
    return anatomy.experts(group.layer) if is_of_mixture else [group]


def token_nodes_are_the_tokens(trial: LawTrial) -> Breaches:
    """Test law 4: with some tokens' nodes at other tokens' values, the logits are those of the prompt with those."""
    prompt = trial.inputs.prompt
    swapped = trial.inputs.unrelated
    mask = torch.zeros(1, 1, device="cpu")  # All of an image's patches are swapped.
    if prompt.is_text:
        # The last token is swapped, as every way in reaches its logits. The kept ones show what reads two tokens.
        is_kept = torch.arange(prompt.input.shape[1], device="cpu").flip(0) % 2 == 1
        swapped = replace(prompt, input=prompt.input.where(is_kept.to(prompt.input.device), swapped.input))
        mask = is_kept[:, None].float()
    units = with_tokens(trial.anatomy, prompt, [])
    reads = {group.site: Activation(group.site) for group in units.groups}
    other = trial.run(swapped, {**reads, "logits": Logits()})
    values = {site: other[site].tensor for site in reads}
    patched = trial.logits(prompt, masking(units, mask, values))
    error = trial.logit_mismatch(patched, other["logits"], SAME_ARITHMETIC)
    if not error:
        return {}
    return {
        None: "With a token's node at another token's value, the logits must be those of the prompt with that token. "
        f"They differ by {percent(error)}, so a token also enters the model in a way that its node doesn't cover."
    }
