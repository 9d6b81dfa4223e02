"""Centroids against activations: one probe and one budget, at every layer, on every labelled set.

The probe is a ridge classifier on standardised features of the last token, or of the class token. Its penalty and its
layer are chosen on validation examples, for each task and kind of feature. A readout is taken to win clearly if, in
distribution, its interval against all ones is above zero on every model.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import plotly.express as px
import torch
import transformers
from torch.nn import functional

from benchmarks.common.labelled_sets import IMAGE_SHIFTS, TEXT_SHIFTS, image_sets, text_sets
from benchmarks.common.measure import show
from benchmarks.common.pictures import add_pictures, save_picture
from lch_lens import Span
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.centroid_reads import Centroid
from lch_lens.engine.centroids.closed_form import mlp_centroid, neuron_gains
from lch_lens.engine.forward import run as run_pass
from lch_lens.engine.reads import Activation
from lch_lens.models import anatomy_of

MODELS = ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/dinov2-small"]
PENALTIES = torch.tensor([1, 0.1, 10, 0.01, 0.001])
"""As shares of the number of features. Of equals, the first is taken."""
FEW, DRAWS = 8, 3
"""Labels for each class, and how many times they are drawn."""
REGIMES = ["in distribution", "few labels", "under shift"]
CONTRASTS = [
    *(("MLP centroid", other) for other in ("MLP output", "MLP input", "neurons", "residual stream")),
    ("block centroid", "residual stream"),
    ("MLP output + centroid", "MLP output"),
    ("residual + block centroid", "residual stream"),
    *((f"readout: {name}", "MLP centroid") for name in ("random", "top direction", "four directions", "own output")),
]


def add_arguments(parser):
    parser.add_argument("data", type=Path, help="the folder with truth/, puzzle/, circuits/ and photos/")
    parser.add_argument("cifar", type=Path, help="the folder with CIFAR-10's train/ and test/")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument(
        "--results", type=Path, required=True, help="a folder for each model's results, which are reused"
    )
    add_pictures(parser)


def read_set(anatomy, preprocessor, inputs):
    """Return, for each layer, what one pass gives of every example's token."""
    pos, layers, parts = -1 if isinstance(inputs[0], str) else 0, range(anatomy.n_layers), []
    reads = {}
    for layer in layers:
        mlp, block = anatomy.mlp(layer), anatomy.locate(Span.blocks(layer))
        sites = {"MLP input": mlp.start, "MLP output": mlp.end, "residual stream": block.end}
        reads |= {(layer, name): Activation(site) for name, site in sites.items()}
        reads[layer, "block centroid"] = Centroid(block, Request(end_pos=pos, pos=pos))  # That token's own.
    order = np.argsort([len(each) if isinstance(each, str) else 0 for each in inputs], kind="stable")
    for batch in Batches(preprocessor, [inputs[i] for i in order], 25):
        found = run_pass(anatomy, batch, reads).items()
        parts.append(
            {
                key: each.centroid if "centroid" in key[1] else each.layout.select(each.tensor, pos)
                for key, each in found
            }
        )
    return {key: torch.cat([part[key] for part in parts])[order.argsort()] for key in reads}


def features_of(hidden, read, n_train):
    """Return every kind of feature of one layer. Directions are fitted to the first `n_train` rows, without labels."""
    x, out, weights = read["MLP input"], read["MLP output"], hidden.weights()
    pre, up = (
        None if linear is None else functional.linear(x, linear.map.read()[0].T, linear.map.read()[1])
        for linear in (hidden.pre, hidden.up)
    )

    def centroid(v):
        return mlp_centroid(neuron_gains(hidden, pre, up, v @ weights.w_out.T), weights)

    centred = out[:n_train] - out[:n_train].mean(dim=0)
    top = [centroid(v) for v in torch.linalg.eigh(centred @ centred.T).eigenvectors.flip(1)[:, :4].T @ centred]
    ones = centroid(torch.ones_like(out[0]))
    return read | {
        "neurons": hidden.activation(pre) * (1 if up is None else up),
        "MLP centroid": ones,
        "MLP output + centroid": torch.cat([out, ones], dim=1),
        "residual + block centroid": torch.cat([read["residual stream"], read["block centroid"]], dim=1),
        "readout: random": centroid(torch.randn(out.shape[1], generator=torch.Generator().manual_seed(0)).to(out)),
        "readout: top direction": top[0],
        "readout: four directions": torch.cat(top, dim=1),
        "readout: own output": centroid(out),
    }


def predictions(x, train, targets, others):
    """Return the scores of ridge classifiers, [penalty, row, target], in the dual, since features outnumber
    examples."""
    spread, mean = torch.std_mean(x[train], dim=0)
    spread = spread + 1e-3 * spread.mean() + 1e-30
    fitted = (x[train] - mean) / spread
    sizes, axes = torch.linalg.eigh((fitted @ fitted.T).double() / x.shape[1])
    duals = axes @ ((axes.T @ (targets - targets.mean(dim=0)))[None] / (sizes + PENALTIES[:, None])[..., None])
    return (((others - mean) / spread) @ fitted.T).double() / x.shape[1] @ duals + targets.mean(dim=0)


