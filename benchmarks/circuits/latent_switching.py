"""Switching centroid latents on and off, judged by plain autograd and the SAE, beside the decoder's direction."""

import warnings
from pathlib import Path

import pandas as pd
import torch
from sae_lens import SAE

import lch_lens as lch
from benchmarks.common.measure import model_of, show
from lch_lens import circuits

MODELS = {"plain": ("EleutherAI/pythia-70m", 3), "gated": ("HuggingFaceTB/SmolLM2-135M-Instruct", 3)}


def add_arguments(parser):
    parser.add_argument("data", help="a file of texts, such as likely.csv of The Geometry of Truth")
    parser.add_argument("out", type=Path, help="a folder for the two SAEs, which are reused if they are there")
    parser.add_argument("--kinds", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--latents", type=int, default=50)
    parser.add_argument("--tuning", action="store_true", help="use other latents and texts than are reported")


def judged(sae, mlp, x):
    """Return the latents at one input of the MLP, by autograd through the model's own module."""
    x = x.detach().clone().requires_grad_()
    return sae.encode(torch.autograd.grad(mlp(x[None, None]).sum(), x)[0].to(sae.W_enc)).detach()


def trial(sae, model, layer, tokens, latent, value):
    """Steer the last token, and try the decoder's direction with a change of the same length."""
    mlp, seen = model.blocks[layer].mlp.original_component, []
    with mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, -1].detach())), torch.no_grad():
        options = {"stop_at_layer": layer + 1, "attention_mask": torch.ones_like(tokens)}
        model(tokens, **options)
        with lch.sae.steer(sae, model, latent, value, pos=-1, best_effort=True):
            model(tokens, **options)
    x, moved = seen[0], seen[-1]
    length, direction = (moved - x).norm(), torch.nn.functional.normalize(sae.W_dec[latent].detach().to(x), dim=0)
    before, after, decoded = (judged(sae, mlp, at) for at in (x, moved, x + (1 if value else -1) * length * direction))
    others = torch.arange(len(before), device=before.device) != latent
    return {
        "switched": bool((after[latent] > 0) == (value > 0)),
        "within 2%": bool((after[latent] - value).abs() <= 0.02 * value),
        "by the decoder": bool((decoded[latent] > 0) == (value > 0)),
        "change": float(length / x.norm()),
        "others still on": float(((before > 0) & (after > 0))[others].sum() / (before > 0)[others].sum()),
        "others' change": float((after - before)[others].norm() / before[others].norm()),
    }


def run(args):
    warnings.simplefilter("ignore")
    texts = list(dict.fromkeys(example.value for example in lch.open_data(args.data).read()))
    training, unseen = texts[:-400], texts[-400:-200] if args.tuning else texts[-200:]
    for kind in args.kinds:
        name, layer = MODELS[kind]
        model, folder = model_of(args, name), args.out / kind
        if not (folder / "cfg.json").exists():
            lch.train_sae(
                model,
                training,
                lch.Span.mlp(layer),
                d_sae=1024,
                k=16,
                training_tokens=100_000,
                buffer_size=50_000,
                out=folder,
                train_batch_size=256,
            )
        sae = SAE.load_from_disk(folder, device=args.device)
        codes, generator = (
            lch.sae.encode(sae, model, unseen, progress=False),
            torch.Generator().manual_seed(int(args.tuning)),
        )
        dense, rows = codes.dense(), {"on": [], "off": []}
        live = ((dense > 0).sum(dim=0) >= 5).nonzero()[:, 0]
        for latent in live[torch.randperm(len(live), generator=generator)[: args.latents]].tolist():
            fires = dense[:, latent] > 0
            for way, where, value in (("on", ~fires, float(dense[:, latent].max())), ("off", fires, 0)):
                for row in torch.multinomial(where.float(), 2, generator=generator):
                    tokens = model.to_tokens(unseen[codes.examples[row]])[:, : codes.positions[row] + 1]
                    rows[way].append(trial(sae, model, layer, tokens, latent, value))
        title = (
            f"{name}, MLP {layer}; the SAE explains {codes.explained_variance:.2f}. Means over {len(rows['on'])} tokens"
        )
        show(title, pd.DataFrame({way: pd.DataFrame(own).mean() for way, own in rows.items()}).T)
        effects = lch.sae.latent_effects(sae, model, circuits.Task.example()[:16], 10, progress=False)
        show("Switched off on subject-verb agreement", effects)
        print(
            f"Mean size of effect: {effects['effect'].abs().mean():.4f}; of the control: "
            f"{effects['control'].mean():.4f}"
        )
