"""Random SAEs in SAELens's own form, with the metadata of its catalogue, and splicing them in by hand."""

from functools import cache

import pytest
import sae_lens
import torch
from sae_lens.saes.sae import SAEMetadata

from tests import oracle, zoo
from tests.judge.edits import CentroidDictionary, Dictionary
from tests.judge.transformer import transformer

N_LATENTS = 6
KINDS = {
    "standard": ("StandardSAE", {}),
    "topk": ("TopKSAE", {"k": 3}),
    "rescaled": ("TopKSAE", {"k": 3, "rescale_acts_by_decoder_norm": True}),
    "gated": ("GatedSAE", {}),
    "jumprelu": ("JumpReLUSAE", {"apply_b_dec_to_input": False}),
    "abstopk": ("AbsTopKSAE", {"k": 3}),
    "pursuit": ("MatchingPursuitSAE", {"max_iterations": 3}),
    "layer norm": ("StandardSAE", {"normalize_activations": "layer_norm"}),
    "rescaled input": ("StandardSAE", {"normalize_activations": "constant_norm_rescale"}),
    "transcoder": ("Transcoder", {"d_out": zoo.D_MODEL, "apply_b_dec_to_input": False}),
    "skip transcoder": ("SkipTranscoder", {"d_out": zoo.D_MODEL, "apply_b_dec_to_input": False}),
    "in training": ("BatchTopKTrainingSAE", {"k": 2}),
}


def random_sae(kind="standard", hook="hook_resid_pre", layer=1, seed=0, **metadata):
    name, options = KINDS[kind]
    if not hasattr(sae_lens, name):
        pytest.skip(f"this SAELens has no {name}")
    if "transcoder" in kind:
        metadata = {"hook_name_out": f"blocks.{layer}.hook_mlp_out"} | metadata
    config = getattr(sae_lens, f"{name}Config")(
        d_in=zoo.D_MODEL,
        d_sae=N_LATENTS,
        reshape_activations="hook_z" if hook.endswith("hook_z") else "none",
        metadata=SAEMetadata(model_name="tiny", hook_name=f"blocks.{layer}.{hook}", **metadata),
        **options,
    )
    with torch.random.fork_rng(devices=[]):
        return zoo.placed(zoo.randomised(getattr(sae_lens, name)(config), seed), torch.float32)


def named(sae, model):
    """A plain model that was made in memory has only its class for a name."""
    if not hasattr(model, "cfg"):
        sae.cfg.metadata.model_name = type(model).__name__
    return sae


def places(name, hook, layer=1):
    """Return the plain model's module that an SAE reads, whether that is at its input, and the same for writing."""
    block = oracle.model(name).get_submodule(f"{zoo.EVERY[name].blocks}.{layer}")
    projection = block.attn.c_proj if name == "gpt2" else block.self_attn.o_proj
    read = {
        "hook_resid_pre": (block, True),
        "hook_resid_post": (block, False),
        "hook_mlp_out": (block.mlp, False),
        "attn.hook_z": (projection, True),
        "mlp.hook_in": (block.mlp, True),
    }[hook]
    return read, (block.mlp, False) if hook == "mlp.hook_in" else read


def run(name, tokens, visits):
    """Return the plain model's last logits. Each visit is a place, and a function of the tensor there."""

    def after(visit):
        return lambda _, __, y: (visit(y[0]), *y[1:]) if isinstance(y, tuple) else visit(y)

    hooks = [
        module.register_forward_pre_hook(lambda _, args, visit=visit: (visit(args[0]), *args[1:]))
        if is_input
        else module.register_forward_hook(after(visit))
        for (module, is_input), visit in visits
    ]
    try:
        return oracle.model(name)(tokens[None]).logits[0, -1]
    finally:
        for hook in hooks:
            hook.remove()


class ByHand:
    """One SAE on the plain model, through its own `encode` and `decode`."""

    def __init__(self, name, sae, hook, layer=1):
        self.name, self.sae, (self.read, self.written) = name, sae, places(name, hook, layer)

    def encode(self, x):
        x = x.to(self.sae.W_dec)
        return self.sae.encode(x.unflatten(-1, (2, -1)) if self.sae.hook_z_reshaping_mode else x)

    def decode(self, x, codes):
        self.encode(x)  # An SAE that normalises keeps the last input's scale for one decoding.
        skip = x.to(codes) @ self.sae.W_skip.T if hasattr(self.sae, "W_skip") else 0
        return (self.sae.decode(codes).flatten(2) + skip).to(x)

    def visits(self, change):
        """`change` takes the codes and the error, and returns those to go on with."""
        seen = []

        def write(y):
            x = seen.pop() if seen else y
            codes, error = change(own := self.encode(x), y - self.decode(x, own))
            return self.decode(x, codes) + error

        reading = [(self.read, lambda x: seen.append(x) or x)] * (self.read != self.written)
        return [*reading, (self.written, write)]

    def values(self, tokens):
        found = []
        run(self.name, tokens, self.visits(lambda *own: found.extend(own) or own))
        return found

    def patched(self, tokens, keep, baselines=(0, 0), others=()):
        """`keep` has an entry for each latent, and a last one for the error."""

        def change(*live):
            masks = keep[:-1].to(live[0]), keep[-1]
            return [old + k * (own - old) for own, old, k in zip(live, baselines, masks, strict=True)]

        return run(self.name, tokens, [*self.visits(change), *others])


class CentroidsByHand(ByHand):
    def encode(self, x):
        mlp = self.read[0]
        with torch.enable_grad():
            x = x if x.requires_grad else x.detach().requires_grad_()
            (centroids,) = torch.autograd.grad(mlp.forward(x).sum(), x, create_graph=True)
        return super().encode(centroids)

    def decode(self, x, codes):
        return (codes @ self.sae.W_out + self.sae.b_out).to(x)


SAE_HOOKS = {
    "resid_pre": "hook_resid_pre",
    "resid_post": "hook_resid_post",
    "mlp_out": "hook_mlp_out",
    "z": "attn.hook_z",
    "transcoder": "mlp.hook_in",
    "centroids": "mlp.hook_centroid",
}


def on_the_judge(name, sae, hook, layer=1):
    """Return an SAE with the places that it reads and writes in the hand-written pass."""
    mlp_out = "mlp_out" if transformer(name).design.after_mlp is None else "after_mlp"
    if hasattr(sae, "W_out"):
        return CentroidDictionary(sae, ("mlp_in", layer), ("mlp_out", layer))
    if hook == "mlp.hook_in":
        return Dictionary(sae, ("mlp_in", layer), (mlp_out, layer))
    point = mlp_out if hook == "hook_mlp_out" else hook.rpartition("hook_")[2]
    return Dictionary(sae, (point, layer), (point, layer))


@cache
def dictionary_for(model, name, kind):
    """Return a random SAE of a model's layer 1, of one of the kinds in `SAE_HOOKS`."""
    architecture = "transcoder" if kind == "transcoder" else "standard"
    sae = named(random_sae(architecture, SAE_HOOKS[kind], seed=list(SAE_HOOKS).index(kind)), model)
    if kind == "centroids":
        sae.register_buffer("W_out", zoo.noise(N_LATENTS, zoo.D_MODEL).to(sae.W_dec) / 4, persistent=False)
        sae.register_buffer("b_out", zoo.noise(zoo.D_MODEL).to(sae.W_dec) / 4, persistent=False)
    return on_the_judge(name, sae, SAE_HOOKS[kind])
