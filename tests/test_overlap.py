"""Copies and look-alikes in a source's own splits, and overlap between a model's data and an external set."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastai.learner import load_learner
from helpers import quick
from PIL import Image
from scipy.ndimage import gaussian_filter

from outheads import Study, evaluate, head_learner, image_dls, open_model
from outheads.cli import main


def photo(seed, path):
    x = gaussian_filter(np.random.default_rng(seed).random((32, 32)), 1.5)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((220 * (x - x.min()) / np.ptp(x)).astype(np.uint8)).save(path)


def people(root, name, seed, patients=range(12), each=3):
    for p in patients:
        for i in range(each):
            photo([seed, p, i], f"{root}/{'ab'[p % 2]}/{name.format(p=p + 10, i=10 * seed + i)}")
    return root


def study_of(source):
    return quick(source, arch="small", folds=2, per_class=None, heads=["trained"], seeds=1, epochs=1, out="study")


@pytest.mark.parametrize("name", ["patient{p}_{i}.png", "0{p}_{i}.png"])
def test_an_external_set_has_other_patients(name):
    study_of(people("data", name, 0))
    learn, again = Study.open("study").learner(), people("again", name, 1, range(4), each=1)
    with pytest.raises(ValueError, match="4 of these patients.*new_patients=True"):
        evaluate(learn, again)
    assert "patients was not checked." in " ".join(evaluate(learn, again, new_patients=True).notes())
    assert main(["evaluate", "study", again]) != 0 and main(["evaluate", "study", again, "--new-patients"]) == 0
    assert len(evaluate(learn, people("new", name, 2, range(20, 26))).predictions) == 18


@pytest.mark.parametrize("groups", [None, r"(\d+)_"])
def test_a_few_shared_patients_are_found_among_many_new_ones(groups):
    learn = head_learner(image_dls(people("data", "0{p}_{i}.png", 0, range(20)), groups=groups, valid_pct=0.1), "small")
    with pytest.raises(ValueError, match="[123] of these patients"):
        evaluate(learn, people("away", "0{p}_{i}.png", 1, range(17, 37)))


def test_a_tables_patients_are_compared_in_any_spelling():
    for root, seed, ids in ("data", 0, "P{:03}"), ("away", 1, "p{}"):
        for i in range(24):
            photo([seed, i], f"{root}/{i}.png")
        rows = [(f"{i}.png", i % 2, ids.format(i + 22 * seed)) for i in range(24)]
        pd.DataFrame(rows, columns=["file", "label", "MRN"]).to_csv(f"{root}/labels.csv", index=False)
    with pytest.raises(ValueError, match="(?s)2 of these patients.*p22, p23"):
        evaluate(study_of("data").learner(), "away")


@pytest.mark.parametrize("kind", ["bmp", "jpg"])
def test_saved_again_the_training_images_are_refused_wherever_the_study_is_known(kind):
    study = study_of(people("data", "x{p}{i}.png", 0))
    for i, path in enumerate(Path("data").rglob("*.png")):
        Path("away", path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).resize((40, 40) if kind == "jpg" else (32, 32)).save(f"away/{path.parent.name}/{i}.{kind}")
    own = head_learner(image_dls("data"), "small")
    with pytest.raises(ValueError, match="trained on 2[89] of these images"):
        evaluate(own, "away")
    shutil.rmtree("data")
    for learn in study.learner(), Study.open("study").learner():
        with pytest.raises(ValueError, match='trained on 36 of these images.*copies="ignore"'):
            evaluate(learn, "away")
    assert "were not looked for" in " ".join(evaluate(learn, "away", copies="ignore").notes())


def test_a_shared_model_tells_nothing_and_says_that_it_checked_nothing():
    source = people("data", "patient{p}_{i}.png", 0)
    study_of(source)
    study = Study.open("study")
    shared = Path(shutil.copy(study.model_file(study.decision.delivered), "shared.safetensors"))
    study.learner().export(Path("shared.pkl").absolute())
    marks = [hashlib.sha256(path.read_bytes()).hexdigest()[:12] for path in Path(source).rglob("*.png")]
    for path in shared, Path("shared.pkl"):
        assert not [mark for mark in [*marks, "patient1"] if mark.encode() in path.read_bytes()]
    for i, learn in enumerate([open_model(shared), load_learner("shared.pkl")]):
        evaluate(learn, source, out=f"report{i}")
        assert "Overlap with the training data was not checked" in Path(f"report{i}/report.html").read_text("utf-8")


def trained_on(**options):
    return {Path(name).name for dl in image_dls("data", **options).loaders[:2] for name in dl.dataset.ids}


def test_only_true_copies_leave_the_training_set_unless_the_user_says_otherwise():
    for i in range(20):
        photo(i, f"data/train/{'ab'[i % 2]}/{i}.png")
        photo(100 + i, f"data/test/{'ab'[i % 2]}/t{i}.png")
    Image.open("data/train/a/0.png").rotate(90).save("data/test/a/t0.png")
    alike = np.array(Image.open("data/train/a/2.png"))
    alike[8:24, 15] += 5  # a faint crack, which makes it the other class
    Image.fromarray(alike).save("data/test/b/t1.png")
    everything = {f"{i}.png" for i in range(20)}
    with pytest.warns(UserWarning, match='copies="ignore"'):
        assert everything - trained_on() == {"0.png"}
    with pytest.warns(UserWarning, match='1 test image.* look-alike.*copies="drop_lookalikes"'):
        trained_on()
    assert everything - trained_on(copies="drop_lookalikes") == {"0.png", "2.png"}
    assert everything == trained_on(copies="ignore")
    with pytest.raises(ValueError, match="copies"):
        trained_on(copies="keep")


@pytest.mark.parametrize(
    "name", ["{c}_original_{stem}.png_{n:08x}.png", "zoomed {n} of {stem} final.png", "{n}_{stem}.png"]
)
def test_copies_that_bear_their_originals_name_stay_with_it(name):
    owners = {}
    for p in range(40):
        stem, label = f"img{p}", "ab"[p % 2]
        for k, file in enumerate([f"{stem}.png", name.format(c=label, stem=stem, n=991 * p + 50)][: 1 + (p < 4)]):
            photo([p, k], f"data/{label}/{file}")
            owners[file] = p
    for seed in range(6):
        loaders = image_dls("data", seed=seed, valid_pct=0.5).loaders
        train, valid = ({owners[Path(each).name] for each in dl.dataset.ids} for dl in loaders)
        assert not train & valid
