"""Real images, from the folder that OUTHEADS_DATA names."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.metrics import accuracy
from PIL import Image

from outheads import Votes, compare, head_learner, image_dls, mask_dls, maximize
from outheads.analysis.maps import standardising

QUICK = {"seeds": 1, "trials": 0, "n_jobs": 1, "progress": False}


def test_heads_learn_cifar(real_data):
    study = compare(real_data / "cifar10.npz", heads=["ensemble"], per_class=30, epochs=8, **QUICK)
    assert "299 training, 1,000 validation, 2,000 test" in study.description, "one is a near-copy of a test image"
    assert study.runs["accuracy"].iloc[-1] > 0.2


def test_imagenettes_val_folder_is_the_test_set_of_a_study(real_data):
    study = compare(real_data / "imagenette", heads=["sparse"], size=32, epochs=1, **QUICK)
    assert "400 training, 100 validation, 300 test" in study.description
    assert study.runs["status"][0] == "ok"


def test_a_pretrained_ensemble_works_from_its_first_epoch(real_data):
    dls = image_dls(real_data / "cub20", size=96, per_class=8)
    learn = head_learner(dls, "resnet18.a1_in1k", "ensemble", metrics=accuracy)
    learn.fit_one_cycle(1)
    assert learn.recorder.values[-1][-1] > 0.3  # chance is 0.05


def test_maximize_goes_far_beyond_photographs(real_data):
    learn = head_learner(image_dls(real_data / "cub20", size=64, per_class=5), "resnet18.a1_in1k", "ensemble")
    pictures, (mean, std) = maximize(learn, 0, heads=2, steps=100, progress=False), standardising(learn)
    excited = Votes(learn.model, [((pictures - mean) / std, torch.zeros(2, dtype=torch.long))]).logits[:, :2, 0]
    assert (excited.diagonal() > 2 * Votes(learn).logits[:, :2, 0].amax(0)).all()


def test_no_knee_patient_is_on_both_sides_of_a_split(real_data):
    table = pd.read_csv(real_data / "knee_oa" / "labels.csv").set_index("filename")
    dls = image_dls(real_data / "knee_oa", size=16)
    rows = [table.loc[[Path(name).name for name in dl.dataset.ids]] for dl in dls.loaders]
    assert sum(each["patient_id"].nunique() for each in rows) == table["patient_id"].nunique()
    assert [set(each["split"]) for each in rows] == [{"train"}, {"train"}, {"test"}]
    assert pd.concat(rows)["kl_grade"].tolist() == [k for dl in dls.loaders for k in dl.dataset.labels.tolist()]


@pytest.mark.filterwarnings("ignore:There is no validation set")
def test_one_patients_dicom_and_nifti_give_the_same_slices(real_data):
    dicom, nifti = (mask_dls(real_data / name, size=128).train_ds for name in ("chaos_ct_dicom", "chaos_ct_nifti"))
    assert (dicom.images - nifti.images[1::4]).abs().mean() < 0.02  # the DICOM files are every fourth slice
    assert (dicom.labels == nifti.labels[1::4]).float().mean() > 0.995
    assert dicom.images[:, 0][dicom.labels == 1].std() < 0.05  # a liver is all one grey


def test_liver_slices_are_split_by_patient(real_data):
    root = real_data / "chaos_mr_liver"
    patients = pd.read_csv(root / "slices.csv").set_index("filename")["patient_id"]
    dls = mask_dls(root / "images", root / "masks", size=32)
    assert [patients[[Path(name).name for name in dl.dataset.ids]].nunique() for dl in dls.loaders] == [14, 3]


def test_hippocampus_volumes_come_to_one_scale(real_data):
    ds = mask_dls(real_data / "hippocampus").train_ds
    means = torch.stack([volume.mean() for volume in ds.images.split([case.shape[0] for case in ds.cases])])
    assert (ds.c, len(means)) == (3, 80)
    assert 0.4 < means.min() < means.max() < 0.8


def organ_table(root):
    organs = {63: "liver", 126: "right kidney", 189: "left kidney", 252: "spleen"}
    masks = {path.name: np.asarray(Image.open(path)) for path in sorted((root / "masks_organs").glob("*.png"))}
    shown = ["|".join(name for value, name in organs.items() if value in mask) for mask in masks.values()]
    return pd.DataFrame(
        {"file": list(masks), "organs": shown, "area": [100 * (m == 63).mean() for m in masks.values()]}
    )


@pytest.mark.parametrize(("column", "metric", "least"), [("organs", "auc", 0.75), ("area", "correlation", 0.3)])
def test_organs_and_the_livers_area_are_learned_across_patients(real_data, column, metric, least):
    root = real_data / "chaos_mr_liver"
    settings = {"heads": ["ensemble"], "size": 48, "epochs": 60, "lr": 0.01, **QUICK}
    study = compare(organ_table(root), images=root / "images", label_col=column, **settings)
    assert "split by patient (2 + 1 + 1)" in study.description
    assert "has no images" not in study.verdict
    assert study.runs[metric].min() > least  # a constant scores an AUC of 0.5, and no correlation
