"""Tables, folders and pixels are read as they are meant. Each refusal's advice is followed to the right result."""

import io
import re
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from outheads import head_learner, image_dls, mask_dls, predict
from outheads.formats.pictures import load_image
from outheads.formats.volumes import read_scan

N = 40
ROWS = np.arange(N)
FILES = [f"{i}.png" for i in ROWS]


def save(path, pixels=None):
    (path := Path("data", path)).parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(str(path).encode())).integers(256, size=(32, 32), dtype=np.uint8)
    Image.fromarray(noise if pixels is None else pixels).save(path)
    return path


def table(**columns):
    for name in FILES:
        save(f"images/{name}")
    pd.DataFrame(columns).to_csv("data/labels.csv", index=False)
    return "data/labels.csv"


def labels(dls):
    return {Path(case.id).name: case.label for dl in dls.loaders[:2] for case in dl.dataset.cases}


@pytest.mark.parametrize("counter", ["", "id", "No."])
def test_row_numbers_are_no_files_names(counter):
    order = np.random.default_rng(0).permutation(N)
    source = table(**{counter: ROWS, "path": [f"C:\\old\\scans\\{k}.png" for k in order], "label": order % 2})
    with pytest.raises(ValueError, match="its column 'path'.*images="):
        image_dls(source)
    assert labels(image_dls(source, images="data/images")) == {f"{k}.png": str(k % 2) for k in ROWS}


@pytest.mark.parametrize("marks", [(0, 1), ("absent", "present"), ("No", "Yes")])
def test_absent_findings_are_not_learned(marks):
    present = np.random.default_rng(0).integers(2, size=(N, 3))
    names = np.array(["Edema", "Mass", "Scar"])
    source = table(file=np.repeat(FILES, 3), label=np.tile(names, N), status=np.array(marks)[present.ravel()])
    with pytest.raises(ValueError, match="differ in 'status'") as refusal:
        image_dls(source, task="multilabel")
    wide = eval(re.search(r"table\.pivot\(.*?\)", str(refusal.value))[0], {"table": pd.read_csv(source)})
    found = labels(image_dls(wide, images="data/images", task="multilabel"))
    assert [found[file].strip("|") for file in FILES] == ["|".join(names[row == 1]) for row in present]


@pytest.mark.parametrize(
    ("column", "train", "test", "understood"),
    [
        ("Usage", "Training", "PublicTest", True),
        ("cohort", "train_a", "external test", True),
        ("in_test_set", 0, 1, True),
        ("use", "train", "holdout", False),
        ("stage", "dev", "test", False),
        ("partition", 0, 2, False),
        ("fold", "1", "test", False),
        ("test", 0, 1, False),
        ("part", "tr", "te", False),
    ],
)
def test_a_tables_own_test_images_are_never_trained_on(column, train, test, understood):
    source = table(file=FILES, label=ROWS % 2, **{column: np.where(ROWS < 30, train, test)})
    if not understood:
        with pytest.raises(ValueError, match=f"{column} is .*not train, valid or test.*split_col=False"):
            image_dls(source)
        assert len(labels(image_dls(source, split_col=False))) == N
        source = table(file=FILES, label=ROWS % 2, **{column: np.where(ROWS < 30, "train", "test")})
    assert set(labels(image_dls(source))) == set(FILES[:30])


@pytest.mark.parametrize("form", ["{:03}Y", "{} mm", "{},5 cm", "${}", "{}%"])
def test_numbers_with_a_unit_are_no_classes(form):
    source = table(file=FILES, y=[form.format(20 + i) for i in ROWS])
    with pytest.raises(ValueError, match='with a unit.*task="regression"'):
        image_dls(source)
    found = labels(image_dls(source, task="regression"))
    assert [float(found[file]) for file in FILES] == (20 + ROWS + 0.5 * ("," in form)).tolist()


