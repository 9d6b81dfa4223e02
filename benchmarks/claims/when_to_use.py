"""Centroids against activations: one probe and one budget, at every layer, on every labelled set.

The probe is a ridge classifier on standardised features of the last token, or of the class token. Its penalty and its
layer are chosen on validation examples, for each task and kind of feature. A readout is taken to win clearly if, in
distribution, the interval of its lead over the plain centroid is above zero on every model.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import plotly.express as px
import torch
import transformers
from torch.nn import functional

from benchmarks.claims.ridge_probes import IN_DISTRIBUTION, REGIMES, probe_results
from benchmarks.common.labelled_sets import IMAGE_SHIFTS, TEXT_SHIFTS, image_sets, text_sets
from benchmarks.common.measure import show
from benchmarks.common.pictures import add_pictures_argument, save_picture
from lch_lens import Span
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.centroid_reads import Centroid
from lch_lens.engine.centroids.closed_form import mlp_centroid, neuron_gains
from lch_lens.engine.forward import run as run_pass
from lch_lens.engine.reads import Activation
from lch_lens.models import anatomy_of

MODELS = ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/dinov2-small"]
CONTRASTS = [
    *(("MLP centroid", other) for other in ("MLP output", "MLP input", "neurons", "residual stream")),
    ("block centroid", "residual stream"),
    ("MLP output + centroid", "MLP output"),
    ("residual + block centroid", "residual stream"),
    *((f"readout: {name}", "MLP centroid") for name in ("random", "top direction", "four directions", "own output")),
]
"""Pairs of kinds of feature. The second one's accuracy is subtracted from the first one's."""


def add_arguments(parser):
    parser.add_argument("data", type=Path, help="the folder with truth/, puzzle/, circuits/ and photos/")
    parser.add_argument("cifar", type=Path, help="the folder with CIFAR-10's train/ and test/")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument(
        "--results", type=Path, required=True, help="a folder for each model's results, which are reused"
    )
    add_pictures_argument(parser)


def normalise_image(image):
    """Return an image as DINOv2 takes it, with channels first and ImageNet's normalisation, but at its own size."""
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return ((torch.tensor(np.array(image)) / 255 - mean) / spread).permute(2, 0, 1)


def read_layers(anatomy, preprocessor, inputs):
    """Return, by layer and name, activations and block centroids at each text's last token or image's class token."""
    is_text = isinstance(inputs[0], str)
    pos = -1 if is_text else 0
    reads = {}
    for layer in range(anatomy.n_layers):
        mlp = anatomy.mlp(layer)
        block = anatomy.locate(Span.blocks(layer))
        sites = {"MLP input": mlp.start, "MLP output": mlp.end, "residual stream": block.end}
        reads |= {(layer, name): Activation(site) for name, site in sites.items()}
        reads[layer, "block centroid"] = Centroid(block, Request(end_pos=pos, pos=pos))  # That token's own centroid.
    # Texts run in order of length, so that little of a batch is padding.
    order = np.argsort([len(text) for text in inputs], kind="stable") if is_text else np.arange(len(inputs))
    batches_by_key = {key: [] for key in reads}
    for batch in Batches(preprocessor, [inputs[i] for i in order], 25):
        for (layer, name), read in run_pass(anatomy, batch, reads).items():
            rows = read.centroid if name == "block centroid" else read.layout.select(read.tensor, pos)
            batches_by_key[layer, name].append(rows)
    layers = [{} for _ in range(anatomy.n_layers)]
    for (layer, name), batches in batches_by_key.items():
        layers[layer][name] = torch.cat(batches)[order.argsort()]
    return layers


def features_of(hidden, read, n_train):
    """Return every kind of feature of one layer, from its MLP's hidden layer and what `read_layers` read there.

    The readouts' directions are the principal axes of the MLP's output, over the first `n_train` rows.
    """
    outputs = read["MLP output"]
    weights = hidden.weights()

    def project(linear):
        weight, bias = linear.map.read()
        return functional.linear(read["MLP input"], weight.T, bias)

    pre = project(hidden.pre)
    up = None if hidden.up is None else project(hidden.up)

    def centroid(readout):
        return mlp_centroid(neuron_gains(hidden, pre, up, readout @ weights.w_out.T), weights)

    centred = outputs[:n_train] - outputs[:n_train].mean(dim=0)
    top_eigenvectors = torch.linalg.eigh(centred @ centred.T).eigenvectors.flip(1)[:, :4]
    along_top_axes = [centroid(axis) for axis in top_eigenvectors.T @ centred]
    plain_centroid = centroid(torch.ones_like(outputs[0]))
    random_direction = torch.randn(outputs.shape[1], generator=torch.Generator().manual_seed(0)).to(outputs)
    return read | {
        "neurons": hidden.activation(pre) * (1 if up is None else up),
        "MLP centroid": plain_centroid,
        "MLP output + centroid": torch.cat([outputs, plain_centroid], dim=1),
        "residual + block centroid": torch.cat([read["residual stream"], read["block centroid"]], dim=1),
        "readout: random": centroid(random_direction),
        "readout: top direction": along_top_axes[0],
        "readout: four directions": torch.cat(along_top_axes, dim=1),
        "readout: own output": centroid(outputs),
    }


