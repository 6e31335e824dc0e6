"""Scans and masks, in the forms that people save them."""

import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
import torch
from PIL import Image

from outheads import head_learner, mask_dls, segment
from outheads.data.demo import write_shapes
from outheads.formats.masks import write_mask
from outheads.formats.volumes import network_input, read_scan, to_slices

pytestmark = pytest.mark.filterwarnings("ignore:There is no validation set")

LABELS = np.zeros((24, 32), np.uint8)
LABELS[2:8, 3:12], LABELS[12:20, 20:26] = 1, 2
COLOURS = np.array([[0, 0, 0], [0, 200, 0], [255, 0, 0]], np.uint8)


def save(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path)


def with_masks(*masks, name="masks/{}.png"):
    for letter, mask in zip("abcd", masks, strict=False):
        save(np.random.randint(256, size=(24, 32), dtype=np.uint8), f"data/images/{letter}.jpg")
        save(mask, Path("data", name.format(letter)))
    return "data"


def all_labels(dls):
    return torch.cat([dl.dataset.labels for dl in dls.loaders]).numpy()


def palette(index, colours):
    (image := Image.fromarray(index)).putpalette(colours.tobytes())
    return image


BINARY = LABELS.clip(max=1)
FORMS = {
    "0/1": ([BINARY], BINARY),
    "0/255": ([255 * BINARY], BINARY),
    "0/1 and 0/255": ([BINARY, 255 * BINARY], BINARY),
    "1-bit": ([BINARY.astype(bool)], BINARY),
    "grey levels": ([63 * LABELS], LABELS),
    "16-bit": ([1000 * LABELS.astype(np.uint16)], LABELS),
    "palette": ([palette(LABELS, COLOURS[[0, 2, 1]])], LABELS),
    "palettes that differ": ([palette(LABELS, COLOURS), palette(2 - LABELS, COLOURS[::-1])], LABELS),
    "colours": ([COLOURS[LABELS]], LABELS),
    "grey saved as RGB": ([np.dstack([255 * BINARY] * 3), 255 * BINARY], BINARY),
    "alpha alone": ([np.dstack([0 * BINARY] * 3 + [255 * BINARY])], BINARY),
    "transparent white": ([np.dstack([np.full((24, 32, 3), 255, np.uint8), 255 * BINARY])], BINARY),
    "an ignore label": ([np.where(LABELS == 2, 255, LABELS)], np.where(LABELS == 2, 255, LABELS)),
}


@pytest.mark.parametrize("form", FORMS)
def test_mask_forms(form):
    masks, expected = FORMS[form]
    labels = all_labels(mask_dls(with_masks(*masks, *masks)))
    np.testing.assert_array_equal(labels, [expected] * 2 * len(masks))


@pytest.mark.parametrize("name", ["images/{}_mask.png", "labels/{}.TIF", "masks/{}_segmentation.bmp", "gt/seg-{}.png"])
def test_mask_names(name):
    np.testing.assert_array_equal(all_labels(mask_dls(with_masks(LABELS, LABELS, name=name))), [LABELS] * 2)


def test_values_map_once_for_the_whole_set(capsys):
    dls = mask_dls(with_masks(0 * BINARY, 63 * BINARY, 252 * BINARY, 63 * LABELS))
    assert "0 = background, 63 = 63, 126 = 126, 252 = 252" in capsys.readouterr().out
    found = {Path(name).stem: set(y.unique().tolist()) for dl in dls for name, y in zip(dl.ids, dl.labels, strict=True)}
    assert found == {"a": {0}, "b": {0, 1}, "c": {0, 3}, "d": {0, 1, 2}}
    named = mask_dls("data", classes={0: "rest", 63: "kidney", "252": "kidney", 126: "ignore"})
    assert (list(named.vocab), set(all_labels(named).flat)) == (["rest", "kidney"], {0, 1, 255})
    with pytest.raises(ValueError, match="also hold 126, 252"):
        mask_dls("data", classes={0: "rest", 63: "liver"})


def test_every_problem_is_named_at_once():
    root = write_shapes("data", patients=3, slices=3)
    (root / "masks/patient00_000.png").rename(root / "masks/orphan.png")
    save(LABELS[:20], root / "masks/patient00_001.png")
    Image.open(root / "masks/patient01_000.png").save("lossy.jpg")
    Image.open("lossy.jpg").save(root / "masks/patient01_000.png")
    (root / "images/patient02_000.png").write_bytes(b"")
    with pytest.raises(ValueError, match="Cannot read 5") as error:
        mask_dls(root)
    for text in [
        "patient00_000.png: it has no mask",
        "orphan.png: this mask has no image",
        "patient00_001.png: it is 32×24 and its mask is 32×20",
        "patient01_000.png: its mask has",
        "patient02_000.png: it is empty, or not an image",
    ]:
        assert text in str(error.value)
    with pytest.warns(UserWarning, match="Skipped 5"):
        assert len(all_labels(mask_dls(root, skip_broken=True))) == 5


