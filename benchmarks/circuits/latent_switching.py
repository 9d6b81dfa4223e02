"""Switching centroid latents on and off, judged by plain autograd and the SAE, beside the decoder's direction."""

import warnings
from pathlib import Path

import pandas as pd
import torch
from sae_lens import SAE

import lch_lens as lch
from benchmarks.common.measure import model_of, show
from lch_lens import circuits

MODEL_AND_LAYER_BY_KIND = {"plain": ("EleutherAI/pythia-70m", 3), "gated": ("HuggingFaceTB/SmolLM2-135M-Instruct", 3)}
SAE_OPTIONS = {"d_sae": 1024, "k": 16, "training_tokens": 100_000, "buffer_size": 50_000, "train_batch_size": 256}


def add_arguments(parser):
    parser.add_argument("data", help="a file of texts, such as likely.csv of The Geometry of Truth")
    parser.add_argument("out", type=Path, help="a folder for the two SAEs, which are reused if they are there")
    kinds = list(MODEL_AND_LAYER_BY_KIND)
    parser.add_argument("--kinds", nargs="+", default=kinds, choices=kinds, help="of MLP")
    parser.add_argument("--latents", type=int, default=50)
    parser.add_argument("--tuning", action="store_true", help="use other latents and texts than are reported")


def latents_by_autograd(sae, mlp, mlp_input):
    """Return the latents at one input of the MLP. The centroid comes from autograd, and not from the library."""
    mlp_input = mlp_input.detach().clone().requires_grad_()
    centroid = torch.autograd.grad(mlp(mlp_input[None, None]).sum(), mlp_input)[0]
    return sae.encode(centroid.to(sae.W_enc)).detach()


def try_switch(sae, model, layer, tokens, latent, value):
    """Steer a latent to `value` at the last token, and return how well that worked and what else it changed.

    The control moves the MLP's input just as far along the latent's decoder direction, or against it to switch off.
    """
    mlp = model.blocks[layer].mlp.original_component
    mlp_inputs = []
    options = {"stop_at_layer": layer + 1, "attention_mask": torch.ones_like(tokens)}
    with mlp.register_forward_pre_hook(lambda _, inputs: mlp_inputs.append(inputs[0][0, -1].detach())), torch.no_grad():
        model(tokens, **options)
        with lch.sae.steer(sae, model, latent, value, pos=-1, best_effort=True):
            model(tokens, **options)
    original, *_, steered = mlp_inputs
    distance = (steered - original).norm()
    direction = torch.nn.functional.normalize(sae.W_dec[latent].detach().to(original), dim=0)
    control = original + (distance if value else -distance) * direction
    before, after, after_control = (latents_by_autograd(sae, mlp, point) for point in (original, steered, control))
    others = torch.arange(len(before), device=before.device) != latent
    return {
        "switched": bool((after[latent] > 0) == (value > 0)),
        "within 2%": bool((after[latent] - value).abs() <= 0.02 * value),
        "by the decoder": bool((after_control[latent] > 0) == (value > 0)),
        "change": float(distance / original.norm()),
        "others still on": float(((before > 0) & (after > 0))[others].sum() / (before > 0)[others].sum()),
        "others' change": float((after - before)[others].norm() / before[others].norm()),
    }


def switch_random_latents(sae, model, layer, texts, codes, args):
    """Switch each of some live latents on, to its highest value, at two tokens, and off at two. Return the trials."""
    generator = torch.Generator().manual_seed(int(args.tuning))
    values = codes.dense()
    live = ((values > 0).sum(dim=0) >= 5).nonzero()[:, 0]
    trials = {"on": [], "off": []}
    for latent in live[torch.randperm(len(live), generator=generator)[: args.latents]].tolist():
        fires = values[:, latent] > 0
        for switch, is_candidate, value in (("on", ~fires, float(values[:, latent].max())), ("off", fires, 0)):
            for row in torch.multinomial(is_candidate.float(), 2, generator=generator):
                tokens = model.to_tokens(texts[codes.examples[row]])[:, : codes.positions[row] + 1]
                trials[switch].append(try_switch(sae, model, layer, tokens, latent, value))
    return trials


def run(args):
    """Train or load an SAE for each kind of MLP, switch its latents on unseen texts, and print their effects."""
    warnings.simplefilter("ignore")
    texts = list(dict.fromkeys(example.value for example in lch.open_data(args.data).read()))
    unseen = texts[-400:-200] if args.tuning else texts[-200:]
    for kind in args.kinds:
        name, layer = MODEL_AND_LAYER_BY_KIND[kind]
        model = model_of(args, name)
        folder = args.out / kind
        if not (folder / "cfg.json").exists():
            lch.train_sae(model, texts[:-400], lch.Span.mlp(layer), out=folder, **SAE_OPTIONS)
        sae = SAE.load_from_disk(folder, device=args.device)
        codes = lch.sae.encode(sae, model, unseen, progress=False)
        trials = switch_random_latents(sae, model, layer, unseen, codes, args)
        means = pd.DataFrame({switch: pd.DataFrame(rows).mean() for switch, rows in trials.items()}).T
        title = f"{name}, MLP {layer}; the SAE explains {codes.explained_variance:.2f}"
        show(f"{title}. Means over {len(trials['on'])} tokens", means)
        effects = lch.sae.latent_effects(sae, model, circuits.Task.example()[:16], 10, progress=False)
        show("Switched off on subject-verb agreement", effects)
        mean_size = effects["effect"].abs().mean()
        print(f"Mean size of effect: {mean_size:.4f}; of the control: {effects['control'].mean():.4f}")
