"""Pixels arrive as their files hold them, at any depth and in any number of bands."""

import gzip
import io
import pickle
import shutil
import sys
import tracemalloc
from pathlib import Path

import imagecodecs
import matplotlib.pyplot as plt
import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
import torch
from fastai.learner import load_learner
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps
from released import STORED
from torch.testing import assert_close
from torchvision.models import resnet18

from outheads import compare, head_learner, image_dls, mask_dls, open_model
from outheads.compat.readers import FirstReader, FirstScanReader
from outheads.data.scan_reader import ScanReader
from outheads.formats.masks import open_mask, write_mask
from outheads.formats.pictures import load_image
from outheads.formats.volumes import read_scan
from outheads.study.api import train_model
from outheads.training.predict import predict

pytestmark = pytest.mark.filterwarnings("ignore:load_learner", "ignore:There is no validation set")


def noise(shape, high=256, dtype=np.uint8):
    return np.random.randint(high, size=shape).astype(dtype)


def read(item):
    return load_image(item).permute(1, 2, 0).numpy()


def new_file(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


def tiff(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


def dicom(stored, kind="MONOCHROME2", bits=None, **tags):
    data = pydicom.Dataset()
    data.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    data.set_pixel_data(stored, kind, bits or 8 * stored.itemsize)
    data.update(tags)
    data.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def arrays(train, valid):
    return {"train": (train, np.arange(len(train)) % 2), "valid": (valid, np.arange(len(valid)) % 2)}


# Decoding

DEEP_COLOUR = {
    "png": imagecodecs.png_encode,
    "jp2": lambda x: imagecodecs.jpeg2k_encode(x, reversible=True, codecformat="jp2"),
    "ppm": lambda x: b"P6 9 7 65535\n" + x.astype(">u2").tobytes(),
    "tiff": lambda x: tiff(x, photometric="rgb", compression="lzw", byteorder=">"),
    "planar tiff": lambda x: tiff(x.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
    "opaque png": lambda x: imagecodecs.png_encode(np.dstack([x, np.full_like(x[..., 0], 65535)])),
}


@pytest.mark.parametrize("form", DEEP_COLOUR)
def test_deep_colour_is_read_in_full(form):
    x = noise((7, 9, 3), 4096, np.uint16)
    assert_array_equal(read(DEEP_COLOUR[form](x)), x)


MANY_BANDS = {
    "samples": lambda x: tiff(x, photometric="minisblack", planarconfig="contig"),
    "rgb and more": lambda x: tiff(x, photometric="rgb", extrasamples=[0] * (x.shape[2] - 3)),
    "microscope": lambda x: tiff(x.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}),
    "saved array": lambda x: tiff(x, photometric="minisblack"),
    "array": lambda x: x,
    "tensor": lambda x: torch.tensor(x).permute(2, 0, 1),
}


@pytest.mark.parametrize("bands", [4, 6])
@pytest.mark.parametrize("form", MANY_BANDS)
def test_every_band_is_kept(form, bands):
    x = noise((7, 9, bands))
    assert_array_equal(read(MANY_BANDS[form](x)), x)


def test_a_band_is_alpha_only_if_declared():
    x = np.array([[[10, 20, 30, 0], [10, 20, 30, 255]]], np.uint8)
    assert read(tiff(x, photometric="rgb", extrasamples=[2])).tolist() == [[[255, 255, 255], [10, 20, 30]]]
    opaque = np.concatenate([noise((4, 8, 8, 3)), np.full((4, 8, 8, 1), 255, np.uint8)], axis=3)
    assert_array_equal(image_dls(arrays(opaque, opaque[:, ::-1])).train_ds.images, opaque.transpose(0, 3, 1, 2)[:, :3])


def test_a_measurement_that_its_writer_called_alpha():
    x = noise((7, 9, 4), 4096, np.uint16)
    assert_array_equal(read(tiff(x, photometric="rgb", extrasamples=[2])), x)
    x = noise((20, 20, 4))
    Image.fromarray(x).save("a.png")
    for source in tiff(x, photometric="rgb", extrasamples=[2]), Path("a.png"), Image.fromarray(x):
        assert_array_equal(read(source), x)


@pytest.mark.parametrize("turn", range(1, 9))
def test_every_orientation_is_undone(turn):
    x = noise((7, 9))
    tagged = Image.fromarray(x)
    tagged.getexif()[274] = turn
    expected = np.array(ImageOps.exif_transpose(tagged))
    tagged.save("a.png", exif=tagged.getexif())
    for dtype, compression in [(np.uint16, None), (np.uint8, "lzw"), (np.uint8, None)]:
        tifffile.imwrite("a.tif", x.astype(dtype), compression=compression, extratags=[(274, "H", 1, turn)])
        for path in Path("a.png"), Path("a.tif"):
            assert_array_equal(read(path)[..., 0], expected)
            assert_array_equal(open_mask(path), expected)


def test_odd_exif_data_are_passed_over():
    turn, text_for_a_number = b"\x12\x01\3\0\1\0\0\0\6\0\0\0", b"\x1a\x01\2\0\3\0\0\0ab\0\0"
    x = noise((7, 9, 3))
    Image.fromarray(x).save("odd.png", exif=b"II*\0\x08\0\0\0\2\0" + turn + text_for_a_number + bytes(4))
    Image.fromarray(x).save("garbled.png", exif=b"not what it should be")
    assert_array_equal(read("odd.png"), np.rot90(x, -1))
    assert_array_equal(read("garbled.png"), x)


def test_what_tiff_tags_say_about_values():
    assert read(tiff(np.array([[0, 535]], np.uint16), photometric="miniswhite")).ravel().tolist() == [65535, 65000]
    heights = np.array([[-9999, 2.5, 7]], np.float32)
    assert read(tiff(heights, extratags=[(42113, "s", 0, "-9999")])).ravel().tolist() == [2.5, 2.5, 7]


def test_a_tiff_may_have_a_preview_but_is_not_a_stack():
    x = noise((8, 10))
    with tifffile.TiffWriter("a.tif") as file:
        file.write(x, metadata=None)
        file.write(x[:3, :3], subfiletype=1, metadata=None)
    assert_array_equal(read("a.tif")[..., 0], x)
    with pytest.raises(ValueError, match="several frames"):
        read(tiff(noise((5, 8, 10)), imagej=True, metadata={"axes": "ZYX"}))


def test_heic_is_turned_once_and_its_extra_is_named(monkeypatch):
    photo = read(STORED / "turned.heic")  # red above blue, with an orientation of a quarter turn clockwise
    assert photo.shape == (48, 32, 3)
    assert_allclose(photo[24, [4, 28]], [[30, 30, 200], [200, 30, 30]], atol=6)
    for name in "a/1.HEIC", "a/2.heif", "b/1.heic", "b/2.jpg":
        shutil.copy(STORED / "turned.heic", new_file(f"data/{name}"))
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(ImportError, match="HEIC.*pip install pi-heif"):
        image_dls("data")


STORED_VALUES = np.array([[0, 1000, 1100, 4095]], np.uint16)
CT = {"RescaleSlope": 2, "RescaleIntercept": -2000}
WINDOW = {"WindowCenter": [100.5, 0], "WindowWidth": [401, 9]}


@pytest.mark.parametrize(
    ("kind", "tags", "expected"),
    [
        ("MONOCHROME2", CT, [-2000, 0, 200, 6190]),
        ("MONOCHROME2", CT | WINDOW, [0, 0.25, 0.75, 1]),
        ("MONOCHROME1", CT | WINDOW, [1, 0.75, 0.25, 0]),
        ("MONOCHROME1", {}, [4095, 3095, 2995, 0]),
        ("MONOCHROME2", {"RescaleSlope": 0.25, "RescaleIntercept": 0}, [0, 250, 275, 1023.75]),
        ("MONOCHROME2", {"WindowCenter": 0, "WindowWidth": 0}, [0, 1000, 1100, 4095]),
    ],
)
def test_grey_dicom_is_shown_as_its_header_says(kind, tags, expected):
    assert_allclose(read(dicom(STORED_VALUES, kind, 12, **tags)).ravel(), expected, atol=1e-6)


def palette_dicom(index, palette):
    tags = {}
    for name, column in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        tags[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tags[f"{name}PaletteColorLookupTableData"] = (column.astype("<u2") * 257).tobytes()
    return dicom(index, "PALETTE COLOR", **tags)


def test_colour_dicom():
    x, index, palette = noise((6, 8, 3)), noise((6, 8)), noise((256, 3))
    assert_array_equal(read(dicom(x, "RGB")), x)
    assert_allclose(read(dicom(pydicom.pixels.convert_color_space(x, "RGB", "YBR_FULL"), "YBR_FULL")), x, atol=2)
    Path("a.dcm").write_bytes(palette_dicom(index, palette))
    assert_allclose(read("a.dcm") * 255, palette[index], atol=1e-3)
    assert_array_equal(read_scan([Path("a.dcm")]).voxels[:, :, 0] / 257, palette[index.T])
    assert_array_equal(FirstScanReader((8, 8), 3, []).read_files([Path("a.dcm")]).voxels[:, :, 0, 0], index.T)


def test_dicom_is_found_in_folders_and_tables_with_or_without_a_type():
    names = [f"{'ab'[i % 2]}/{('IM{}', '1.2.840.{}', '{}.DCM')[i % 3].format(i)}" for i in range(12)]
    for name in names:
        new_file(f"data/{name}").write_bytes(dicom(noise((8, 8), 4096, np.uint16), **CT))
    Path("data/labels.csv").write_text(
        "\n".join(["file,label", *(f"{name},{name[0]}" for name in names)]), encoding="utf-8"
    )
    table = image_dls("data/labels.csv")
    Path("data/labels.csv").unlink()
    for dls in table, image_dls("data"):
        assert len(dls.train_ds) + len(dls.valid_ds) == 12
    assert len(predict(head_learner(table, "small"), ["data"])) == 12


@pytest.mark.parametrize("colour", [False, True])
def test_nifti_vectors_and_colours_become_channels(colour):
    x = noise((4, 5, 6, 3))
    stored = x.view([(name, "u1") for name in "RGB"])[..., 0] if colour else x[:, :, :, None]
    nibabel.Nifti1Image(stored, np.eye(4)).to_filename("a.nii")
    scan = read_scan([Path("a.nii")])
    assert_array_equal(scan.voxels, x)
    write_mask(Path("mask.nii"), scan, np.ones((6, 5, 4), np.uint8), ["0", "1"])
    assert_array_equal(nibabel.load("mask.nii").get_fdata(), np.ones((4, 5, 6)))


def test_headers_are_checked_before_memory_is_taken():
    Path("a.tif").write_bytes(tiff(noise((2, 2, 50)), photometric="minisblack", planarconfig="contig", metadata=None))
    with tifffile.TiffFile("a.tif", mode="r+") as file:
        for tag in "ImageWidth", "ImageLength", "RowsPerStrip":
            file.pages[0].tags[tag].overwrite(8000)
    Path("a.dcm").write_bytes(dicom(noise((2, 2)), Rows=60000, Columns=60000))
    header = nibabel.Nifti1Header()
    header.set_data_shape((1024, 1024, 256))
    Path("a.nii").write_bytes(header.binaryblock + bytes(99))
    Path("a.nii.gz").write_bytes(gzip.compress(Path("a.nii").read_bytes()))
    tracemalloc.start()
    for name in "a.tif", "a.dcm":
        with pytest.raises(ValueError, match="over the limit"):
            load_image(name)
    for name in "a.tif", "a.dcm", "a.nii", "a.nii.gz":
        with pytest.raises(ValueError, match="over the limit|cut short"):
            read_scan([Path(name)])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**25


# Scaling


@pytest.mark.parametrize(
    ("start", "step", "dtype"), [(30000, 1, np.uint16), (-1000, 1, np.int16), (0, 1e-9, np.float32), (-5, 0.5, float)]
)
def test_deep_images_reach_the_network_with_every_level(start, step, dtype):
    levels = np.stack([np.random.permutation(1024).reshape(32, 32) for _ in range(6)])
    images = (start + step * levels).astype(dtype)
    images[0, 5, 5] = start + 30000 * step  # a hot pixel
    dls = image_dls(arrays(images[:4], images[4:]))
    assert_allclose(dls.valid_ds.images[:, 0], levels[4:] * 255 / 1023, atol=1e-3)
    assert len(dls.valid.one_batch()[0].unique()) == 1024


def test_the_scale_ignores_a_stuck_pixel_a_stray_image_and_validation():
    train = noise((30, 8, 8), 300, np.uint16)
    train[:, 0, :3] = 65535, 0, 299
    train[7] = 50000
    dls = image_dls(arrays(train, noise((2, 8, 8), 500, np.uint16)))
    assert dls.train_ds.reader.ranges == {"torch.int32": [[0, 299]]}
    assert dls.valid_ds.images.max() > 255, "brighter values are not cut off"


def test_bands_have_their_own_scales_and_colours_share_one():
    x = np.linspace(0, 1, 6 * 64).reshape(6, 8, 8, 1)
    for factors, expected in [([2, 1e4], [255, 255]), ([2, 4, 8], [63.75, 127.5, 255])]:
        images = image_dls(arrays(x * factors, x[:2, ::-1] * factors)).train_ds.images
        assert_allclose(images.amax((0, 2, 3)), expected, rtol=1e-5)


def test_deep_images_can_be_given_back_without_being_scaled_twice():
    x = 30000 + noise((6, 8, 8), 200, np.uint16)
    dls = image_dls(arrays(x[:4], x[4:]))
    batch = dls.valid.one_batch()[0]
    for items in [e.image for e in dls.valid_ds.items], x[4:].astype(float):
        assert_close(dls.test_dl(items).one_batch()[0], batch)


# Bands, from loading to predicting


def band_folders(bands, dtype=np.uint16):
    for i in range(12):
        new_file(f"data/{'ab'[i % 2]}/{i}.tif").write_bytes(MANY_BANDS["samples"](noise((12, 12, bands), 200, dtype)))
    return "data"


@pytest.mark.parametrize(("bands", "dtype", "recipe"), [(2, np.uint8, "aptos"), (5, np.uint16, "cub200_finetune")])
def test_bands_go_through_training_saving_and_predicting(bands, dtype, recipe):
    root = band_folders(bands, dtype)
    dls = image_dls(root, size=8, recipe=recipe)
    assert dls.one_batch()[0].shape[1] == bands
    dls.show_batch(max_n=1)
    assert plt.gcf().axes[0].images[0].get_array().shape == (8, 8, 3)
    learn = head_learner(dls, "small")
    learn.export()
    assert_close(load_learner("export.pkl").predict("data/a/0.tif")[2], learn.predict("data/a/0.tif")[2])
    *_, valid = train_model(root, "model.safetensors", size=8, recipe=recipe, epochs=1)
    opened = open_model("model.safetensors")
    p = predict(opened, dls.valid_ds.ids)[["p(a)", "p(b)"]].to_numpy()
    assert -np.log(p[range(len(p)), dls.valid_ds.labels]).mean() == pytest.approx(valid["log_loss"], abs=1e-3)
    with pytest.raises(ValueError, match=f"3 band.*the model takes {bands}"):
        opened.predict(noise((8, 8, 3)))


def test_bands_in_a_pretrained_network_and_in_a_study():
    root, network = band_folders(5), resnet18()
    red = network.conv1.weight[:, 0].detach().clone()
    learn = head_learner(image_dls(root), lambda: network, pretrained=True, warm_start=False)
    assert_close(learn.model.conv1.weight[:, 3], red * 3 / 5)
    assert learn.predict("data/a/0.tif")[2].shape == (2,)
    study = compare(root, heads=["trained"], epochs=1, seeds=1, trials=0, n_jobs=1, out="study")
    assert set(study.runs["status"]) == {"ok"} and study.learner().dls.train_ds.reader.channels == 5


@pytest.mark.parametrize("memory", [0, 1])
def test_an_image_with_other_bands_is_named(memory):
    root = band_folders(5)
    Image.fromarray(noise((12, 12, 3))).save("data/a/0.png")
    with pytest.raises(ValueError, match="0.png: it has 3 band.*most images have 5"):
        image_dls(root, memory=memory)


def test_a_streamed_file_may_be_touched_but_not_changed():
    dls = image_dls(band_folders(2), memory=0)
    path, before = Path(dls.valid_ds.ids[0]), dls.valid_ds.images
    path.write_bytes(path.read_bytes())
    assert_close(dls.valid_ds.images, before)
    path.write_bytes(MANY_BANDS["samples"](noise((12, 12, 2), 200, np.uint16)))
    with pytest.raises(OSError, match=f"{path.name}.*has changed"):
        dls.valid.one_batch()


# Masks

LEFT, RIGHT = np.zeros((2, 32, 32), np.uint8)
LEFT[3:14, 2:13] = RIGHT[17:28, 19:30] = 255


def with_masks(masks):
    Image.fromarray(noise((32, 32))).save(new_file("data/a.png"))
    for name, mask in masks.items():
        Image.fromarray(mask).save(f"data/{name}")
    return "data"


@pytest.mark.parametrize(
    ("masks", "said"),
    [
        ({"a_mask.jpg": LEFT | RIGHT}, "thresholded"),
        ({"a_mask.png": LEFT, "a_mask_1.png": RIGHT > 0}, "merged"),
        ({"a_mask_1.png": LEFT, "a_mask (2).png": LEFT | RIGHT}, "merged"),
    ],
)
def test_masks_with_one_reading_are_mended(masks, said, capsys):
    assert_array_equal(mask_dls(with_masks(masks)).train_ds.labels[0], (LEFT | RIGHT) > 0)
    assert said in capsys.readouterr().out


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"a_mask.jpg": LEFT | RIGHT // 2}, "smeared"),
        ({"a_mask.jpg": np.dstack([LEFT, RIGHT, 0 * LEFT])}, "smeared"),
        ({"a_mask.png": LEFT, "a_mask_liver.png": RIGHT}, "merge them"),
        ({"a_mask.png": LEFT, "a_mask_1.png": LEFT // 2}, "merge them"),
        ({"a_mask.png": ~LEFT, "a_mask_1.png": ~RIGHT}, "merge them"),
    ],
)
def test_masks_with_several_readings_are_refused_even_when_skipping(masks, message):
    with pytest.raises(ValueError, match=message):
        mask_dls(with_masks(masks), skip_broken=True)


# The first release


def test_old_models_get_the_pixels_that_they_were_trained_on():
    colour, grey = noise((8, 8, 3), 65536, np.uint16), np.full((8, 8), 1000, np.uint16)
    reader = FirstReader((8, 8), ranges={"torch.int32": (0, 4000)})
    first, second = (reader.batch([reader.decode(imagecodecs.png_encode(each))], None)[0] for each in (colour, grey))
    assert_array_equal(first, colour.transpose(2, 0, 1) >> 8)
    assert second.unique().tolist() == [64]


def test_only_old_pickles_get_the_old_readers():
    for name, kind in {"deep-learner-1": FirstReader, "shapes-learner-1": FirstScanReader}.items():
        reader = load_learner(STORED / f"{name}.pkl").dls.train_ds.reader
        assert type(reader) is type(pickle.loads(pickle.dumps(reader))) is kind
    assert type(pickle.loads(pickle.dumps(ScanReader((8, 8), 3, [])))) is ScanReader
