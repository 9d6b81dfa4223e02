"""An image's graph, against hooks by hand and edited pixels on the plain model."""

import json
from contextlib import ExitStack

import pytest
import torch
import transformers
from PIL import Image

from lch_lens import circuits
from lch_lens.reference.made_up_images import made_up_image
from tests import zoo
from tests.circuits.helpers import QUIET, logits_of, model_of

pytestmark = QUIET
# It has 2 by 3 patches, so that rows and columns can't be confused.
IMAGE, OTHER = zoo.noise(2, 3, 8, 12).double()
KWARGS = {"interpolate_pos_encoding": True}
PLAIN = zoo.plain("vit").double()
D_HEAD = zoo.D_MODEL // 2


def linears_of(model, layer):
    """A block's query, key, value and output, and then its MLP's two."""
    block = model.get_submodule(zoo.EVERY["vit"].blocks)[layer]
    return [module for module in block.modules() if isinstance(module, torch.nn.Linear)]


def reader_of(kind, layer):
    """The linear layer that reads a layer's heads or neurons."""
    return linears_of(PLAIN, layer)[3 if kind == "heads" else 5]


def vit_with(**options):
    config = transformers.ViTConfig(**zoo.EVERY["vit"].options | options)
    return zoo.placed(zoo.randomised(transformers.ViTForImageClassification(config)), torch.float32)


def entries_of(unit):
    return slice(unit.index * D_HEAD, (unit.index + 1) * D_HEAD) if unit.kind == "heads" else [unit.index]


def run(images, units=(), values=()):
    """Return the metric, and what each unit's reader was given. Units take their `values`, unless those are None."""
    seen = {}

    def hook(unit, value):
        def edit(_, args):
            tensor = args[0].clone()
            if value is not None:
                tensor[..., entries_of(unit)] = value
            seen[unit] = tensor[..., entries_of(unit)]
            return tensor

        return reader_of(unit.kind, unit.layer).register_forward_pre_hook(edit)

    with ExitStack() as hooks:
        for unit, value in zip(units, values or [None] * len(units), strict=True):
            hooks.enter_context(hook(unit, value))
        logits = PLAIN(torch.stack(images), **KWARGS).logits
    return (logits[:, 3] - logits.mean(dim=1)).mean(), [seen[unit] for unit in units]


def with_patches_of(other, positions):
    inside = torch.zeros(7).index_fill(0, torch.tensor(list(positions)), 1)[1:].view(2, 3)
    return other.where(torch.kron(inside, torch.ones(4, 4)).bool(), IMAGE)


@pytest.mark.parametrize("counterfactual", [None, OTHER])
def test_pooled_units_and_regions_are_those_of_the_plain_model(counterfactual, tmp_path):
    model = model_of("module", "vit")
    options = {"counterfactual": None if counterfactual is None else counterfactual[None].float(), **KWARGS}
    circuits.trace(model, IMAGE[None].float(), 3, size=6, seed=1, **options).save(tmp_path / "graph")
    graph = circuits.Graph.load(tmp_path / "graph")
    nodes = graph.nodes
    assert nodes["position"].isna().all()

    others = [made_up_image(IMAGE, number) for number in range(4, 8)] if counterfactual is None else [OTHER]
    units = list(nodes[nodes["kind"] != "tokens"][["kind", "layer", "index"]].itertuples())
    assert {unit.kind for unit in units} == {"heads", "neurons"}
    whole, values = run([IMAGE], units)
    baselines = [value.mean(dim=(0, 1)) if counterfactual is None else value for value in run(others, units)[1]]
    for unit, value, baseline in zip(units, values, baselines, strict=True):
        assert nodes["measured"][unit.Index] == pytest.approx(
            (whole - run([IMAGE], [unit], [baseline])[0]).item(), abs=1e-5
        )
        change = (value - baseline)[0].detach()
        step = torch.zeros(len(change), 1, dtype=torch.float64, requires_grad=True)
        (effects,) = torch.autograd.grad(run([IMAGE], [unit], [value.detach() + step * change])[0], step)
        patches = graph.patches[graph.patches["node"] == unit.Index]
        sizes = change.norm(dim=1) if unit.kind == "heads" else change[:, 0]
        assert patches["change"].tolist() == pytest.approx(sizes.tolist(), abs=1e-5)
        assert patches["effect"].tolist() == pytest.approx(effects[:, 0].tolist(), abs=1e-5)
        assert nodes["effect"][unit.Index] == pytest.approx(effects.sum().item(), abs=1e-5)

    without_graph = run([IMAGE], units, baselines)[0].item()
    assert graph.checks["measured"][0] == pytest.approx(whole.item() - without_graph, abs=1e-5)
    with graph.knockout(model, **KWARGS):
        logits = logits_of(model(IMAGE[None].to(model.device, model.dtype), **KWARGS))[0]
    assert (logits[3] - logits.mean()).item() == pytest.approx(without_graph, abs=1e-5)
    assert not graph.to_circuit(by_position=True).by_position

    regions = graph.regions.groupby("node")["position"].agg(list)
    assert sorted(regions.sum()) == list(range(1, 7))
    assert nodes["token"][regions.index].is_unique

    def fall_without(positions):
        return (whole - run([with_patches_of(other, positions) for other in others])[0]).item()

    assert nodes["measured"][regions.index].tolist() == pytest.approx(regions.map(fall_without).tolist(), abs=1e-5)
    both = graph.regroup(model, {"both": regions.index[:2]}).groups["measured"]["both"]
    assert both == pytest.approx(fall_without(regions.iloc[:2].sum()), abs=1e-5)
    graph.to_neuronpedia(tmp_path / "graph.json")
    assert len(json.loads((tmp_path / "graph.json").read_text())["nodes"]) == len(nodes) + 1


