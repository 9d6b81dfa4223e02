"""Labelled texts and images for probes. A shift names a set to train a probe on, and another set to test it on."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from PIL import Image, ImageFilter

import lch_lens as lch

TEXT_SHIFTS = [
    *(("cities", other) for other in ("neg_cities", "cities_cities_conj", "cities_cities_disj", "sp_en_trans")),
    *(("cities", f"{other}_true_false") for other in ("companies", "common_claim", "counterfact")),
    ("larger_than", "smaller_than"),
    ("likely", "cities"),
    ("simple", "nounpp"),
]
IMAGE_SHIFTS = [("cifar", "blurred"), ("cifar", "grey"), ("cifar", "photos")]
_IMAGE_SIZE = (112, 112)
_CIFAR_VEHICLES = ("airplane", "automobile", "ship", "truck")
_FIRST_NON_ANIMAL = "n02666196"
"""The id of the abacus. ImageNet's classes with lower ids are animals."""


@dataclass
class LabelledSet:
    """Shuffled examples. Half are for training, a sixth for validation and a third for testing."""

    inputs: list
    labels: dict
    """Maps each label's name to an array of every example's class number."""
    is_only_tested: bool = False
    """Whether all the examples are for testing instead."""

    @property
    def train(self):
        return slice(0 if self.is_only_tested else len(self.inputs) // 2)

    @property
    def validation(self):
        return slice(self.train.stop, self.test.start)

    @property
    def test(self):
        return slice(0 if self.is_only_tested else 2 * len(self.inputs) // 3, len(self.inputs))


def draw_set(inputs, labels, size=300, *, is_only_tested=False):
    """Draw up to `size` distinct examples. If there is only one label, its classes are balanced."""
    table = pd.DataFrame({"input": inputs, **labels}).drop_duplicates("input").sample(frac=1, random_state=0)
    if len(labels) == 1:
        classes = table.groupby(next(iter(labels)))
        per_class = min(size // classes.ngroups, classes.size().min())
        table = classes.head(per_class).sample(frac=1, random_state=1)
    table = table[:size]
    class_numbers = {name: pd.factorize(table[name], sort=True)[0] for name in labels}
    return LabelledSet(table["input"].tolist(), class_numbers, is_only_tested)


def read_inputs_and_labels(path):
    """Return the texts or image paths of a file or folder, and their labels."""
    examples = list(lch.open_data(path).read())
    return [example.value for example in examples], [example.label for example in examples]


def text_sets(folder):
    """Return the sets of texts by name: true and false statements, the puzzle's, and the circuit tasks' prompts."""
    sets = {}
    for file in sorted(folder.glob("truth/*.csv")):
        texts, labels = read_inputs_and_labels(file)
        sets[file.stem] = draw_set(texts, {"truth": labels})
    texts, labels = read_inputs_and_labels(folder / "puzzle" / "train.jsonl")
    feature_names = pd.read_json(folder / "puzzle" / "feature_names.json")[0]
    sets["puzzle"] = draw_set(texts, dict(zip(feature_names, np.array(labels).T, strict=True)))
    for name in ("simple", "nounpp"):
        table = pd.read_json(folder / "circuits" / f"{name}_train.json", lines=True)
        sets[name] = draw_set(table["clean_prefix"], {"plural subject": table["case"].str.startswith("plural")})
    gender = pd.read_csv(folder / "circuits" / "gender-bias.csv")
    sets["gender"] = draw_set(gender["clean"], {"pronoun": gender["label"]})
    ioi_prompts = pd.read_csv(folder / "circuits" / "ioi.csv")["clean"]
    first_names = ioi_prompts.str.extract(r"(\w+) and \w+")[0]
    is_repeated = [text.count(name) > 1 for text, name in zip(ioi_prompts, first_names, strict=True)]
    sets["ioi"] = draw_set(ioi_prompts, {"first name repeats": is_repeated})
    years = pd.read_csv(folder / "circuits" / "greater-than.csv")
    sets["greater-than"] = draw_set(years["clean"], {"late year": years["correct_idx"] >= 50})
    return sets


def image_sets(folder, cifar_folder):
    """Return the sets of images by name: CIFAR-10, its test images blurred and in grey, and ImageNet photos."""

    def open_image(path):
        return Image.open(path).convert("RGB").resize(_IMAGE_SIZE, Image.Resampling.BICUBIC)

    def cifar_set(split, size, distort=lambda image: image):
        paths, classes = read_inputs_and_labels(cifar_folder / split)
        cifar = draw_set(paths, {"class": classes}, size, is_only_tested=split == "test")
        cifar.labels["animal"] = np.array([path.parent.name not in _CIFAR_VEHICLES for path in cifar.inputs], int)
        cifar.inputs = [distort(open_image(path)) for path in cifar.inputs]
        return cifar

    paths = sorted(folder.glob("photos/*"))
    photos = draw_set(paths, {"animal": [path.name < _FIRST_NON_ANIMAL for path in paths]})
    photos.inputs = [open_image(path) for path in photos.inputs]
    return {
        "cifar": cifar_set("train", 900),
        "blurred": cifar_set("test", 200, lambda image: image.filter(ImageFilter.GaussianBlur(3))),
        "grey": cifar_set("test", 200, lambda image: image.convert("L").convert("RGB")),
        "photos": photos,
    }
