"""All neurons of one MLP in closed form, beside the loop that removes one and differentiates again."""

import torch

import lch_lens as lch
from benchmarks.common.circuit_tasks import AN_PROMPT
from benchmarks.common.measure import compare_costs, model_of, show, time_call
from lch_lens.attribution.sampling import Ball
from lch_lens.attribution.single_mlp import mlp_scores
from lch_lens.engine import forward
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.centroid_reads import Neurons
from lch_lens.models import anatomy_of

NEIGHBOURHOOD = Ball(radius=0.25, n_samples=256, seed=0)
"""The samples that `neuron_attribution` draws by default."""


def add_arguments(parser):
    parser.add_argument("--model", default="openai-community/gpt2-large")
    parser.add_argument("--layer", type=int, default=31)
    parser.add_argument("--neuron", type=int, default=892)
    parser.add_argument("--check", type=int, default=5120, help="how many neurons the loop removes")
    parser.add_argument("--rounds", type=int, default=9)


def centroids_without(mlp, points, neurons):
    """Return an MLP's centroids at some inputs by autograd, with the listed neurons zeroed: one step of the loop."""

    def remove(module, inputs):
        return inputs[0].index_fill(-1, torch.tensor(neurons, dtype=torch.long, device=points.device), 0)

    with mlp.out.register_forward_pre_hook(remove), torch.enable_grad():
        return torch.autograd.grad(mlp(points).sum(), points)[0]


@torch.no_grad()
def sample_mlp_inputs(model, layer):
    """Run the prompt up to an MLP, and return the neighbourhood's samples around the last token's input."""
    name = f"blocks.{layer}.mlp.hook_in"
    _, cache = model.run_with_cache(AN_PROMPT, names_filter=name, stop_at_layer=layer + 1)
    centre = cache[name][:, -1:]
    return (centre + NEIGHBOURHOOD.offsets(centre.shape[-1], centre.device).to(centre)).requires_grad_()


def check_against_loop(mlp, samples, scores, count):
    """Score the best `count` neurons again by really removing each, and print how far that differs from `scores`."""
    intact = centroids_without(mlp, samples, [])
    neurons = scores.argsort(descending=True)[:count]

    def score(neuron):
        shift = centroids_without(mlp, samples, [neuron]) - intact
        return float((shift.norm(dim=-1) / intact.norm(dim=-1)).mean())

    loop_scores, seconds = time_call(lambda: torch.tensor([score(neuron) for neuron in neurons.tolist()]))
    errors = (loop_scores - scores[neurons]).abs()
    print(f"\nThe loop took {seconds:.0f} s for {len(neurons)} neurons. It differs by at most {errors.max():.1e}.")


def run(args):
    """Print the "an" neuron's rank, the closed form's time beside one step of the loop, and their agreement."""
    model = model_of(args)
    layer = args.layer
    result = lch.neuron_attribution(model, AN_PROMPT, [layer])
    print(f"Neuron {args.neuron} ranks {result.rank(layer, args.neuron)} of {len(result[layer])}.")
    show("The top neurons", result.top(12))

    mlp = model.blocks[layer].mlp
    samples = sample_mlp_inputs(model, layer)
    anatomy = anatomy_of(model)
    read = Neurons(anatomy.locate(lch.Span.mlp(layer)), Request(pos=-1))
    neurons = forward.run(anatomy, Batch(AN_PROMPT), {"neurons": read})["neurons"]
    from_the_mlp = {
        "one step of the loop": lambda: centroids_without(mlp, samples, [0]),
        "all neurons": lambda: list(mlp_scores(neurons, NEIGHBOURHOOD)),
    }
    from_the_prompt = {
        "one step of the loop": lambda: centroids_without(mlp, sample_mlp_inputs(model, layer), [0]),
        "neuron_attribution": lambda: lch.neuron_attribution(model, AN_PROMPT, [layer]),
    }
    show("From the MLP's input", compare_costs(from_the_mlp, 5 * args.rounds))
    show("From the prompt", compare_costs(from_the_prompt, args.rounds))
    check_against_loop(mlp, samples, result[layer], args.check)
