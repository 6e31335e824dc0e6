"""`choose` where the label belongs to a patient or to a volume."""

import shutil
from itertools import product
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import seeded_net
from PIL import Image
from pydicom import Dataset, dcmread
from pydicom.uid import CTImageStorage, generate_uid
from sklearn.metrics import roc_auc_score

from outheads import Study, check, choose, compare, embed, evaluate, image_dls, open_model, predict, to_onnx
from outheads.cli import main
from outheads.data.volume_reader import VolumeReader

pytestmark = pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained")


def chosen(source, **options):
    return choose(source, **{"arch": seeded_net, "progress": False} | options)


def write_patients(n=90, labels=("healthy", "ill"), own_labels=False):
    """One to six images of each patient, in a folder. One image of an ill patient has a spot, and is named so."""
    rng, rows = np.random.default_rng(0), []
    for patient in range(n):
        Path(f"data/patient{patient}").mkdir(parents=True)
        count = rng.integers(1, 7)
        marked = rng.integers(count) if patient % 2 else -1
        for i in range(count):
            pixels = rng.normal(rng.uniform(70, 130), 15, (16, 16))
            y, x = rng.integers(2, 12, 2)
            pixels[y : y + 3, x : x + 3] += 110 * (i == marked)
            name = f"patient{patient}/{rng.integers(10**6)}.png"
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"data/{name}")
            label = labels[int(i == marked) if own_labels else patient % 2]
            split = "train" if patient < 2 * n / 3 else "test"
            rows.append((name, label, f"patient{patient}", split, i == marked))
    table = pd.DataFrame(rows, columns=["file", "label", "patient_id", "split", "spot"])
    table.drop(columns="spot").to_csv("data/labels.csv", index=False)
    return table


@pytest.mark.report
def test_a_committee_is_fitted_to_patients_and_names_the_image_that_counts():
    table = write_patients().query("split == 'test'")
    study = chosen("data/labels.csv", per_patient=True, metric="auc", out="study")
    scores = study.table.set_index("head")["auc"]
    assert scores["committee"] > 0.95 and scores["committee"] > scores["trained"]
    assert "multiple-instance" in study.methods

    learn = open_model("study/model.safetensors", arch=seeded_net)
    rows = predict(learn, [f"data/{name}" for name in table["patient_id"].unique()]).set_index("patient")
    stored = study.predictions.set_index("id")
    assert rows.loc[stored.index, "p(ill)"].to_numpy() == pytest.approx(stored["p(ill)"].to_numpy(), abs=2e-3)
    assert rows["images"].to_dict() == table["patient_id"].value_counts().to_dict()
    spots = table.query("spot").set_index("patient_id")["file"]
    assert np.mean([Path(rows.loc[who, "most_influential"]) == Path("data", file) for who, file in spots.items()]) > 0.9

    shuffled = predict(learn, table.sample(frac=1, random_state=0), folder="data").set_index("patient")
    assert shuffled.loc[rows.index, "p(ill)"].to_numpy() == pytest.approx(rows["p(ill)"].to_numpy(), abs=1e-5)
    assert len(predict(learn, table, folder="data", per_patient=False)) == len(table)
    for found in evaluate(study.learner(), split="test"), evaluate(learn, "data/labels.csv"):
        assert found.scored.y_score == pytest.approx(study.evaluate().scored.y_score, abs=2e-3)


@pytest.mark.parametrize(
    ("labels", "options", "rule"),
    [
        (("normal", "abnormal"), {}, "'abnormal' if any"),
        (("0", "2"), {"task": "grades"}, "'2' if any"),
        (("a", "a|b"), {}, "every label"),
    ],
)
def test_labels_that_differ_within_a_patient_follow_a_stated_rule(labels, options, rule):
    table = write_patients(30, labels, own_labels=True)
    study = chosen("data/labels.csv", per_patient=True, **options)
    is_ill = table.groupby("patient_id")["spot"].any()[study.predictions["id"]]
    assert study.predictions["label"].tolist() == [labels[each] for each in is_ill]
    assert rule in study.description and rule in study.methods


def test_classes_without_an_order_get_a_question_and_a_missing_label_a_name():
    table = write_patients(12, ("cat", "dog"), own_labels=True).drop(columns="spot")
    with pytest.raises(ValueError, match=r"Patient 'patient\d+' has images of \['cat', 'dog'\].*task='grades'"):
        chosen(table, images="data", per_patient=True)
    table.loc[table["patient_id"] == "patient7", "label"] = None
    with pytest.raises(ValueError, match="no value for label.*patient7"):
        chosen(table, images="data", per_patient=True)


