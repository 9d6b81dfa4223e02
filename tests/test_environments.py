"""lch_lens works in the environment that it finds, and leaves it as it was."""

import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from PIL import Image

import lch_lens as lch
from lch_lens import Span, circuits
from lch_lens.cli import main
from tests import zoo
from tests.accelerator import Accelerator
from tests.sae.dictionaries import named, random_sae
from tests.settings import error_of

TEXTS = [f"{a} {b} sat on {c} mat" for a in ("the", "a") for b in ("cat", "dog") for c in ("the", "a", "an")]
RAGGED = [text[: text.index(" sat")] if index % 2 else text for index, text in enumerate(TEXTS)]
TASK = circuits.Task(TEXTS[:6], TEXTS[6:], " cat", " dog")
TEXT = {"processor": zoo.tokenizer()}


def trained(model, folder):
    options = {"d_sae": 8, "k": 2, "training_tokens": 256, "held_out": 0.25, "progress": False}
    sae = lch.train_sae(model, RAGGED, Span.mlp(1), **options, **TEXT)
    codes = lch.sae.encode(sae, model, RAGGED, **TEXT)
    latent, tokens = int(codes.frequencies.argmax()), torch.tensor([[2, 12, 14]], device=model.device)
    with lch.sae.steer(sae, model, latent, 0) as steering:
        model(tokens)
    parts = [
        sae.W_dec.detach().cpu().flatten(),
        [sae.cfg.metadata.lch_lens["held_out"][figure] for figure in ("kl", "explained_variance")],
        codes.matrix.toarray().flatten(),
        lch.sae.latent_neurons(sae, model, RAGGED, latent, **TEXT)["contribution"],
        lch.sae.latent_effects(sae, model, TASK, 2, n_controls=1, **TEXT)["effect"],
        steering.to_frame()["before"],
    ]
    return on_host(np.concatenate(parts))


def on_host(values):
    return torch.from_numpy(np.array(values))


def applied(model, _):
    effects = circuits.effects(model, TASK, ["heads", "neurons"], "mean", "exact", True, n_exact=3, **TEXT)
    with circuits.Circuit(effects.top(3)).knockout(model, reference=RAGGED, **TEXT):
        return model(torch.tensor([[2, 12, 14, 16, 17, 19]], device=model.device)).logits


def explained(model, _):
    circuit = circuits.find(model, TASK, 4, ["heads", "neurons"], **TEXT)
    return on_host(circuit.explain(model, TASK, **TEXT).edges["effect"])


ANALYSES = {
    "sweep": lambda model, _: lch.neuron_attribution(model, TEXTS, n_samples=4, toward=3, keep="position", **TEXT)[1],
    "span": lambda model, _: lch.neuron_attribution(model, TEXTS[0], 1, Span.blocks(1, 2), radius=0, n_exact=4, **TEXT)[
        1
    ],
    "ablation": lambda model, _: on_host(
        lch.intervene(model, TEXTS, None, [(1, 2)], ablation="mean", **TEXT)["change"]
    ),
    "extraction": lambda model, folder: lch.extract(
        model, RAGGED, Span.mlp(1), folder, readout=[1.0, 2.0] * 8, overwrite=True, progress=False, **TEXT
    ).read(),
    "training": trained,
    "circuit": explained,
    "knockout": applied,
    "saliency": lambda model, _: lch.local_centroid(model, TEXTS[:2], n_samples=2, answer=" a cat", **TEXT),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "analysis"), [*(("llama", each) for each in ANALYSES), ("mixtral", "sweep"), ("mixtral", "circuit")]
)
@pytest.mark.usefixtures("few_steps")
def test_two_devices_without_float64_of_which_one_is_the_default_give_the_cpus_results(name, analysis, tmp_path):
    model = zoo.plain(name)
    expected = ANALYSES[analysis](model, tmp_path)
    with Accelerator(model, [*model.model.layers[1:], model.model.norm, model.lm_head], is_default=True):
        with pytest.raises(TypeError, match="float64"):
            model.lm_head.weight.double()
        with pytest.raises(RuntimeError, match="another device"):
            model.lm_head.weight[torch.arange(2)]
        found = ANALYSES[analysis](model, tmp_path)
    assert error_of(found, expected) < 1e-3


TOKENS, OTHER_TOKENS = (zoo.tokens(2, 4, seed).cpu() for seed in (1, 2))


