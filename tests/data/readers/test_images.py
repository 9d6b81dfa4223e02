import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import lch_lens as lch
from lch_lens.data.readers.images import decode_image
from tests import zoo
from tests.settings import assert_close

GREY = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
RGB = np.stack([GREY, GREY[::-1], 255 - GREY], axis=-1)


def pixels(folder):
    return [np.asarray(decode_image(example)) for example in lch.open_data(folder).read()]


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view.
    alpha = np.full((6, 8, 1), 255, dtype=np.uint8)
    alpha[0] = 0
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "a.PNG", exif=exif)
    Image.fromarray(GREY).save(tmp_path / "b.png")
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "c.tiff")
    Image.fromarray(np.concatenate([RGB, alpha], axis=-1)).save(tmp_path / "d.png")
    grey = np.stack([GREY] * 3, axis=-1)
    for image, expected in zip(pixels(tmp_path), [RGB, grey, grey, np.where(alpha, RGB, 255)], strict=True):
        assert np.array_equal(image, expected)


def test_subfolders_are_classes_and_strays_are_mentioned(tmp_path):
    for name in ("dog/1.JPG", "cat/2.jpeg", "cat/1.png", "cat/._1.png", ".ipynb_checkpoints/x.png", "__MACOSX/x.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(RGB).save(tmp_path / name)
    for name in ("notes.txt", "cat/Thumbs.db", ".DS_Store"):
        (tmp_path / name).write_text("x")
    with pytest.warns(UserWarning, match=r"1, such as \['notes.txt'\]"):
        found = [(example.name, example.label) for example in lch.open_data(tmp_path).read()]
    assert found == [("cat/1.png", "cat"), ("cat/2.jpeg", "cat"), ("dog/1.JPG", "dog")]
    (tmp_path / "notes.txt").rename(tmp_path / "loose.png")
    with pytest.raises(lch.DataError, match=r"loose.png has no class"):
        lch.open_data(tmp_path)


@pytest.mark.parametrize("kept", [0, 10, 400])
def test_a_corrupt_image_is_named(tmp_path, kept):
    Image.fromarray(np.tile(RGB, (20, 20, 1))).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:kept])
    with pytest.raises(lch.DataError, match=r"cut.jpg can't be read"):
        pixels(tmp_path)


def test_a_folder_without_images(tmp_path):
    with pytest.raises(lch.DataError, match="no images"):
        lch.open_data(tmp_path)


def test_a_model_with_one_channel_is_given_grey_images(tmp_path):
    config = transformers.ViTConfig(**zoo.EVERY["vit"].options, num_channels=1)
    model = zoo.placed(zoo.randomised(transformers.ViTForImageClassification(config)))
    kind = transformers.ViTImageProcessor if zoo.IS_TRANSFORMERS_4 else transformers.ViTImageProcessorPil
    processor = kind(size={"height": 8, "width": 8}, image_mean=[0.5], image_std=[0.25])
    grey = np.resize(GREY, (8, 8))
    colour = Image.fromarray(np.stack([grey, grey.T, grey], axis=-1))

    def centroids(input, processor=None):
        return lch.local_centroid(model, input, noise=0, n_samples=1, processor=processor)

    def by_hand(values):
        return (torch.tensor(np.array(values)).view(1, 8, 8) / 255 - 0.5) / 0.25

    for image, prepare, values in (
        (Image.fromarray(grey), processor, grey),
        (colour, processor, colour.convert("L")),
        (Image.fromarray(grey), by_hand, grey),
        (colour, lambda image: by_hand(image.getchannel("G")), grey.T.copy()),
    ):
        assert_close(centroids(image, prepare), centroids(zoo.placed(by_hand(values)[None])))
    with pytest.raises(lch.CentroidError, match="one number each in image_mean"):
        centroids(colour, kind(size={"height": 8, "width": 8}))

    for number in range(8):
        Image.fromarray(np.roll(grey, number)).save(tmp_path / f"{number}.png")
    sizes = {"d_sae": 8, "k": 2, "training_tokens": 32, "train_batch_size": 8}
    sae = lch.train_sae(model, tmp_path, lch.Span.mlp(0), processor=processor, progress=False, **sizes)
    assert sae.cfg.d_in == zoo.D_MODEL
