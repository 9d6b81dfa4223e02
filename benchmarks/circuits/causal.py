"""Which score finds the neurons of GPT-2 whose ablation most changes a logit difference, and at what cost."""

from contextlib import ExitStack
from functools import partial

import pandas as pd
import torch
import transformers

import lch_lens as lch
from benchmarks.common.circuit_tasks import AN_PROMPT
from benchmarks.common.measure import compare_costs, show
from lch_lens.models.kv_cache import transformers_kv_cache

BEHAVIOURS = {
    "a or an": [
        (AN_PROMPT, " an", " a"),
        ("He had a banana, and then he wanted the orange. So he peeled", " an", " a"),
        ("She studied engineering for five years and now works as", " an", " a"),
    ],
    "indirect object": [
        ("When Mary and John went to the store, John gave a drink to", " Mary", " John"),
        ("After Tom and Sarah left the park, Sarah handed the ball to", " Tom", " Sarah"),
        ("While Paul and Anna were at the office, Paul passed a book to", " Anna", " Paul"),
    ],
    "agreement": [
        ("The keys to the cabinet", " are", " is"),
        ("The author that the critics praised", " was", " were"),
        ("The farmers near the old mill", " have", " has"),
    ],
    "pronoun": [
        ("Mary is such a good friend, isn't", " she", " he"),
        ("David was late for work because", " he", " she"),
        ("The queen said that", " she", " he"),
    ],
    "capital": [
        ("The capital of France is the city of", " Paris", " Rome"),
        ("The capital of Japan is the city of", " Tokyo", " Beijing"),
        ("The capital of Germany is the city of", " Berlin", " Madrid"),
    ],
    "greater than": [
        ("The war lasted from the year 1732 to the year 17", "40", "20"),
        ("The reign lasted from the year 1561 to the year 15", "70", "50"),
        ("The voyage lasted from the year 1845 to the year 18", "50", "40"),
    ],
}
"""Each case is a prompt, its right answer and a wrong one."""
TOP = 20


def add_arguments(parser):
    parser.add_argument("--model", default="gpt2", help="any size of GPT-2")
    parser.add_argument("--rounds", type=int, default=7)


def record_pass(model, tokens):
    """Return the last token's logits, and lists by layer of the neurons' values and of the stream after the block."""
    neurons = []
    streams = []
    with ExitStack() as hooks:
        for block in model.transformer.h:
            hooks.enter_context(block.mlp.act.register_forward_hook(lambda _, __, output: neurons.append(output)))
            hooks.enter_context(block.register_forward_hook(lambda _, __, output: streams.append(output)))
        logits = model(tokens).logits[0, -1]
    return logits, neurons, streams


@torch.no_grad()
def true_effects(model, tokens, toward, versus):
    """Return how the logit difference changes when each neuron is zeroed at the last token: `[layer, neuron]`.

    A neuron's output is subtracted from the stream. Later blocks run on that one token, with cached keys and values.
    """
    blocks = model.transformer.h
    earlier_tokens = transformers_kv_cache(model)
    model(tokens[:, :-1], **earlier_tokens.kwargs)
    earlier_tokens.freeze()
    logits, neurons, streams = record_pass(model, tokens)
    readout = model.lm_head.weight[toward] - model.lm_head.weight[versus]
    effects = []
    for layer, block in enumerate(blocks):
        neuron_outputs = neurons[layer][0, -1, :, None] * block.mlp.c_proj.weight
        changes = []
        for ablated in (streams[layer][0, -1] - neuron_outputs).split(512):
            stream = ablated[:, None]
            for later_block in blocks[layer + 1 :]:
                stream = later_block(stream, earlier_tokens.kwargs["past_key_values"])
            changes.append(model.transformer.ln_f(stream[:, 0]) @ readout - (logits[toward] - logits[versus]))
        effects.append(torch.cat(changes))
    return torch.stack(effects).cpu()


def check_true_effects(model, tokens, toward, versus, effects):
    """Assert that the shortcut in `true_effects` agrees with the library's real ablation of a few neurons."""
    aimed = lch.neuron_attribution(model, tokens, radius=0, toward=toward, versus=versus)
    ablations = lch.intervene(model, tokens, aimed, 3, n_controls=0)
    expected = effects[ablations["layer"].tolist(), ablations["neuron"].tolist()].numpy()
    assert abs(expected - ablations["change"]).max() < 1e-3


def scoring_calls(model, tokens, toward, versus):
    """Return, for each method, a call that scores every neuron at the last token: `[layer, neuron]`."""

    @torch.no_grad()
    def activation_size():
        _, neurons, _ = record_pass(model, tokens)
        return torch.stack([values[0, -1] for values in neurons]).abs()

    def gradient_times_activation():
        logits, neurons, _ = record_pass(model, tokens)
        gradients = torch.autograd.grad(logits[toward] - logits[versus], neurons)
        products = [(gradient * values)[0, -1] for gradient, values in zip(gradients, neurons, strict=True)]
        return torch.stack(products).detach().abs()

    def sweep(**aim):
        return torch.stack(list(lch.neuron_attribution(model, tokens, radius=0, progress=False, **aim).values()))

    aimed = partial(sweep, toward=toward, versus=versus)
    return {
        "activation size": activation_size,
        "gradient x activation": gradient_times_activation,
        "plain": sweep,
        "aimed": aimed,
        "aimed, all blocks": partial(aimed, span=lch.Span.blocks(0, -1)),
    }


def top_overlap(scores, effects):
    """Return how many of the largest effects are among the top scores along the last axis, as a mean over rows."""
    by_score = scores.cpu().topk(TOP).indices
    by_effect = effects.abs().topk(TOP).indices
    return (by_score[..., None] == by_effect[..., None, :]).sum(dim=(-1, -2)).float().mean().item()


def run(args):
    """Print how many of the most causal neurons each method finds, by behaviour, and each method's time."""
    model = transformers.GPT2LMHeadModel.from_pretrained(args.model, dtype=args.dtype).to(args.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    rows = []
    for behaviour, cases in BEHAVIOURS.items():
        for prompt, right_answer, wrong_answer in cases:
            tokens = tokenizer(tokenizer.bos_token + prompt, return_tensors="pt")["input_ids"].to(args.device)
            (toward,) = tokenizer.encode(right_answer)
            (versus,) = tokenizer.encode(wrong_answer)
            effects = true_effects(model, tokens, toward, versus)
            check_true_effects(model, tokens, toward, versus, effects)
            calls = scoring_calls(model, tokens, toward, versus)
            for method, call in calls.items():
                scores = call()
                row = {"model": top_overlap(scores.flatten(), effects.flatten()), "layer": top_overlap(scores, effects)}
                rows.append({"behaviour": behaviour, "method": method, **row})
    table = pd.DataFrame(rows)
    for scope, title in (("model", "of the whole model"), ("layer", "of a layer, averaged over layers")):
        overlaps = table.pivot_table(scope, "behaviour", "method", sort=False, margins=True, margins_name="mean")
        show(f"How many of the {TOP} most causal neurons {title} are in a method's top {TOP}", overlaps)
    show("The cost on the last prompt, beside a forward pass that reads activations", compare_costs(calls, args.rounds))