def probed(x, name, own, shifted):
    """Yield each task's regime, its validation accuracy at the best penalty, and whether each test example is right.
    `x` has the rows of the set, and then the test rows of each shifted one, which are centred on their own mean."""
    train, validation, test = (torch.arange(len(own.inputs))[part] for part in own.parts)
    moved = [
        part - part.mean(dim=0) + x[train].mean(dim=0) for part in x[len(own.inputs) :].split([n for *_, n in shifted])
    ]
    others = torch.cat([x[validation], x[test], *moved])
    sizes = [len(validation), len(test), *map(len, moved)]
    labels = {label: torch.from_numpy(values) for label, values in own.labels.items()}
    targets = [functional.one_hot(y[train]).double() for y in labels.values()]
    every = predictions(x, train, torch.cat(targets, dim=1), others).split([each.shape[1] for each in targets], dim=2)
    for (label, y), scores in zip(labels.items(), every, strict=True):
        chosen, tested, *elsewhere = scores.argmax(dim=2).split(sizes, dim=1)
        accuracy, best = (chosen == y[validation]).double().mean(dim=1).max(dim=0)
        yield REGIMES[0], f"{name}: {label}", 0, float(accuracy), tested[best] == y[test]
        for (other, there, _), guesses in zip(shifted, elsewhere, strict=True):
            if label == next(iter(there.labels)):
                truth = torch.from_numpy(there.labels[label][there.parts[2]])
                yield REGIMES[2], f"{name} to {other}", 0, float(accuracy), guesses[best] == truth
        for draw in range(DRAWS):
            few = torch.cat([train[y[train] == each].roll(-draw * FEW)[:FEW] for each in y.unique()])
            guesses = predictions(x, few, functional.one_hot(y[few]).double(), others[: sum(sizes[:2])]).argmax(dim=2)
            accuracy_few, best_few = (guesses[:, : sizes[0]] == y[validation]).double().mean(dim=1).max(dim=0)
            yield REGIMES[1], f"{name}: {label}", draw, float(accuracy_few), guesses[best_few, sizes[0] :] == y[test]


@torch.no_grad()
def results_of(name, args):
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager").to(args.device).float().eval()
    anatomy, rows = anatomy_of(model), []
    if "input_ids" in anatomy.arguments:
        sets, shifts, preprocessor = (
            text_sets(args.data),
            TEXT_SHIFTS,
            Preprocessor(anatomy, max_tokens=128, kwargs={"prepend_bos": True, "use_cache": False}),
        )
    else:
        mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

        def pixels(image):
            return ((torch.tensor(np.array(image)) / 255 - mean) / spread).permute(2, 0, 1)

        sets, shifts, preprocessor = image_sets(args.data, args.cifar), IMAGE_SHIFTS, Preprocessor(anatomy, pixels)
    reads = {each: read_set(anatomy, preprocessor, own.inputs) for each, own in sets.items()}
    for layer in range(anatomy.n_layers):
        hidden = anatomy.mlp(layer).hidden
        for each, own in ((each, own) for each, own in sets.items() if not own.is_only_tested):
            parts = [(each, slice(None)), *((to, sets[to].parts[2]) for source, to in shifts if source == each)]
            kinds = [kind for number, kind in reads[each] if number == layer]
            read = {kind: torch.cat([reads[to][layer, kind][part] for to, part in parts]) for kind in kinds}
            shifted = [(to, sets[to], len(sets[to].inputs[part])) for to, part in parts[1:]]
            for kind, x in features_of(hidden, read, own.parts[0].stop).items():
                rows += [
                    (layer, kind, *found[:-1], found[-1].tolist()) for found in probed(x.cpu(), each, own, shifted)
                ]
    return pd.DataFrame(rows, columns=["layer", "kind", "regime", "task", "draw", "validation", "right"])


def chosen(results):
    """Return whether each test example is right at the layer that validates best; of equals, the middle one."""
    groups = ["regime", "task", "kind"]
    best = results[results["validation"] == results.groupby([*groups, "draw"])["validation"].transform("max")]
    middle = best.groupby([*groups, "draw"])["right"].apply(
        lambda tied: np.array(tied.iloc[len(tied) // 2], dtype=float)
    )
    return middle.groupby(groups).apply(lambda draws: np.mean(draws.tolist(), axis=0))


def with_interval(by_task):
    """Return the mean over tasks in points, with a 95% interval for other test examples of the same tasks."""
    error = np.sqrt(sum(each.var(ddof=1) / len(each) for each in by_task)) / len(by_task)
    return f"{100 * np.mean([each.mean() for each in by_task]):.1f} ± {196 * error:.1f}"


def run(args):
    args.results.mkdir(exist_ok=True)
    curves = []
    for name in args.models:
        if not (file := args.results / f"{Path(name).name}.parquet").exists():
            results_of(name, args).to_parquet(file)
        results = pd.read_parquet(file)
        right = chosen(results).unstack("kind")[results["kind"].unique()]
        counts = {regime: f"{regime} ({len(right.loc[regime])} tasks)" for regime in REGIMES}
        show(name, pd.DataFrame({title: right.loc[regime].apply(with_interval) for regime, title in counts.items()}))
        differences = pd.DataFrame({f"{a} less {b}": right[a] - right[b] for a, b in CONTRASTS})
        show("Differences", pd.DataFrame({regime: differences.loc[regime].apply(with_interval) for regime in REGIMES}))
        own = results[results["regime"] == REGIMES[0]]
        accuracy = own["right"].map(np.mean).groupby([own["kind"], own["layer"]]).mean().rename("accuracy")
        curves.append(accuracy.reset_index().assign(model=Path(name).name))
    if args.pictures:
        curves = pd.concat(curves).query("not kind.str.contains('readout|[+]')")
        figure = px.line(
            curves,
            "layer",
            "accuracy",
            color="kind",
            facet_col="model",
            facet_col_spacing=0.05,
            template="simple_white",
        )
        figure.update_xaxes(matches=None).update_yaxes(matches=None, showticklabels=True).update_layout(
            legend_title=None
        )
        figure.for_each_annotation(lambda note: note.update(text=note.text.removeprefix("model=")))
        save_picture(figure, args.pictures / "layers.png", width=1100, height=380)
