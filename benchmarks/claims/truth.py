"""The paper's Figure 7: mass-mean probes fitted on `likely`, and tested on the other sets of The Geometry of Truth.
As a control for whether the model holds truth at all, the same probes are fitted on `cities`."""

import tempfile
from pathlib import Path

import pandas as pd

import lch_lens as lch
from benchmarks.common.measure import model_of, show
from benchmarks.common.pictures import add_pictures, save_picture
from lch_lens.models import anatomy_of


def add_arguments(parser):
    parser.add_argument("folder", type=Path, help="with likely.csv and the other sets")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument(
        "--layers", type=int, nargs="+", help="default: three eighths of the way, as 12 is of Llama's 32, and 0.6"
    )
    parser.add_argument("--train", type=int, default=400, help="statements drawn from likely, and from cities")
    parser.add_argument("--test", type=int, default=150, help="and from each other set")
    add_pictures(parser)


def sample(file, count, *, last=False):
    """Draw as many true as false, and sort them by length, so that little of a batch is padding."""
    table = pd.DataFrame([(example.value, example.label) for example in lch.open_data(file).read()])
    groups = table.sample(frac=1, random_state=0).groupby(1)
    drawn = (groups.tail if last else groups.head)(count // 2)
    return list(drawn.sort_values(0, key=lambda texts: texts.str.len()).itertuples(index=False, name=None))


def run(args):
    model = model_of(args)
    n_layers = anatomy_of(model).n_layers
    spans = list(map(lch.Span.mlp, args.layers or [3 * n_layers // 8, 3 * n_layers // 5]))
    with tempfile.TemporaryDirectory() as folder:

        def stored(name, rows):
            return lch.extract(model, rows, spans, Path(folder, name), tokens="last", activations=True, progress=False)

        files = [file for file in sorted(args.folder.glob("*.csv")) if file.stem != "likely"]
        tests = {file.stem: stored(file.stem, sample(file, args.test)) for file in files}
        for name in ("cities", "likely"):
            train = stored(f"train-{name}", sample(args.folder / f"{name}.csv", args.train, last=True))
            table = lch.probes.compare(model, train, tests, centre_each=True, progress=False)
            scores = table.pivot_table("accuracy", "test", ["layer", "kind"], sort=False)
            show(f"Accuracy, fitted on {name}", pd.concat([scores, scores.agg(["mean", "sem"])]))
    if args.pictures:
        figure = lch.plots.probe_comparison(table[table["layer"] == table["layer"].max()])
        title = f"Mass-mean probes fitted on likely, at layer {table['layer'].max()} of {Path(args.model).name}"
        save_picture(figure.update_layout(title=title), args.pictures / "truth.png", height=460)
