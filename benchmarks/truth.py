"""The paper's Figure 7: mass-mean probes fitted on `likely`, and tested on the other sets of The Geometry of Truth."""

from pathlib import Path

import pandas as pd

import lch_lens as lch
from benchmarks.measure import model_of, show
from benchmarks.pictures import add_pictures, save_picture


def add_arguments(parser):
    parser.add_argument("folder", type=Path, help="with likely.csv and the other sets")
    parser.add_argument("--model", default="openai-community/gpt2-large")
    parser.add_argument("--layer", type=int, help="default: three eighths of the way, as 12 is of Llama's 32")
    parser.add_argument("--train", type=int, default=1000, help="statements drawn from likely")
    parser.add_argument("--test", type=int, default=300, help="and from each other set")
    add_pictures(parser)


def sample(file, count):
    """Draw as many true as false, and sort them by length, so that little of a batch is padding."""
    table = pd.DataFrame([(example.value, example.label) for example in lch.open_data(file).read()])
    drawn = table.sample(frac=1, random_state=0).groupby(1).head(count // 2)
    return list(drawn.sort_values(0, key=lambda texts: texts.str.len()).itertuples(index=False, name=None))


def run(args):
    model = model_of(args)
    layer = 3 * model.cfg.n_layers // 8 if args.layer is None else args.layer
    tests = {file.stem: sample(file, args.test) for file in sorted(args.folder.glob("*.csv")) if file.stem != "likely"}
    train = sample(args.folder / "likely.csv", args.train)
    table = lch.probes.compare(model, train, tests, layer, centre_each=True, progress=False)
    scores = table.pivot_table(["accuracy", "auc"], "test", "kind", sort=False)
    show(f"Layer {layer} of {args.model}", pd.concat([scores, scores.mean().to_frame("mean").T]))
    if args.pictures:
        figure = lch.plots.probe_comparison(table).update_layout(
            title=f"Mass-mean probes at layer {layer} of {args.model}"
        )
        save_picture(figure, args.pictures / "truth.png", height=460)
