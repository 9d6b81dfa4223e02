"""Which score finds the neurons of GPT-2 whose ablation most changes a logit difference, and at what cost."""

from functools import partial

import pandas as pd
import torch
import transformers

import lch_lens as lch
from benchmarks.common.measure import paired, show
from benchmarks.speed.single_mlp_cost import PROMPT
from lch_lens.models.kv_cache import transformers_kv_cache

BEHAVIOURS = {
    "a or an": [
        (PROMPT, " an", " a"),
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
TOP = 20


def add_arguments(parser):
    parser.add_argument("--model", default="gpt2", help="any size of GPT-2")
    parser.add_argument("--rounds", type=int, default=7)


def traced(model, tokens, **options):
    """Return the last token's logits, each layer's neurons, and the stream after each block."""
    posts, streams, handles = [], [], []
    for block in model.transformer.h:
        handles.append(block.mlp.act.register_forward_hook(lambda _, __, post: posts.append(post)))
        handles.append(block.register_forward_hook(lambda _, __, stream: streams.append(stream)))
    logits = model(tokens, **options).logits[0, -1]
    for handle in handles:
        handle.remove()
    return logits, posts, streams


@torch.no_grad()
def true_effects(model, tokens, toward, versus):
    """Zero every neuron at the last token, one at a time, and finish the forward pass."""
    body, decoder = model.transformer, transformers_kv_cache(model)
    model(tokens[:, :-1], **decoder.kwargs)
    decoder.freeze()
    logits, posts, streams = traced(model, tokens)
    effects, readout = [], model.lm_head.weight[toward] - model.lm_head.weight[versus]
    for layer, block in enumerate(body.h):
        changes = []
        for stream in (streams[layer][0, -1] - posts[layer][0, -1, :, None] * block.mlp.c_proj.weight).split(512):
            stream = stream[:, None]
            for later in body.h[layer + 1 :]:
                stream = later(stream, decoder.kwargs["past_key_values"])
            changes.append(body.ln_f(stream[:, 0]) @ readout - (logits[toward] - logits[versus]))
        effects.append(torch.cat(changes))
    return torch.stack(effects).cpu()


def methods(model, tokens, toward, versus):
    def activation():
        with torch.no_grad():
            return torch.stack([post[0, -1] for post in traced(model, tokens)[1]]).abs()

    def gradient_times_activation():
        logits, posts, _ = traced(model, tokens)
        gradients = torch.autograd.grad(logits[toward] - logits[versus], posts)
        return torch.stack([(g * post)[0, -1] for g, post in zip(gradients, posts, strict=True)]).detach().abs()

    def sweep(**options):
        return torch.stack(list(lch.neuron_attribution(model, tokens, radius=0, progress=False, **options).values()))

    aimed = partial(sweep, toward=toward, versus=versus)
    return {
        "activation size": activation,
        "gradient x activation": gradient_times_activation,
        "plain": sweep,
        "aimed": aimed,
        "aimed, all blocks": partial(aimed, span=lch.Span.blocks(0, -1)),
    }


def shared(scores, effects):
    """Return how many of the top effects are among the top scores, along the last axis."""
    found, truth = scores.cpu().topk(TOP).indices, effects.abs().topk(TOP).indices
    return (found[..., None] == truth[..., None, :]).sum(dim=(-1, -2)).float().mean().item()


def run(args):
    model = transformers.GPT2LMHeadModel.from_pretrained(args.model, dtype=args.dtype).to(args.device)
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(args.model), []
    for behaviour, cases in BEHAVIOURS.items():
        for prompt, *answers in cases:
            tokens = tokenizer(tokenizer.bos_token + prompt, return_tensors="pt")["input_ids"].to(args.device)
            (toward,), (versus,) = (tokenizer.encode(answer) for answer in answers)
            effects = true_effects(model, tokens, toward, versus)
            aimed = lch.neuron_attribution(model, tokens, radius=0, toward=toward, versus=versus)
            check = lch.intervene(model, tokens, aimed, 3, n_controls=0)
            assert (
                abs(effects[check["layer"].tolist(), check["neuron"].tolist()].numpy() - check["change"]).max() < 1e-3
            )
            calls = methods(model, tokens, toward, versus)
            for method, call in calls.items():
                scores = call()
                found = {"model": shared(scores.flatten(), effects.flatten()), "layer": shared(scores, effects)}
                rows.append({"behaviour": behaviour, "method": method, **found})
    table = pd.DataFrame(rows)
    for scope, title in (("model", "of the whole model"), ("layer", "of a layer, averaged over layers")):
        found = table.pivot_table(scope, "behaviour", "method", sort=False, margins=True, margins_name="mean")
        show(f"How many of the {TOP} most causal neurons {title} are in a method's top {TOP}", found)
    show("The cost on the last prompt, beside a forward pass that reads activations", paired(calls, args.rounds))