@pytest.mark.parametrize("seed", range(4))
def test_no_patient_is_on_both_sides(seed):
    dls = mask_dls(shutil.make_archive("scans", "zip", write_shapes("data")), seed=seed)
    patients = [{Path(name).name[:9] for name in dl.dataset.ids} for dl in dls.loaders]
    assert [len(each) for each in patients] == [8, 2]
    assert not patients[0] & patients[1]


def test_given_splits_and_an_external_test_set():
    write_shapes("data/train", patients=3)
    write_shapes("data/Val", patients=2)
    with pytest.raises(ValueError, match="is in both"):
        mask_dls("data")
    with pytest.raises(ValueError, match="one patient is in both train and test.*groups=False"):
        mask_dls("data/train", test="data/Val")
    shutil.rmtree("data/Val")
    for path in list(write_shapes("data/Val", patients=2, seed=1).glob("*/*")):
        path.rename(path.with_name(path.name.replace("patient", "subject")))
    assert len(mask_dls("data", groups=False).valid_ds) == 12
    assert len(mask_dls("data/train", test=("data/Val/images", "data/Val/masks"))[2].dataset) == 12
    with pytest.raises(ValueError, match="test holds training"):
        mask_dls("data/train", test="data/train")


def test_augmentation_moves_image_and_mask_together():
    masks = {letter: np.roll(LABELS, i, axis=1) for i, letter in enumerate("abcd")}
    for letter, mask in masks.items():
        save(100 * mask, f"data/images/{letter}.png")
        save(mask, f"data/masks/{letter}.png")
    dls = mask_dls("data", recipe="masks:zoom=0,shift=0.2,flip=True,flip_vertical=True")
    batches = [dls.train.decode(dls.train.one_batch()) for _ in range(10)]
    x, y = (torch.cat([t.as_subclass(torch.Tensor) for t in each]) for each in zip(*batches, strict=True))
    torch.testing.assert_close(255 * x[:, 0], 100.0 * y, atol=0.01, rtol=0)
    assert len(y.unique(dim=0)) > 25
    assert (dls.valid.one_batch()[1].numpy() == masks[Path(dls.valid_ds.ids[0]).stem]).all()


VOLUME = np.random.default_rng(0).integers(-900, 3000, size=(7, 6, 5)).astype(np.int16)  # in DICOM's axes
LPS = np.diag([-0.8, -0.8, 1.5, 1])


def save_nifti(voxels, affine, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, affine), path)


def turned(voxels, seed):
    """The same volume, stored in a random one of its 48 orientations."""
    rng = np.random.default_rng(seed)
    return nibabel.Nifti1Image(voxels, LPS).as_reoriented(np.c_[rng.permutation(3), rng.choice([-1, 1], 3)])


def save_dicom(folder, names, order, volume=VOLUME):
    Path(folder).mkdir(parents=True)
    series = pydicom.uid.generate_uid()
    for name, z in zip(names, order, strict=True):
        data = pydicom.Dataset()
        data.SOPClassUID, data.SeriesInstanceUID, data.InstanceNumber = pydicom.uid.CTImageStorage, series, 1
        data.set_pixel_data((volume[:, :, z].T + 1000 + z).astype(np.uint16) * 2, "MONOCHROME2", 16)
        data.RescaleSlope, data.RescaleIntercept, data.PixelSpacing = 0.5, -1000 - z, [0.8, 0.8]
        data.ImagePositionPatient, data.ImageOrientationPatient = [0, 0, 1.5 * z], [1, 0, 0, 0, 1, 0]
        data.save_as(Path(folder, name), enforce_file_format=True)
    return sorted(Path(folder).iterdir())


@pytest.mark.parametrize("seed", range(8))
def test_nifti_orientation_matches_itk_and_masks_go_back_onto_the_grid(seed):
    nibabel.save(turned(VOLUME, seed), "scan.nii.gz")
    SimpleITK.WriteImage(image := SimpleITK.ReadImage("scan.nii.gz"), "scan.mhd")
    expected = SimpleITK.GetArrayFromImage(SimpleITK.DICOMOrient(image, "LPS"))
    for kind in (".nii.gz", ".mhd"):
        scan = read_scan([Path(f"scan{kind}")])
        np.testing.assert_array_equal(to_slices(scan)[:, 0], expected)
        write_mask(Path(f"mask{kind}"), scan, (expected > 0).astype(np.uint8), ["0", "7"])
        mask = SimpleITK.ReadImage(f"mask{kind}")
        assert SimpleITK.GetArrayFromImage(mask == 7 * (image > 0)).all()  # ITK refuses if the geometries differ