def test_new_patients_are_found_as_the_training_patients_were_named():
    table = write_patients(18).drop(columns="spot")
    learn = chosen(table.replace(r"^patient(\d+)$", r"P\1", regex=True), images="data", per_patient=True).learner()
    for patient, visit, i in product(["P101", "P102"], ["first", "second"], range(2)):
        Path("new", patient, visit).mkdir(parents=True, exist_ok=True)
        shutil.copy(Path("data", table["file"][i]), Path("new", patient, visit, f"im{i}.png"))
    for source in "new", shutil.make_archive("new", "zip", "new"):
        assert predict(learn, source)[["patient", "images"]].to_numpy().tolist() == [["P101", 4], ["P102", 4]]
    assert predict(learn, "new/P102")["patient"].tolist() == ["P102"]
    by_folder = pd.DataFrame({"patient_id": ["P102", "P101"]})
    assert predict(learn, by_folder, folder="new")["images"].tolist() == [4, 4]
    with pytest.raises(ValueError, match="has no patient in the column"):
        predict(learn, table.assign(patient_id=table["patient_id"].mask(table.index == 3)), folder="data")


def test_a_patients_folder_without_a_row_is_named():
    table = write_patients(18).groupby("patient_id", as_index=False)["label"].first()
    found = check(table.query("patient_id != 'patient7'"), images="data", per_patient=True)
    assert any("no row in the table, such as patient7" in text for text in found.warnings)


def volume(rng, ill, n_slices=8):
    """A CT of soft tissue in air, with a dense spot in one slice if it is `ill`."""
    voxels = np.full((n_slices, 20, 20), -1000.0)
    voxels[:, 2:-2, 2:-2] = rng.normal(rng.uniform(0, 60), 25, (n_slices, 16, 16))
    z, (y, x) = rng.integers(n_slices), rng.integers(4, 12, 2)
    voxels[z, y : y + 4, x : x + 4] += 900 * ill
    return voxels.astype(np.int16)


def write_nifti(path, voxels):
    nibabel.Nifti1Image(voxels.T, np.diag([-1.0, -1, 1, 1])).to_filename(f"{path}.nii.gz")


def write_series(path, voxels):
    path.mkdir()
    series = generate_uid()
    for name, z in enumerate(np.random.default_rng(0).permutation(len(voxels))):
        data = Dataset()
        data.SOPClassUID, data.SOPInstanceUID, data.SeriesInstanceUID = CTImageStorage, generate_uid(), series
        data.ImagePositionPatient, data.ImageOrientationPatient = [0, 0, int(z)], [1, 0, 0, 0, 1, 0]
        data.PatientID, data.RescaleSlope, data.RescaleIntercept = path.name, 1, -1024
        data.set_pixel_data((voxels[z] + 1024).astype(np.uint16), "MONOCHROME2", 16, generate_instance_uid=False)
        data.save_as(path / f"{name}.dcm", enforce_file_format=True)


def write_volumes(write, n=40, folder="data", seed=0):
    rng, rows = np.random.default_rng(seed), []
    for i in range(100 * seed, 100 * seed + n):
        label = ["healthy", "ill"][i % 2]
        Path(folder, label).mkdir(parents=True, exist_ok=True)
        write(Path(folder, label, f"case{i}"), volume(rng, i % 2, 7 + i % 3))
        rows.append({"scan": f"case{i}", "label": label, "age": 40 + 7 * i % 23, "weight": 70.5 + 9 * (i % 2) + i / 50})
    return pd.DataFrame(rows)


@pytest.mark.report
@pytest.mark.parametrize("write", [write_nifti, write_series])
def test_a_volume_is_one_example_by_every_route(write):
    write_volumes(write)
    new = write_volumes(write, 10, "new", seed=1)
    study = chosen("data", test="new", metric="auc", out="study")
    assert len(study.predictions) == 10 and study.score.value > 0.9
    assert "10 volumes" in study.verdict and "9 axial slices" in study.methods
    assert "case1" not in Path("study/report.html").read_text(encoding="utf-8")

    learn = Study.open("study").learner(arch=seeded_net)
    rows = predict(learn, "new")
    assert rows["p(ill)"].to_numpy() == pytest.approx(study.predictions["p(ill)"].to_numpy(), abs=2e-3)
    assert roc_auc_score(rows["file"].str.contains("ill"), rows["p(ill)"]) == pytest.approx(study.score.value)
    assert rows["unfamiliar"].mean() < 0.3
    by_table = evaluate(learn, new[["scan", "label"]], images="new", out="external")
    assert by_table.score("auc").value == pytest.approx(study.score.value)
    first = volume(np.random.default_rng(1), 0, 7)
    assert predict(learn, first)["p(ill)"][0] == pytest.approx(rows["p(ill)"][0], abs=1e-5)
    with pytest.raises(ValueError, match="was trained on 40 of these"):
        evaluate(learn, "data")
    with pytest.raises(ValueError, match="not of volumes"):
        to_onnx(learn, "model.onnx")