def traced_with_saes(model):
    """All latents and errors are nodes, of an SAE of the stream and of a transcoder."""
    saes = [random_sae("standard", layer=2), random_sae("transcoder", "mlp.hook_in")]
    saes = [named(sae.cpu(), model) for sae in saes]
    graph = circuits.trace(model, TOKENS[0, :2], size=8, reference=OTHER_TOKENS, units=saes, check=False)
    assert {"latents", "error"} <= set(graph.nodes["kind"])
    assert all(weight.is_cpu for sae in saes for weight in sae.parameters())
    return on_host(graph.edges["effect"])


def edge_effects(model):
    task = circuits.Task(TOKENS, OTHER_TOKENS, 3, 4)
    return on_host(circuits.effects(model, task, "edges", method="gradient").to_frame()["effect"])


ON_HOSTS_TENSORS = {
    "centroids": lambda model: lch.compute_centroids(model, TOKENS, Span(), attention_mask=torch.ones_like(TOKENS)),
    "cache": lambda model: lch.run_with_centroid_cache(model, {"input_ids": TOKENS})[-1]["mlp", 1],
    "trace": traced_with_saes,
    "edges": edge_effects,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("analysis", ON_HOSTS_TENSORS)
def test_tokens_and_saes_may_stay_on_the_cpu_beside_a_model_on_two_devices(analysis):
    model = zoo.plain("llama")
    expected = ON_HOSTS_TENSORS[analysis](model)
    with Accelerator(model, [*model.model.layers[1:], model.model.norm, model.lm_head]):
        with pytest.raises(RuntimeError, match="mixes tensors"):
            model(TOKENS)
        found = ON_HOSTS_TENSORS[analysis](model)
    assert error_of(found, expected) < 1e-3


@pytest.mark.slow
def test_no_process_group_is_left_as_the_default(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import torch, torch.distributed as dist, lch_lens as lch\n"
        "model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))\n"
        "for _ in range(2):\n"
        "    found = lch.neuron_attribution(model, list(torch.rand(4, 2)), batch_size=1, distributed=True)\n"
        "    assert found.settings.n_examples == 4 and not dist.is_initialized()\n"
        "dist.init_process_group('gloo')\n"
        # PyTorch can abort a script that exits with its group open, or while a gloo thread frees an exchange.
        "exchange = dist.all_reduce(total := torch.ones(1), async_op=True)\n"
        "exchange.wait()\n"
        "assert total == 2\n"
        "dist.destroy_process_group()\n"
    )
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *launch, script], check=True, timeout=120)


def test_the_command_installs_nothing_for_a_multimodal_model(monkeypatch, capsys):
    zoo.require_lens(3, 4)
    folder, installs = zoo.checkpoint("gemma3"), []
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setattr(subprocess, "check_call", installs.append)
    assert main(["sweep", folder, "a cat"]) != 0
    assert "torchvision is missing" in capsys.readouterr().err
    assert not installs


def test_prismas_own_image_transforms_are_used(monkeypatch):
    """ViT-Prisma 2 is only in its git repository, so its module is stood in for."""
    model, transforms = zoo.load("prisma"), types.ModuleType("vit_prisma.transforms")
    pixels, transforms.__path__ = zoo.example("vit")[0], []
    transforms.__spec__ = sys.modules["vit_prisma"].__spec__
    transforms.get_model_transforms = {"open-clip:tiny": lambda image: pixels}.get
    monkeypatch.setitem(sys.modules, transforms.__name__, transforms)
    monkeypatch.setattr(model.cfg, "model_name", "open-clip:tiny")
    found = lch.local_centroid(model, Image.new("RGB", (8, 8)), noise=0)
    assert torch.equal(found, lch.compute_centroids(model, zoo.placed(pixels[None]), Span()))


@pytest.mark.slow
def test_precision_that_was_inherited_still_is_after_a_call():
    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this torch has one setting")
    script = (
        "import torch, lch_lens as lch\n"
        "net = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))\n"
        "own = torch.backends\n"
        "for setting in ('none', 'tf32'):\n"
        "    own.fp32_precision = setting\n"
        "    lch.circuits.effects(net, lch.circuits.Task(torch.eye(2), -torch.eye(2), 0, 1))\n"
        "    for later in ('tf32', 'ieee'):\n"
        "        own.fp32_precision = later\n"
        "        assert own.cuda.matmul.fp32_precision == own.mkldnn.conv.fp32_precision == later\n"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)