def test_flags_of_any_two_words_work_or_are_quoted():
    def source(no, yes):
        return table(file=FILES, **{name: np.where(ROWS // k % 2, yes, no) for k, name in ((1, "Rash"), (2, "Scar"))})

    assert labels(image_dls(source("Unchecked", "Checked")))["3.png"] == "Rash|Scar"
    for options in {}, {"label_col": ["Rash", "Scar"]}:
        with pytest.raises(ValueError, match="'ja'.*'nein'.*write 1"):
            image_dls(source("nein", "ja"), **options)
    assert labels(image_dls(source(0, 1)))["3.png"] == "Rash|Scar"


DISC = (255 * (np.hypot(*np.mgrid[-16:16, -16:16]) < 9)).astype(np.uint8)


@pytest.mark.parametrize(
    "stray", ["{}.bmp", "{}_roi.tif", "{}_roi.png", "outlines/{}.png", "{}_roi.jpg", "small/{}.png"]
)
def test_files_of_another_kind_are_asked_about(stray):
    photos = set()
    for i in range(16):
        smooth = Image.open(save(f"{'ab'[i % 2]}/{i}.png")).crop((0, 0, 6, 6)).resize((96, 96), Image.BICUBIC)
        grain = np.random.default_rng(i).integers(8, size=(96, 96), dtype=np.uint8)
        photos.add(save(f"{'ab'[i % 2]}/{i}.png", np.array(smooth) // 2 + grain))
        other = np.array(smooth.resize((24, 24))) if "small" in stray else np.roll(DISC, i // 3).repeat(2, 0)
        save(f"{'ab'[i % 2]}/{stray.format(i)}", other)
    with pytest.raises(ValueError, match="16 file.* masks or thumbnails.*skip_broken=True"):
        image_dls("data")
    assert {Path(name) for dl in image_dls("data", skip_broken=True).loaders for name in dl.dataset.ids} == photos


def test_a_nas_and_named_masks_are_passed_over_in_a_rows_folder():
    for p in range(10):
        save(f"P{p}/0.png"), save(f"P{p}/0_mask.png", DISC), save(f"P{p}/@eaDir/0.png/SYNOPHOTO_THUMB_M.jpg")
    rows = pd.DataFrame({"patient_id": [f"P{p}" for p in range(10)], "label": [0, 1] * 5})
    dls = image_dls(rows, images="data")
    assert sorted(name for dl in dls.loaders for name in dl.dataset.ids) == [f"data/P{p}/0.png" for p in range(10)]


def dicom(pixels, path=None, **tags):
    data = pydicom.Dataset()
    data.SOPClassUID = pydicom.uid.CTImageStorage
    data.set_pixel_data(np.array(pixels, np.uint16), "MONOCHROME2", 12)
    data.update(tags)
    if path:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    data.save_as(file := path or io.BytesIO(), enforce_file_format=True)
    return Path(path) if path else file.getvalue()


def test_scouts_and_dose_screens_are_left_out():
    kinds = {
        "slice": {"ImageType": ["ORIGINAL", "PRIMARY", "AXIAL", "LOW_DOSE", "SCREENING"]},
        "scout": {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        "dose": {"SOPClassUID": pydicom.uid.SecondaryCaptureImageStorage},
    }
    for p in range(10):
        for name, tags in kinds.items():
            pixels = np.random.default_rng(p).integers(4096, size=(8, 8))
            dicom(pixels, f"data/{'ab'[p % 2]}/{p}/{name}.dcm", StudyInstanceUID=f"2.25.{p}", **tags)
    with pytest.warns(UserWarning, match="Left out 20 DICOM"):
        assert set(labels(image_dls("data"))) == {"slice.dcm"}


@pytest.mark.parametrize("classes", [("left", "right"), ("L", "R"), ("LeftEffusion", "normal")])
def test_sides_are_not_mirrored_unless_asked(classes):
    source = np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype=np.uint8), list(classes) * 10
    assert not image_dls(source).suggested.flip and image_dls(source, flip=True).suggested.flip
    assert not image_dls(source, recipe="strong").asked.flip


def test_test_dl_reads_nested_folders_as_image_dls_does():
    files = [save(f"{i % 3}/{1 + i % 2}/{i}.png") for i in range(30)]
    dls = image_dls("data", classes=["0", "1", "2"], groups=False)
    for some in files, files[:1], files[::3]:
        assert dls.test_dl(some, with_labels=True).dataset.labels.tolist() == [int(file.parts[1]) for file in some]


def item(**elements):
    found = pydicom.Dataset()
    for name, value in elements.items():
        found.add_new(
            name, {"LUTDescriptor": "US", "LUTData": "OW"}.get(name) or pydicom.datadict.dictionary_VR(name), value
        )
    return [found]


STORED = np.array([[0, 100, 1000], [2000, 3000, 4095]])
CURVE = (4095 * np.linspace(0, 1, 4096) ** 0.5).astype("<u2")
WINDOW = {"WindowCenter": 2048, "WindowWidth": 4096}
TABLE = item(LUTDescriptor=[4096, 0, 12], LUTData=CURVE.tobytes())
RESCALED = item(PixelValueTransformationSequence=item(RescaleSlope=2, RescaleIntercept=-1024))
HEADERS = {
    "table": ({"VOILUTSequence": TABLE}, CURVE[STORED] / 4095),
    "short table": (
        {"VOILUTSequence": item(LUTDescriptor=[2000, 500, 12], LUTData=CURVE[:2000].tobytes())},
        CURVE[(STORED - 500).clip(0, 1999)] / 4095,
    ),
    "presentation table": (WINDOW | {"PresentationLUTSequence": TABLE}, CURVE[STORED] / 4095),
    "inverse": (WINDOW | {"PresentationLUTShape": "INVERSE"}, 1 - STORED / 4095),
    "inverse, said twice": (
        {"PresentationLUTShape": "INVERSE", "PhotometricInterpretation": "MONOCHROME1"},
        4095 - STORED,
    ),
    "shared rescale": ({"SharedFunctionalGroupsSequence": RESCALED}, 2 * STORED - 1024),
    "frame's window": ({"PerFrameFunctionalGroupsSequence": item(FrameVOILUTSequence=item(**WINDOW))}, STORED / 4095),
}


@pytest.mark.parametrize("name", HEADERS)
def test_a_dicom_header_says_how_to_read_the_values(name):
    tags, expected = HEADERS[name]
    assert_allclose(load_image(dicom(STORED, **tags))[0], expected, atol=1e-3)


def test_a_series_heeds_its_functional_groups_too():
    scan = read_scan([dicom(STORED, "a.dcm", SharedFunctionalGroupsSequence=RESCALED)])
    assert_allclose(scan.voxels[:, :, 0, 0].T, 2 * STORED - 1024)


def deep(i, factor):
    pixels = np.random.default_rng(i).integers(256, size=(16, 16))
    return save(f"{'ab'[i % 2]}/{i}.png", (pixels * factor).astype(np.uint16))


@pytest.mark.parametrize(("fewer", "more", "n_fewer"), [(16, 257, 10), (16, 257, 1), (16, 257, 19), (1, 16, 10)])
def test_depths_are_not_mixed_in_training(fewer, more, n_fewer):
    for i in range(20):
        deep(i, fewer if i < n_fewer else more)
    with pytest.raises(ValueError, match=f"{n_fewer} of 20 deep images seem to have fewer bits.*same_scale=True"):
        image_dls("data")
    if n_fewer == 10:
        assert len(image_dls("data", same_scale=True).train_ds) == 16
    for i in range(n_fewer):
        deep(i, more)
    assert image_dls("data").train_ds.images.mean((1, 2, 3)).min() > 100


def test_one_image_of_fewer_bits_is_not_predicted_for():
    files = [deep(i, 257) for i in range(20)]
    learn = head_learner(image_dls("data"), "small")
    with pytest.raises(ValueError, match="convert it to that range"):
        predict(learn, [*files, deep(20, 16)])
    assert len(predict(learn, deep(20, 256))) == 1


@pytest.mark.parametrize("recipe", [None, "chaos"])
def test_a_bright_lesion_stays_brighter_than_its_organ_but_in_the_papers_recipe(recipe):
    for i in range(5):
        mask, organ = np.zeros((32, 32, 8), np.uint8), np.zeros((32, 32, 8), np.float32)
        mask[14:16, 14:16, 3:5], organ[2 * i : 20 + 3 * i, 12 - i : 18 + i * i // 2] = 1, 200
        for folder, voxels in ("images", organ + 800.0 * mask), ("masks", mask):
            Path(folder).mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels.astype(np.int16), np.eye(4)), f"{folder}/{i}.nii")
    ds = mask_dls("images", "masks", recipe=recipe, size=32).train_ds
    for x in np.stack(ds.rows), ds.reader.slices(read_scan([Path("images/0.nii")])).numpy():
        assert (x.max() > 1.5) == (recipe is None)
