"""Cases in which a number, a flag or an export was once wrong or refused, each with its right outcome."""

import io
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback
from helpers import IMAGES, LABELS, quick, tiny_net
from PIL import Image
from released import STORED
from sklearn.metrics import cohen_kappa_score
from test_choose import chosen, net
from test_rules import graded

from outheads import (
    Study,
    activation_maps,
    choose,
    evaluate,
    head_learner,
    image_dls,
    open_model,
    predict,
    sweep,
    to_onnx,
)
from outheads.cli import main
from outheads.data.reader import Reader
from outheads.study import manifest, workers
from outheads.training.familiar import Familiar
from outheads.training.linear import Axes
from outheads.training.peaks import patch_axes

pytestmark = pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained")


def write(folder, pictures, **columns):
    Path(folder).mkdir()
    for i, picture in enumerate(pictures):
        Image.fromarray(picture).save(f"{folder}/{i}.png")
    pd.DataFrame({"image": [f"{i}.png" for i in range(len(pictures))]} | columns).to_csv(f"{folder}/t.csv", index=False)
    return f"{folder}/t.csv"


def two_classes(n, seed=0):
    return graded(n, seed=seed, shares=(0.5, 0.5))


def test_a_callback_that_changes_predictions_counts_on_every_route():
    class Doubt(Callback):
        def after_pred(self):
            self.learn.pred = -self.pred

    pictures, labels = two_classes(40)
    learn = head_learner(image_dls(two_classes(40, seed=1), progress=False), tiny_net).add_cb(Doubt())
    source, files = write("new", pictures, label=labels), [f"new/{i}.png" for i in range(40)]
    expected = learn.get_preds(dl=learn.dls.test_dl(files))[0].numpy()
    assert predict(learn, files).filter(like="p(").to_numpy() == pytest.approx(expected, abs=1e-5)
    assert evaluate(learn, source).scored.y_score == pytest.approx(expected, abs=1e-5)
    assert evaluate(learn).scored.y_score == pytest.approx(learn.get_preds()[0].numpy(), abs=1e-5)


def test_cuts_for_patients_follow_the_patients_proportions():
    pictures, grades = graded(240, shares=(0.125, 0.125, 0.75))
    patients = [f"{y}-{np.sum(grades[:i] == y) // (6 if y == 2 else 1)}" for i, y in enumerate(grades)]
    rows = chosen(
        write("data", pictures, grade=grades, patient_id=patients), metric="kappa", per_patient=True
    ).predictions
    labels, given = rows["label"].astype(int), rows["predicted"].astype(int)
    assert abs(np.bincount(given) - np.bincount(labels)).max() < 0.1 * len(rows)
    likeliest = rows.filter(like="p(").to_numpy().argmax(1)
    ours, plain = (cohen_kappa_score(each, labels, weights="quadratic") for each in (given, likeliest))
    assert ours > plain - 0.05


def test_a_model_remembers_its_column_and_its_codes():
    (pictures, ill), (others, truth) = two_classes(60), two_classes(30, seed=1)
    source = write("data", pictures, label=np.arange(60) % 2, effusion=ill)
    chosen(source, label_col="effusion", classes=["well", "ill"], folds=2, out="study")
    learn = open_model("study/model.safetensors", arch=net())
    both = write("both", others, label=1 - truth, effusion=truth)
    for outside in both, "both":
        assert evaluate(learn, outside).predictions["label"].tolist() == np.array(["well", "ill"])[truth].tolist()

    renamed = write("renamed", others, label=truth)
    with pytest.raises(ValueError, match="learned the column 'effusion'.*label_col='label'"):
        evaluate(learn, renamed)
    assert evaluate(learn, renamed, label_col="label").table.equals(evaluate(learn, both).table)


def test_a_lone_column_of_another_kind_is_not_taken_for_the_label():
    (pictures, grades), (others, truth) = two_classes(60), two_classes(30, seed=1)
    learn = chosen(write("data", pictures, kl_grade=grades), folds=2).learner()
    with pytest.raises(ValueError, match="learned the column 'kl_grade'"):
        evaluate(learn, write("sexes", others, sex=truth))
    assert evaluate(learn, write("labels", others, label=truth)).score("auc").value > 0.6


