"""The network sees all of an image, on the scale that it was trained on, and is never scored on what it trained on."""

import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch.testing import assert_close

from outheads import RECIPES, head_learner, image_dls, mask_dls, open_model
from outheads.data.dls import for_backbone
from outheads.data.reader import Framing, Reader
from outheads.models.backbone import as_backbone
from outheads.models.expects import Expects
from outheads.recipes import Recipe
from outheads.study.api import train_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RNG = np.random.default_rng(0)


def pictures(n, side=32):
    """Smooth grey bytes, from 20 to 220."""
    x = gaussian_filter(RNG.random((n, side, side)), (0, 2, 2))
    x -= x.min((1, 2), keepdims=True)
    return (20 + 200 * x / x.max((1, 2), keepdims=True)).astype(np.uint8)


def labelled(images):
    return list(images), ["ab"[i % 2] for i in range(len(images))]


def loaders(**splits):
    return image_dls({name: labelled(images) for name, images in splits.items()}, progress=False)


def save(pixels, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


# Framing


@pytest.mark.parametrize("arch", [None, "vit_tiny_patch16_224"])
def test_images_of_any_shape_are_seen_whole(arch):
    images = [np.array(Image.fromarray(x).resize(RNG.integers(20, 120, 2))) for x in pictures(8)]
    dls = loaders(train=images[:4], valid=images[4:])
    dls = for_backbone(dls, as_backbone(arch, pretrained=False)) if arch else dls
    reader = dls.valid_ds.reader
    how = Image.Resampling[(reader.interpolation or "bilinear").upper()]
    expected = np.array([Image.fromarray(image).resize(reader.size[::-1], how) for image in images[4:]], float)
    for ds in dls.valid_ds, dls.test_dl(images[4:]).dataset:
        assert np.abs(ds.images[:, 0].numpy() - expected).max() <= 2


@pytest.mark.parametrize("interpolation", [None, "bilinear", "bicubic"])
@pytest.mark.parametrize("side", [9, 16, 50])
def test_a_square_is_framed_as_a_crop_would_frame_it(interpolation, side):
    image = torch.randint(256, (3, side, side), dtype=torch.uint8)
    whole = Framing.of((16, 16), Recipe(), Expects((16, 16), interpolation=interpolation))
    for each in image, image.int() * 9, image / 255:
        assert torch.equal(whole.framed(each), Framing((16, 16), interpolation=interpolation).framed(each))


def test_the_papers_crops_stay():
    expects = Expects((224, 224), interpolation="bicubic")
    assert Framing.of((224, 224), RECIPES["cub200"], expects) == Framing((224, 224), True, (256, 480), True, clip=False)


def test_a_strip_is_refused_before_it_fills_the_memory():
    strip = np.zeros((1, 60000), np.uint8)
    assert Reader((224, 224), squash=True, interpolation="bicubic").decode(strip).shape == (1, 224, 224)
    with pytest.raises(ValueError, match="60,000 by 1 pixels it is too long"):
        Reader((224, 224), interpolation="bicubic").decode(strip)


# Copies across a source's own splits


@pytest.mark.parametrize("per_class", [None, 6])
def test_copies_leave_the_earlier_set(per_class):
    x = pictures(24)
    train = [*x[:10], x[20], x[15, :, ::-1]]  # a test image, and a validation image mirrored
    source = {"train": labelled(train), "valid": labelled([*x[14:19], x[21]]), "test": labelled(x[20:])}
    with pytest.warns(UserWarning) as caught:
        dls = image_dls(source, per_class=per_class, progress=False)
    for dl, expected in zip(dls.loaders, [x[:10], x[14:19], x[20:]], strict=True):
        np.testing.assert_array_equal(dl.dataset.images[:, 0], expected)
    general = [str(each.message).partition("such as")[0] for each in caught]
    assert [text[:12] for text in general] == ["1 validation", "2 training i"] and "[" not in "".join(general)


def test_validation_that_repeats_the_test_set_is_drawn_anew():
    x = pictures(14)
    with pytest.warns(UserWarning, match="4 validation image.* left out"):
        dls = loaders(train=x[:10], valid=x[10:], test=x[10:])
    assert [len(dl.dataset) for dl in dls.loaders] == [8, 2, 4]


def test_a_class_that_is_all_copies_is_refused():
    x = pictures(10)
    with pytest.raises(ValueError, match="5 training image.*copies.*a class has nothing to train on"):
        loaders(train=x, test=x[::2])


def test_splits_that_are_numbered_alike_share_no_picture():
    for name in ["train/{}/{}.png", "train/{}/{}_aug.png", "valid/{}/{}.png"]:
        for i, x in enumerate(pictures(6)):
            save(x, "data/" + name.format("ab"[i % 2], i))
    assert len(image_dls("data", progress=False).train_ds) == 12


def test_too_few_pictures_are_said_to_be_copies():
    with pytest.raises(ValueError, match="12 images show only 2 picture"):
        loaders(train=np.tile(pictures(2), (6, 1, 1)))


# Scales

DEPTHS = {
    "8 bits": lambda x: x,
    "long": lambda x: x.astype(np.int64),
    "unit": lambda x: x / 255,
    "12 bits": lambda x: x.astype(np.uint16) * 16,
    "12 bits as floats": lambda x: x * 16.0,
    "16 bits": lambda x: x.astype(np.uint16) * 257,
    "Hounsfield": lambda x: x * 8.0 - 1000,
}
ALIKE = [(depth, depth) for depth in DEPTHS] + [("12 bits", "12 bits as floats"), ("12 bits as floats", "12 bits")]
ALIKE += [(a, b) for a in ("8 bits", "unit") for b in ("8 bits", "long", "unit", "16 bits") if a != b]
ALIKE += [("16 bits", "8 bits"), ("16 bits", "unit"), ("long", "8 bits")]
REFUSED = [("12 bits", b) for b in ("8 bits", "unit", "16 bits", "long")]
REFUSED += [(a, "12 bits") for a in ("8 bits", "unit", "16 bits", "long")] + [("8 bits", "Hounsfield")]


@pytest.mark.parametrize(("trained", "given"), ALIKE)
def test_one_reading_gives_the_same_pixels(trained, given):
    x = pictures(10)
    dls = loaders(train=DEPTHS[trained](x[:6]), valid=DEPTHS[trained](x[6:]))
    as_test_set = loaders(train=DEPTHS[trained](x[:6]), valid=DEPTHS[given](x[6:])).valid_ds
    for ds in as_test_set, dls.test_dl(DEPTHS[given](x[6:])).dataset:
        assert_close(ds.images.float(), dls.valid_ds.images.float(), atol=0.01, rtol=0)


@pytest.mark.parametrize(("trained", "given"), REFUSED)
def test_another_scale_is_refused_by_name_and_range(trained, given):
    x = pictures(10)
    dls, new = loaders(train=DEPTHS[trained](x[:6]), valid=DEPTHS[trained](x[6:])), DEPTHS[given](x[6:])
    found = "8 bits" if given == "8 bits" else re.escape(f"from {new[0].min():g} to {new[0].max():g}")
    with pytest.raises(ValueError, match=f"item 0.*has (values )?{found}"):
        dls.test_dl(new)
    with pytest.raises(ValueError, match="4 of 4 validation image.*another scale"):
        loaders(train=DEPTHS[trained](x[:6]), valid=new)


def test_dark_and_bright_images_of_the_same_scale_are_read():
    x = pictures(10).astype(np.uint16) * 8
    dls = loaders(train=x[:6], valid=x[6:])
    hot = x[0].copy()
    hot[3, 3] = 65535
    dls.test_dl([x[0] // 3, np.full_like(hot, 4095), hot])
    for images in [x[0] // 50], [*x[:4], np.zeros_like(hot)]:
        with pytest.warns(UserWarning, match="1 of . new image.*far darker"):
            assert len(dls.test_dl(images).dataset) == len(images)
    x[:6:2] //= 50  # a class of dark images
    loaders(train=x[:6], valid=x[6:]).test_dl(x[6:] // 50)


def test_small_bright_spots_are_not_taken_for_darkness():
    x = RNG.integers(50, size=(10, 64, 64), dtype=np.uint16)
    x[RNG.random(x.shape) < 0.005] = 4000
    image_dls({"train": labelled(x[:6]), "valid": labelled(x[6:])}, size=4, progress=False).test_dl(x)


def test_a_model_file_remembers_its_scale():
    x = pictures(10)
    train_model(labelled(DEPTHS["16 bits"](x)), "model.safetensors", arch="small", size=8, epochs=1, progress=False)
    with pytest.raises(ValueError, match="another scale"):
        open_model("model.safetensors").dls.test_dl(DEPTHS["12 bits"](x))


def test_another_loader_gets_the_learners_scale():
    x = DEPTHS["12 bits"](pictures(16))
    learn = head_learner(loaders(train=x[:6], valid=x[6:8]), "small")
    outside = loaders(train=x[8:12] // 2, valid=x[12:]).valid
    outside.after_batch = learn.dls.valid.after_batch
    assert_close(learn.get_preds(dl=outside)[0], learn.get_preds(dl=learn.dls.test_dl(x[12:]))[0])
    with pytest.raises(ValueError, match="another scale"):
        learn.get_preds(dl=loaders(train=x[8:12] * 16, valid=x[12:] * 16).valid)


@pytest.mark.parametrize(("trained", "given"), [("8 bits", "16 bits"), ("12 bits", "8 bits"), ("8 bits", "12 bits")])
def test_slices_to_segment_are_scaled_as_in_training(trained, given):
    x = pictures(6)
    for i, image in enumerate(x):
        folder, depth = ("home", trained) if i < 5 else ("away", given)
        save(DEPTHS[depth](image), f"{folder}/images/{i}.png")
        save((image > 170).astype(np.uint8), f"{folder}/masks/{i}.png")
    with warnings.catch_warnings(action="ignore"):
        reader = mask_dls("home", progress=False).train_ds.reader
        if given == "12 bits":
            with pytest.raises(ValueError, match="5.png.*values from 320 to 35.."):
                mask_dls("home", test="away", progress=False)
            return
        [tested] = mask_dls("home", test="away", progress=False)[2].dataset.images.numpy()
    for pixels in tested, reader.decode("away/images/5.png"):
        np.testing.assert_allclose(pixels[0], reader.decode(DEPTHS[trained](x[5]))[0], atol=1e-5)


def test_test_dl_says_that_it_takes_no_table(dls):
    with pytest.raises(TypeError, match="no table"):
        dls.test_dl(pd.DataFrame({"file": ["a.png"], "label": ["a"]}))