def test_a_mask_may_be_stored_another_way_round_but_not_elsewhere():
    Path("data").mkdir()
    nibabel.save(turned(VOLUME, 1), "data/a_0000.nii.gz")
    nibabel.save(turned((VOLUME > 0).astype(np.uint8), 2), "data/a_seg.nii")
    np.testing.assert_array_equal(all_labels(mask_dls("data")), VOLUME.T > 0)
    save_nifti((VOLUME > 0).astype(np.uint8), LPS + 5 * np.eye(4, k=3), "data/a_seg.nii")
    with pytest.raises(ValueError, match="places it elsewhere"):
        mask_dls("data")


def test_the_papers_intensities_keep_their_depth_and_are_clamped_then_standardised():
    save_nifti(VOLUME * 1e3, LPS, "images/a.nii")
    save_nifti((VOLUME > 0).astype(np.float32), LPS, "labels/a.nii")
    dls = mask_dls("images", "labels", recipe="chaos", size=VOLUME.T.shape[1:])
    clamped = VOLUME.T.clip(max=np.percentile(VOLUME, 99))
    x = dls.train.new(shuffle=False).one_batch()[0][:, 0].numpy()
    np.testing.assert_allclose(x, (clamped - clamped.mean()) / clamped.std(), atol=1e-4)


def test_dicom_slices_are_rescaled_and_ordered_by_position():
    files = save_dicom("series", "abcde", [3, 0, 4, 1, 2])
    np.testing.assert_array_equal(to_slices(read_scan(files))[:, 0], VOLUME.T)


def test_chaos_layouts_and_a_sliver_test_set():
    order, rng = [4, 3, 2, 1, 0], np.random.default_rng(0)
    for scans, ground, scan, mask in [
        ("CT/1/DICOM_anon", "CT/1/Ground", "i000{i},0000b.dcm", "liver_GT_00{i}.png"),
        ("CT/2/DICOM_anon", "CT/2/Ground", "IMG-0005-0000{next}.dcm", "liver_GT_00{i}.png"),
        ("MR/1/T1DUAL/DICOM_anon/InPhase", "MR/1/T1DUAL/Ground", "IMG-04-{next}.dcm", "IMG-04-{next}.png"),
        ("MR/1/T2SPIR/DICOM_anon", "MR/1/T2SPIR/Ground", "IMG-02-{next}.dcm", "IMG-02-{next}.png"),
    ]:
        names = [scan.format(i=i, next=i + 1) for i in range(5)]
        save_dicom(f"chaos/Train_Sets/{scans}", names, order, rng.integers(500, size=VOLUME.shape))
        for i, z in enumerate(order):
            save(VOLUME[:, :, z].T > 0, Path("chaos/Train_Sets", ground, mask.format(i=i, next=i + 1)))
    save_dicom("chaos/Train_Sets/MR/1/T1DUAL/DICOM_anon/OutPhase", "abcde", order)
    Path("sliver").mkdir()
    for name, voxels in [("orig", VOLUME), ("seg", (VOLUME > 0).astype(np.uint8))]:
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(voxels.T), f"sliver/liver-{name}001.mhd")
    with pytest.warns(UserWarning, match="out-of-phase"):
        dls = mask_dls("chaos", test="sliver")
    np.testing.assert_array_equal(all_labels(dls), np.tile(VOLUME.T > 0, (5, 1, 1)))
    assert len({*dls.train_ds.groups, *dls.valid_ds.groups}) == 3

    result = segment(head_learner(dls, "unet:width=4,depth=1"), "chaos/Train_Sets/CT/1/DICOM_anon")
    result.mask = (VOLUME.T > 0).astype(np.uint8)
    result.save("out")
    np.testing.assert_array_equal(Image.open("out/i0000,0000b.png"), 255 * (VOLUME[:, :, 4].T > 0))


def test_a_series_with_a_missing_mask_is_refused():
    save_dicom("3/DICOM_anon", [f"i{i}.dcm" for i in range(5)], range(5))
    for i in (0, 1, 2, 3, 5):
        save(VOLUME[:, :, 0].T > 0, f"3/Ground/liver_GT_{i}.png")
    with pytest.raises(ValueError, match="not one for each slice"):
        mask_dls("3")


