"""Every neuron of a model from one pass, and the "an" neuron: aimed, ablated, and across neighbourhoods."""

from functools import partial

import torch

import lch_lens as lch
from benchmarks.common.circuit_tasks import AN_PROMPT
from benchmarks.common.measure import compare_costs, model_of, show
from benchmarks.common.pictures import add_pictures_argument, save_picture


def add_arguments(parser):
    parser.add_argument("--model", default="openai-community/gpt2-large")
    parser.add_argument("--layer", type=int, default=31)
    parser.add_argument("--neuron", type=int, default=892)
    parser.add_argument("--rounds", type=int, default=9)
    add_pictures_argument(parser)


def run(args):
    """Time sweeps of the whole model, ablate one layer's top neurons, and vary the neighbourhood for one neuron."""
    model = model_of(args)
    layer = args.layer
    aim = {"toward": " an", "versus": " a"}
    sweep = partial(lch.neuron_attribution, model, AN_PROMPT, progress=False)
    calls = {
        "one forward pass": torch.no_grad()(lambda: model(AN_PROMPT)),
        "at the point": lambda: sweep(radius=0),
        "at the point, aimed": lambda: sweep(radius=0, **aim),
        "256 samples": sweep,
    }
    aimed = sweep(**aim)
    show(f"{aimed}", compare_costs(calls, args.rounds))
    show(f"Aimed, layer {layer}", aimed.top(5, layer))
    show("Aimed, every layer", aimed.top(5))
    for ablation in ("zero", "mean"):
        effects = lch.intervene(model, AN_PROMPT, aimed, aimed.top(5, layer), ablation=ablation, progress=False)
        show(f"The logit difference under {ablation} ablation", effects[~effects["control"]])
        controls = effects[effects["control"]]
        print(f"The largest change among the controls: {controls['change'].abs().max():.4f}")
    for title, options in (("Plain", {}), ("Aimed", aim)):
        table = lch.rank_stability(model, AN_PROMPT, [(layer, args.neuron)], progress=False, **options)
        print(f"\n{title}, across neighbourhoods\n{table.to_string(float_format='{:.3g}'.format)}")

    if args.pictures:
        figure = lch.plots.layer_scatter(aimed, layer, n_labelled=3)
        save_picture(figure.update_layout(title=f'Layer {layer}, aimed at " an" versus " a"'), args.pictures / "an.png")
        positions = sweep(pos=None, radius=0, keep="position", **aim)
        save_picture(lch.plots.position_map(positions), args.pictures / "an-map.png", height=560)