def test_one_flag_column_in_another_case_is_scored():
    (pictures, first), (others, truth) = two_classes(60), two_classes(30, seed=1)
    source = write("data", pictures, oa=first, cyst=np.arange(60) % 2, spur=np.arange(60) // 2 % 2)
    found = evaluate(chosen(source, folds=2).learner(), write("outside", others, OA=truth))
    assert found.scored.y_true[:, 0].tolist() == truth.tolist() and set(found.scored.unknown) == {"cyst", "spur"}


def test_numbers_for_a_model_of_names_are_asked_about_without_a_guess():
    (pictures, ill), (others, truth) = two_classes(60), two_classes(30, seed=1)
    learn = chosen(write("data", pictures, label=np.array(["normal", "cancer"])[ill]), folds=2).learner()
    outside = write("outside", others, label=truth)
    with pytest.raises(ValueError, match="the name for 0, then that for 1") as error:
        evaluate(learn, outside)
    assert "classes=[" not in str(error.value)
    assert evaluate(learn, outside, classes=["normal", "cancer"]).score("auc").value > 0.6
    only_ill = write("ill", others[truth == 1], label=truth[truth == 1])
    assert set(evaluate(learn, only_ill, classes=["normal", "cancer"]).predictions["label"]) == {"cancer"}


@pytest.mark.parametrize("seed", range(5))
def test_one_odd_image_does_not_set_the_limit(seed):
    torch.manual_seed(seed)
    train, own = 2 + torch.randn(40, 200), 2 + torch.randn(500, 200)
    train[0] = 2 + 4 * torch.randn(200)
    familiar = Familiar.fitted([train], [None] * 40)
    assert familiar(own).float().mean() <= 0.03 and familiar(2 + 2.5 * torch.randn(500, 200)).float().mean() >= 0.95


def test_a_map_of_the_middle_grade_claims_no_more_than_its_members_give():
    pictures, grades = graded(120, shares=(0.3, 0.4, 0.3))
    learn = chosen((pictures, grades), arch=str(STORED / "vit"), metric="kappa", folds=2).learner()
    assert max(activation_maps(learn, each, "1").share for each in pictures[:5]) < 0.9


def test_dead_channels_leave_the_axes_finite():
    places = torch.randn(60, 4, 512).relu()
    places[..., 100:] = 0
    with patch("torch.linalg.eigh", wraps=torch.linalg.eigh) as eigh:
        assert patch_axes(places)(places).isfinite().all()
    assert (eigh.call_args[0][0].dtype, eigh.call_args[0][0].device.type) == (torch.float64, "cpu")


@pytest.mark.parametrize(("labels", "metric"), [(np.linspace(0, 1, 60), "mae"), (["a", "a|b", "b|c"] * 20, "auc")])
def test_a_sweep_shows_the_tasks_own_metric(labels, metric):
    options = {"arch": tiny_net, "seeds": 1, "epochs": 1, "n_jobs": 1, "progress": False}
    found = sweep((IMAGES[:60], labels), over={"lr": [0.01]}, heads=["trained"], **options)
    assert metric in repr(found) and found.table[metric, "mean"].tolist() == found.runs[metric].tolist()
    assert found.plot().axes


def test_a_regression_that_magnifies_a_grey_level_is_exported():
    learn = head_learner(image_dls((IMAGES[:60], np.linspace(0, 1, 60)), size=12, progress=False), tiny_net)
    x = learn.dls.valid.one_batch()[0]
    with torch.no_grad():
        learn.model.fc.weight *= 1e4
        learn.model.fc.bias.sub_(learn.model.eval()(x).mean().item())
    assert to_onnx(learn, "model.onnx").exists()


@pytest.mark.parametrize(
    "tags", [{"RescaleSlope": 1, "RescaleIntercept": 0}, {"WindowCenter": 128, "WindowWidth": 256}]
)
def test_dicom_of_8_bits_stays_8_bits(tags, capsys):
    from pydicom import Dataset, uid

    for i in range(12):
        data = Dataset()
        data.SOPClassUID, data.SOPInstanceUID = uid.SecondaryCaptureImageStorage, uid.generate_uid()
        data.set_pixel_data(IMAGES[i] // 4, "MONOCHROME2", 8)
        data.update(tags)
        Path("data", "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        data.save_as(f"data/{'ab'[i % 2]}/{i}.dcm", enforce_file_format=True)
    assert main(["train", "data", "--arch", "small", "--epochs", "1", "--no-progress"]) == 0
    assert main(["onnx", "model.safetensors", "model.onnx"]) == 0
    assert "1 band for grey" in capsys.readouterr().out

    depth, white = ("torch.int32", 63) if "RescaleSlope" in tags else ("torch.float32", 63 / 255)
    earlier = Reader((8, 8), ranges={depth: [[0, white]]}, dimmest={depth: white})  # as such files used to be read
    assert earlier.pixels(earlier.decode("data/a/0.dcm"))[0].numpy() == pytest.approx(
        IMAGES[0] // 4 / 63 * 255, abs=0.01
    )


def test_a_kill_while_a_study_is_set_aside_keeps_its_record():
    pictures, labels = two_classes(60)
    source = write("data", pictures, label=labels)
    chosen(source, folds=2, out="study")
    pd.read_csv(source).assign(label=np.r_[1 - labels[:2], labels[2:]]).to_csv(source, index=False)
    with patch.object(manifest, "write_manifest", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        chosen(source, folds=2, out="study")
    assert "2 label(s) were changed" in chosen(source, folds=2, out="study").methods


def test_an_unfinished_study_has_no_score():
    study = quick(out="study", epochs=1)
    Path(f"study/runs/{list(study.results.scored.values())[-1].key}.json").unlink()
    opened = Study.open("study")
    assert np.isnan(opened.score.value) and "no score until" in opened.verdict
    with pytest.raises(ValueError, match="not finished"):
        opened.evaluate()


def test_workers_fit_in_a_containers_memory():
    def limited(path, *args, real=io.open, **options):
        return io.StringIO(f"{4 << 30}\n") if str(path).endswith("memory.max") else real(path, *args, **options)

    host = SimpleNamespace(total=256 << 30)
    with (
        patch("psutil.virtual_memory", lambda: host),
        patch.object(workers, "effective_n_jobs", lambda _: 32),
        patch("io.open", limited),
    ):
        assert workers.count_workers(None) == 2


def test_nothing_on_the_cpu_seeds_a_gpu():
    with patch("torch.cuda.manual_seed_all") as every, patch("torch.cuda.manual_seed") as one:
        Axes.of(torch.randn(770, 770))
        quick(epochs=1, seeds=1, augment=lambda x: x + torch.rand(()))
        study = choose((IMAGES[:60], LABELS[:60] % 2), arch=tiny_net(4), folds=2, progress=False)
    assert study.is_scored and not every.called and not one.called


def test_scored_predictions_are_never_in_tf32():
    learn, allowed = head_learner(image_dls(two_classes(40), progress=False), tiny_net), set()
    learn.model.register_forward_hook(lambda *_: allowed.add(torch.backends.cudnn.allow_tf32))
    evaluate(learn)
    evaluate(learn, two_classes(10, seed=1))
    assert allowed == {False} and torch.backends.cudnn.allow_tf32
