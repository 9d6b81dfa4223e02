"""Labelled sets, as the tasks and the shifts of `when_to_use`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from PIL import Image, ImageFilter

import lch_lens as lch

SIZE, SIDE = 300, 112
TEXT_SHIFTS = [
    *(("cities", other) for other in ("neg_cities", "cities_cities_conj", "cities_cities_disj", "sp_en_trans")),
    *(("cities", f"{other}_true_false") for other in ("companies", "common_claim", "counterfact")),
    ("larger_than", "smaller_than"),
    ("likely", "cities"),
    ("simple", "nounpp"),
]
IMAGE_SHIFTS = [("cifar", "blurred"), ("cifar", "grey"), ("cifar", "photos")]
_VEHICLES = ("airplane", "automobile", "ship", "truck")
_FIRST_THING = "n02666196"
"""ImageNet's classes are animals up to the abacus."""


@dataclass
class LabelledSet:
    """In a random order: half is for training, a sixth for validation and a third for testing."""

    inputs: list
    labels: dict
    is_only_tested: bool = False

    @property
    def parts(self):
        n = len(self.inputs)
        if self.is_only_tested:
            return slice(0), slice(0), slice(n)
        return slice(n // 2), slice(n // 2, 2 * n // 3), slice(2 * n // 3, n)


def drawn(inputs, labels, size=SIZE, **options):
    """Draw distinct examples; if there is one label, as many of each class."""
    table = pd.DataFrame({"input": inputs, **labels}).drop_duplicates("input").sample(frac=1, random_state=0)
    if len(labels) == 1:
        groups = table.groupby(next(iter(labels)))
        table = groups.head(min(size // groups.ngroups, groups.size().min())).sample(frac=1, random_state=1)
    table = table[:size]
    return LabelledSet(
        table["input"].tolist(), {name: pd.factorize(table[name], sort=True)[0] for name in labels}, **options
    )


def read(path):
    return zip(*((example.value, example.label) for example in lch.open_data(path).read()), strict=True)


def text_sets(folder):
    sets = {}
    for file in sorted(folder.glob("truth/*.csv")):
        texts, labels = read(file)
        sets[file.stem] = drawn(texts, {"truth": labels})
    texts, labels = read(folder / "puzzle" / "train.jsonl")
    names = pd.read_json(folder / "puzzle" / "feature_names.json")[0]
    sets["puzzle"] = drawn(texts, dict(zip(names, np.array(labels).T, strict=True)))
    for name in ("simple", "nounpp"):
        table = pd.read_json(folder / "circuits" / f"{name}_train.json", lines=True)
        sets[name] = drawn(table["clean_prefix"], {"plural subject": table["case"].str.startswith("plural")})
    gender, ioi, years = (
        pd.read_csv(folder / "circuits" / f"{name}.csv") for name in ("gender-bias", "ioi", "greater-than")
    )
    sets["gender"] = drawn(gender["clean"], {"pronoun": gender["label"]})
    first_names = ioi["clean"].str.extract(r"(\w+) and \w+")[0]
    is_repeated = [text.count(name) > 1 for text, name in zip(ioi["clean"], first_names, strict=True)]
    sets["ioi"] = drawn(ioi["clean"], {"first name repeats": is_repeated})
    sets["greater-than"] = drawn(years["clean"], {"late year": years["correct_idx"] >= 50})
    return sets


def image_sets(folder, cifar):
    def opened(path):
        return Image.open(path).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC)

    def of_cifar(part, size, change=lambda image: image, **options):
        paths, classes = read(cifar / part)
        own = drawn(paths, {"class": classes}, size, **options)
        own.labels["animal"] = np.array([path.parent.name not in _VEHICLES for path in own.inputs]).astype(int)
        own.inputs = [change(opened(path)) for path in own.inputs]
        return own

    paths = sorted(folder.glob("photos/*"))
    photos = drawn(paths, {"animal": [path.name < _FIRST_THING for path in paths]})
    photos.inputs = list(map(opened, photos.inputs))
    return {
        "cifar": of_cifar("train", 900),
        "blurred": of_cifar("test", 200, lambda image: image.filter(ImageFilter.GaussianBlur(3)), is_only_tested=True),
        "grey": of_cifar("test", 200, lambda image: image.convert("L").convert("RGB"), is_only_tested=True),
        "photos": photos,
    }