def probe_layer(hidden, reads, sets, shifts):
    """Yield a row for each kind of feature and `ProbeResult` at one layer. `reads` has that layer's tensors by set."""
    for name, labelled in sets.items():
        if labelled.is_only_tested:
            continue
        shifted_sets = {target: sets[target] for source, target in shifts if source == name}
        read = {}
        for kind, rows in reads[name].items():
            shifted_rows = [reads[target][kind][other.test] for target, other in shifted_sets.items()]
            read[kind] = torch.cat([rows, *shifted_rows])
        for kind, features in features_of(hidden, read, labelled.train.stop).items():
            for result in probe_results(features.cpu(), name, labelled, shifted_sets):
                yield {"kind": kind, **result._asdict()}


@torch.no_grad()
def probe_model(name, args):
    """Return a table of every probe's result on a model: on texts if it takes tokens, and otherwise on images."""
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager").to(args.device).float().eval()
    anatomy = anatomy_of(model)
    if "input_ids" in anatomy.argument_names:
        sets = text_sets(args.data)
        shifts = TEXT_SHIFTS
        preprocessor = Preprocessor(anatomy, max_tokens=128, kwargs={"prepend_bos": True, "use_cache": False})
    else:
        sets = image_sets(args.data, args.cifar)
        shifts = IMAGE_SHIFTS
        preprocessor = Preprocessor(anatomy, normalise_image)
    layers_by_set = {key: read_layers(anatomy, preprocessor, labelled.inputs) for key, labelled in sets.items()}
    rows = []
    for layer in range(anatomy.n_layers):
        reads = {key: layers[layer] for key, layers in layers_by_set.items()}
        rows += [{"layer": layer, **row} for row in probe_layer(anatomy.mlp(layer).hidden, reads, sets, shifts)]
    return pd.DataFrame(rows)


def right_at_best_layer(results):
    """Return, by regime, task and kind, the share of draws in which each test example is right at the best layer.

    The best layer has the highest validation accuracy. If several tie, the middle one is taken.
    """
    groups = ["regime", "task", "kind"]
    best = results[results["validation"] == results.groupby([*groups, "draw"])["validation"].transform("max")]
    tied_layers = best.groupby([*groups, "draw"])["right"]
    middle = tied_layers.apply(lambda tied: np.array(tied.iloc[len(tied) // 2], dtype=float))
    return middle.groupby(groups).apply(lambda draws: np.mean(draws.tolist(), axis=0))


def format_mean_and_interval(tasks):
    """Return the mean of tasks' scores in points, with a 95% interval for other test examples of the same tasks."""
    mean = np.mean([scores.mean() for scores in tasks])
    standard_error = np.sqrt(sum(scores.var(ddof=1) / len(scores) for scores in tasks)) / len(tasks)
    return f"{100 * mean:.1f} ± {100 * 1.96 * standard_error:.1f}"


def show_accuracies(name, results):
    """Print each kind of feature's accuracy in each regime, and the differences that `CONTRASTS` lists."""
    right = right_at_best_layer(results).unstack("kind")[results["kind"].unique()]
    differences = pd.DataFrame({f"{first} less {second}": right[first] - right[second] for first, second in CONTRASTS})
    accuracy_columns = {}
    difference_columns = {}
    for regime in REGIMES:
        tasks = right.loc[regime]
        accuracy_columns[f"{regime} ({len(tasks)} tasks)"] = tasks.apply(format_mean_and_interval)
        difference_columns[regime] = differences.loc[regime].apply(format_mean_and_interval)
    show(name, pd.DataFrame(accuracy_columns))
    show("Differences", pd.DataFrame(difference_columns))


def accuracy_by_layer(results):
    """Return each kind's mean accuracy in distribution at each layer, leaving out readouts and joined features."""
    results = results[(results["regime"] == IN_DISTRIBUTION) & ~results["kind"].str.contains("readout|[+]")]
    results = results.assign(accuracy=results["right"].map(np.mean))
    return results.groupby(["kind", "layer"], as_index=False)["accuracy"].mean()


def save_layer_curves(curves, path):
    """Draw accuracy against layer, with a line for each kind of feature and a panel for each model."""
    panels = {"facet_col": "model", "facet_col_spacing": 0.05}
    figure = px.line(curves, "layer", "accuracy", color="kind", template="simple_white", **panels)
    figure.update_xaxes(matches=None).update_yaxes(matches=None, showticklabels=True).update_layout(legend_title=None)
    figure.for_each_annotation(lambda note: note.update(text=note.text.removeprefix("model=")))
    save_picture(figure, path, width=1100, height=380)


def run(args):
    """Probe each model whose results aren't saved yet, and print every model's tables."""
    args.results.mkdir(exist_ok=True)
    curves = []
    for name in args.models:
        short_name = Path(name).name
        file = args.results / f"{short_name}.parquet"
        if not file.exists():
            probe_model(name, args).to_parquet(file)
        results = pd.read_parquet(file)
        show_accuracies(name, results)
        curves.append(accuracy_by_layer(results).assign(model=short_name))
    if args.pictures:
        save_layer_curves(pd.concat(curves), args.pictures / "layers.png")
