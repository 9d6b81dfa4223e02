"""All neurons of one MLP in closed form, beside the loop that removes one and differentiates again."""

import torch

import lch_lens as lch
from benchmarks.common.measure import model_of, paired, show, timed
from lch_lens.attribution.sampling import Ball
from lch_lens.attribution.single_mlp import mlp_scores
from lch_lens.engine import forward
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.centroid_reads import Neurons
from lch_lens.models import anatomy_of

PROMPT = "I climbed up the pear tree and picked a pear. I climbed up the apple tree and picked"


def add_arguments(parser):
    parser.add_argument("--model", default="openai-community/gpt2-large")
    parser.add_argument("--layer", type=int, default=31)
    parser.add_argument("--neuron", type=int, default=892)
    parser.add_argument("--check", type=int, default=5120, help="how many neurons the loop removes")
    parser.add_argument("--rounds", type=int, default=9)


def centroids_without(mlp, points, neuron):
    """One step of the loop."""

    def remove(_, args):
        return args[0].index_fill(-1, torch.tensor(neuron, dtype=torch.long, device=points.device), 0)

    with mlp.out.register_forward_pre_hook(remove), torch.enable_grad():
        return torch.autograd.grad(mlp(points).sum(), points)[0]


def run(args):
    model, layer = model_of(args), args.layer
    result = lch.neuron_attribution(model, PROMPT, [layer])
    print(f"Neuron {args.neuron} ranks {result.rank(layer, args.neuron)} of {len(result[layer])}.")
    show("The top neurons", result.top(12))

    name, mlp = f"blocks.{layer}.mlp.hook_in", model.blocks[layer].mlp

    @torch.no_grad()
    def points():
        x = model.run_with_cache(PROMPT, names_filter=name, stop_at_layer=layer + 1)[1][name][:, -1:]
        return (x + Ball(0.25, 256, 0).offsets(x.shape[-1], x.device).to(x)).requires_grad_()

    samples, anatomy = points(), anatomy_of(model)
    states = forward.run(anatomy, Batch(PROMPT), {0: Neurons(anatomy.locate(lch.Span.mlp(layer)), Request(pos=-1))})
    from_the_mlp = {
        "one step of the loop": lambda: centroids_without(mlp, samples, [0]),
        "all neurons": lambda: list(mlp_scores(states[0], Ball(0.25, 256, 0))),
    }
    from_the_prompt = {
        "one step of the loop": lambda: centroids_without(mlp, points(), [0]),
        "neuron_attribution": lambda: lch.neuron_attribution(model, PROMPT, [layer]),
    }
    show("From the MLP's input", paired(from_the_mlp, 5 * args.rounds))
    show("From the prompt", paired(from_the_prompt, args.rounds))

    whole = centroids_without(mlp, samples, [])
    neurons = result[layer].argsort(descending=True)[: args.check]

    def score(neuron):
        return float(((centroids_without(mlp, samples, [neuron]) - whole).norm(dim=-1) / whole.norm(dim=-1)).mean())

    looped, seconds = timed(lambda: torch.tensor(list(map(score, neurons.tolist()))))
    errors = (looped - result[layer][neurons]).abs()
    print(f"\nThe loop took {seconds:.0f} s for {len(neurons)} neurons. It differs by at most {errors.max():.1e}.")