@pytest.mark.report
@pytest.mark.parametrize(
    ("options", "by_patient"),
    list(
        zip(
            [
                {"label_col": "label", "sensitivity": 0.9, "covariates": ["age"]},
                {"label_col": "weight", "task": "regression", "folds": 3},
                {"label_col": "label", "slices": 3, "folds": 2, "metric": "balanced_accuracy"},
            ],
            [True, False, True],
            strict=True,
        )
    ),
)
def test_volumes_go_with_the_other_options(options, by_patient):
    table = write_volumes(write_nifti, 48).assign(patient_id=[f"P{i // 4}-{i % 2}" for i in range(48)])
    study = chosen(table, images="data", per_patient=by_patient, out="study", **options)
    assert len(study.predictions) == len(predict(study.learner(), table, folder="data")) == (24 if by_patient else 48)
    assert study.learner().dls.train_ds.reader.n_slices == options.get("slices", 9)
    assert np.isfinite(study.score).all()


def test_medmnist_arrays_are_volumes_also_in_the_shell(capsys):
    rng, arrays = np.random.default_rng(0), {}
    for (split, n), kind in product([("train", 20), ("val", 6), ("test", 8)], ["images", "labels"]):
        labels = np.arange(n)[:, None] % 2
        cubes = rng.integers(100, size=(n, 28, 28, 28)) + 50 * labels[..., None, None]
        arrays[f"{split}_{kind}"] = cubes.astype(np.uint8) if kind == "images" else labels
    np.savez("organmnist3d.npz", **arrays)
    assert main(["choose", "organmnist3d.npz", "--arch", "small", "--slices", "4", "--out", "study"]) == 0
    assert "on 8 volumes" in capsys.readouterr().out
    assert len(embed("organmnist3d.npz", arch=seeded_net, slices=2, progress=False)) == 34
    assert "28 slices" in check("organmnist3d.npz").summary
    for call in image_dls, compare:
        with pytest.raises(ValueError, match="is a volume.*use choose"):
            call("organmnist3d.npz")


def test_a_volume_looks_the_same_however_its_axes_are_stored():
    voxels, reader = volume(np.random.default_rng(0), 1), VolumeReader((20, 20), n_slices=8, hounsfield=True)
    write_nifti("usual", voxels)
    nibabel.load("usual.nii.gz").as_reoriented([[2, -1], [0, 1], [1, -1]]).to_filename("turned.nii.gz")
    write_series(Path("series"), voxels)
    assert all(
        torch.equal(reader.load(each), reader.load(voxels)) for each in ("usual.nii.gz", "turned.nii.gz", "series")
    )
    voxels[0, 0, 0] = 3000  # metal would rescale a volume that was scaled by its own range
    assert torch.equal(reader.load(voxels)[:, 1:], reader.load("usual.nii.gz")[:, 1:])


def test_slices_with_their_own_labels_stay_images():
    write_volumes(write_series, 8)
    files = sorted(Path("data").rglob("*.dcm"))
    table = pd.DataFrame({"file": [str(file) for file in files], "label": ["ab"[i % 2] for i in range(len(files))]})
    assert (
        len(chosen(table, folds=2).predictions) == len(files) == len(chosen("data", slices=False, folds=2).predictions)
    )
    with pytest.raises(ValueError, match="slices of one series, and differ in label"):
        chosen(table, slices=8)


@pytest.mark.parametrize("change", ["no positions", "one series for all", "a series for each file", "a localizer"])
def test_a_slice_of_an_anonymised_series_is_no_example(change):
    write_volumes(write_series, 20)
    for file in Path("data").rglob("*.dcm"):
        data = dcmread(file)
        data.Modality, data.StudyInstanceUID = "CT", generate_uid(entropy_srcs=[file.parent.name])
        if change == "no positions":
            del data.ImagePositionPatient
        elif change != "a localizer":
            data.SeriesInstanceUID = "1.2.3" if change == "one series for all" else generate_uid()
        elif file.name == "0.dcm":
            data.SeriesInstanceUID, data.ImageType = generate_uid(), ["ORIGINAL", "PRIMARY", "LOCALIZER"]
        data.save_as(file)
    study = chosen("data", folds=2)
    assert len(study.predictions) == len(predict(study.learner(), "data")) == 20
    with pytest.raises(ValueError, match="it is one slice"):
        predict(study.learner(), "data/ill/case1/1.dcm")


def test_bad_volumes_are_named():
    table = write_volumes(write_series, 12)[["scan", "label"]]
    for file in Path("data/ill/case3").iterdir():
        file.unlink()
    with pytest.raises(ValueError, match="case3: it is missing, or the series is empty"):
        chosen(table, images="data")
    with pytest.raises(ValueError, match="case3: the series is empty"):
        chosen("data")
    Path("data/ill/case3").rmdir()
    write_nifti("data/ill/offset", volume(np.random.default_rng(0), 1) + 1024)
    with pytest.raises(ValueError, match="offset.nii.gz: it has no value below 0"):
        chosen("data")
    with pytest.raises(ValueError, match="leave out fine_tune"):
        chosen("data", fine_tune=True)