def test_with_every_unit_in_the_graph_a_pooled_effect_is_the_sum_of_its_edges():
    options = {"counterfactual": OTHER[None].float(), "check": False, **KWARGS}
    nodes = circuits.trace(model_of("module", "vit"), IMAGE[None].float(), 3, size=1000, **options).nodes
    assert len(nodes) == zoo.N_LAYERS * (2 + zoo.D_MLP) + 5
    assert nodes["rest"].abs().max() < 1e-4 * nodes["effect"].abs().max()


def test_a_region_follows_an_object_and_one_that_the_counterfactual_shares_is_left_out():
    model = vit_with(image_size=24)
    background = torch.full((1, 3, 24, 24), -1.0)
    image = background.clone()
    image[..., :8, 16:] = 1
    image[..., 8:12, 20:] = 1
    graph = circuits.trace(model, image, size=2, counterfactual=background)
    assert graph.nodes["token"][graph.nodes["kind"] == "tokens"].tolist() == ["region at the top right"]
    names = [graph.tokens[position] for position in graph.regions["position"]]
    assert names == ["patch 0,4", "patch 0,5", "patch 1,4", "patch 1,5", "patch 2,5"]


def test_a_neuron_that_fires_on_one_patch_of_every_image_is_left_out():
    model, last = vit_with(), zoo.N_LAYERS - 1
    *_, into_neurons, out_of_neurons = linears_of(model, last)
    with torch.no_grad():
        # In the last layer it can't reach the class token. Only its mean would, and would lower the class a lot.
        model.vit.embeddings.position_embeddings[0, 2, 0] = 1000
        model.get_submodule(zoo.EVERY["vit"].blocks)[last].layernorm_after.reset_parameters()
        into_neurons.weight[0] = 100 * torch.eye(zoo.D_MODEL)[0]
        into_neurons.bias[0] = 20 - 100 * (zoo.D_MODEL - 1) ** 0.5
        out_of_neurons.weight[:, 0] = model.classifier.weight.mean(dim=0) - model.classifier.weight[3]

    image = zoo.placed(IMAGE[None, ..., :8], torch.float32)
    graph = circuits.trace(model, image, 3, size=2, units="neurons")
    neurons = graph.nodes[graph.nodes["kind"] == "neurons"].set_index(["layer", "index"])["measured"]
    assert (last, 0) not in neurons

    with torch.no_grad():  # It fires at 20 on one position of five, so its mean is 4.
        into_neurons.weight[0] = 0
        into_neurons.bias[0] = 4
    logits = model(image).logits[0]
    assert graph.metric - (logits[3] - logits.mean()) > neurons.max()


def test_a_grey_image_whose_class_shares_its_name():
    model = vit_with(num_channels=1)
    model.config.id2label = dict.fromkeys("01234", "crane")
    kind = transformers.ViTImageProcessor if zoo.IS_TRANSFORMERS_4 else transformers.ViTImageProcessorPil
    processor = kind(size={"height": 8, "width": 8}, image_mean=[0.5], image_std=[0.25])
    grey = 4 * torch.arange(64, dtype=torch.uint8, device="cpu").view(8, 8)
    graph = circuits.trace(model, Image.fromarray(grey.numpy()), size=2, processor=processor)

    pixels = zoo.placed((grey[None, None] / 255 - 0.5) / 0.25, torch.float32)
    probability, number = model(pixels).logits[0].softmax(dim=0).max(dim=0)
    assert graph.probability == pytest.approx(probability.item(), abs=1e-5)
    assert f"The answer 'crane ({number})'" in graph.finding
