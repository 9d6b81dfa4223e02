"""The paper's Figure 7: mass-mean probes fitted on `likely`, and tested on the other sets of The Geometry of Truth.
As a control for whether the model holds truth at all, the same probes are fitted on `cities`."""

import tempfile
from pathlib import Path

import pandas as pd

import lch_lens as lch
from benchmarks.common.labelled_sets import read_inputs_and_labels
from benchmarks.common.measure import model_of, show
from benchmarks.common.pictures import add_pictures_argument, save_picture
from lch_lens.models import anatomy_of


def add_arguments(parser):
    """Add this benchmark's arguments to its command."""
    parser.add_argument("folder", type=Path, help="with likely.csv and the other sets")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument(
        "--layers", type=int, nargs="+", help="default: at 3/8 of the depth, as the paper's 12 of 32, and at 3/5"
    )
    parser.add_argument("--train", type=int, default=400, help="statements drawn from likely, and from cities")
    parser.add_argument("--test", type=int, default=150, help="statements drawn from each test set")
    add_pictures_argument(parser)


def draw_statements(file, count, *, from_end=False):
    """Return (text, label) pairs, half of them true, sorted by length so that little of a batch is padding.

    Training takes them `from_end` of the shuffled file, and testing from its start, to keep the two apart.
    """
    texts, labels = read_inputs_and_labels(file)
    classes = pd.DataFrame({"text": texts, "label": labels}).sample(frac=1, random_state=0).groupby("label")
    drawn = classes.tail(count // 2) if from_end else classes.head(count // 2)
    return list(drawn.sort_values("text", key=lambda column: column.str.len()).itertuples(index=False, name=None))


def run(args):
    """Fit probes on `cities` and then on `likely`, and print their accuracy on every test set."""
    model = model_of(args)
    n_layers = anatomy_of(model).n_layers
    layers = args.layers or [3 * n_layers // 8, 3 * n_layers // 5]
    spans = [lch.Span.mlp(layer) for layer in layers]
    with tempfile.TemporaryDirectory() as folder:

        def extract(name, rows):
            return lch.extract(model, rows, spans, Path(folder, name), tokens="last", activations=True, progress=False)

        files = [file for file in sorted(args.folder.glob("*.csv")) if file.stem != "likely"]
        tests = {file.stem: extract(file.stem, draw_statements(file, args.test)) for file in files}
        for name in ("cities", "likely"):
            train = extract(f"train-{name}", draw_statements(args.folder / f"{name}.csv", args.train, from_end=True))
            table = lch.probes.compare(model, train, tests, centre_each=True, progress=False)
            scores = table.pivot_table("accuracy", "test", ["layer", "kind"], sort=False)
            show(f"Accuracy, fitted on {name}", pd.concat([scores, scores.agg(["mean", "sem"])]))
    if args.pictures:
        deepest = table["layer"].max()
        figure = lch.plots.probe_comparison(table[table["layer"] == deepest])
        title = f"Mass-mean probes fitted on likely, at layer {deepest} of {Path(args.model).name}"
        save_picture(figure.update_layout(title=title), args.pictures / "truth.png", height=460)