def test_limits_and_the_missing_extra(monkeypatch):
    save_nifti(VOLUME, LPS, "data/a.nii")
    save_nifti((VOLUME > 0).astype(np.uint8), LPS, "data/a_mask.nii")
    with pytest.raises(ValueError, match="Lower size, or raise memory"):
        mask_dls("data", size=8000, memory=1)
    with monkeypatch.context() as patch, pytest.raises(ImportError, match="pip install nibabel"):
        patch.setitem(sys.modules, "nibabel", None)
        mask_dls("data")
    (header := nibabel.Nifti1Header()).set_data_shape((4096, 4096, 4096))
    Path("data/a.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(ValueError, match="a.nii: its shape.*over the limit"):
        mask_dls("data")


@pytest.mark.parametrize(
    ("scan", "mask"),
    [
        ("case{p}/ct{i}.png", "case{p}/ct{i}_mask.png"),
        ("images/slice{i}_patient{p}.png", "masks/slice{i}_patient{p}.png"),
        ("images/{name}/{i}.png", "masks/{name}/{i}.png"),
        ("images/sub-{p}_{i}_T1w.png", "labels/sub-{p}_{i}_manual1.png"),
        ("Liver segmentation/images/x{p}_{i}.png", "Liver segmentation/masks/x{p}_{i}_P.png"),
    ],
)
def test_layouts_pair_up_and_keep_patients_whole(scan, mask):
    for p, name in enumerate(["Ana", "Ben", "Cem", "Dee", "Eli"]):
        for i in range(3):
            save(np.roll(LABELS, 3 * p + i) * 10 + np.uint8(p), Path("data", scan.format(p=p, i=i, name=name)))
            save(np.roll(LABELS, 3 * p + i), Path("data", mask.format(p=p, i=i, name=name)))
    sets = [dl.dataset for dl in mask_dls("data").loaders]
    pixels = [(255 * ds.images[:, 0]).round() for ds in sets]
    assert all(torch.equal(x // 10, ds.labels.float()) for x, ds in zip(pixels, sets, strict=True))
    assert [len((x % 10).unique()) for x in pixels] == [4, 1]


def test_split_folders_with_longer_names_are_kept():
    for split, n in [("train", 4), ("val", 2), ("test", 1)]:
        for i in range(n):
            save(np.random.randint(256, size=(24, 32), dtype=np.uint8), f"data/{split}_images/{split}{i}.png")
            save(LABELS, f"data/{split}_masks/{split}{i}.png")
    assert [len(dl.dataset) for dl in mask_dls("data").loaders] == [4, 2, 1]


def test_the_background_is_found_by_name_and_smoothed_masks_are_refused():
    assert list(mask_dls(with_masks(BINARY), classes={1: "kidney", 0: "background"}).vocab) == ["background", "kidney"]
    disc = (255 * (np.hypot(*np.mgrid[-24:24, -32:32]) < 17)).astype(np.uint8)
    with pytest.raises(ValueError, match="only along edges"):
        mask_dls(with_masks(Image.fromarray(disc).reduce(2)))


def test_dicom_that_cannot_be_lined_up_is_refused():
    save_dicom("scans/a", [f"IM{i}.dcm" for i in range(5)], [3, 0, 4, 1, 2])
    for i in range(5):
        save(VOLUME[:, :, i].T > 0, f"slices/a/mask_{i + 1}.png")
    with pytest.raises(ValueError, match="not in the order of its slices"):
        mask_dls("scans", "slices")
    save_nifti((VOLUME > 0).astype(np.uint8), np.eye(4), "bare/a.nii")
    with pytest.raises(ValueError, match="no geometry"):
        mask_dls("scans", "bare")
    save_nifti((VOLUME > 0).astype(np.uint8), LPS, "placed/a.nii")
    np.testing.assert_array_equal(all_labels(mask_dls("scans", "placed")), VOLUME.T > 0)
    Path("scans/a/IM0.dcm").write_bytes(Path("scans/a/IM0.dcm").read_bytes()[:153])
    with pytest.raises(ValueError, match="IM0.dcm is empty, damaged"):
        mask_dls("scans", "placed")


def test_an_inverted_x_ray_keeps_its_range():
    data = pydicom.Dataset()
    data.SOPClassUID = pydicom.uid.ComputedRadiographyImageStorage
    data.set_pixel_data(np.arange(4096, dtype=np.uint16).reshape(64, 64), "MONOCHROME1", 12)
    data.save_as("x.dcm", enforce_file_format=True)
    x = network_input(read_scan([Path("x.dcm")]), None).flatten()
    np.testing.assert_allclose(x, np.linspace(1 / 0.99, 0, 4096).clip(max=1), atol=1e-5)
