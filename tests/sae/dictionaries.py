"""Random SAEs in SAELens's own form, with the metadata of its catalogue, and splicing them in by hand."""

from functools import cache

import pytest
import sae_lens
import torch
from sae_lens.saes.sae import SAEMetadata

from tests import zoo
from tests.judge.edits import CentroidDictionary, Dictionary, Latents
from tests.judge.forward import Pass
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


class Splicing:
    """One SAE in the hand-written pass."""

    def __init__(self, name, sae, hook, layer=1):
        self.model = transformer(name)
        self.sae = sae
        self.dictionary = on_the_judge(name, sae, hook, layer)

    def values(self, tokens):
        """Return the codes, and the error."""
        values = Pass(self.model, tokens).latents(self.dictionary).detach()
        return values.split([self.sae.cfg.d_sae, values.shape[1] - self.sae.cfg.d_sae], dim=1)

    def edit(self, keep, baseline=0):
        """`keep` has an entry for each latent, and a last one for the error."""
        return Latents(self.dictionary, keep[None].double(), baseline)

    def patched(self, tokens, keep, baseline=0, others=()):
        """Return the last logits."""
        return Pass(self.model, tokens, [self.edit(keep, baseline), *others]).logits[-1]
