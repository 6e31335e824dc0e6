"""The command line, from a folder to predictions."""

import io
from pathlib import Path

import pandas as pd
import pytest
from helpers import IMAGES, LABELS
from PIL import Image

from outheads import Study, get_head, open_model
from outheads.cli import main

CLASSES = ["=zero", "<b>één"]


@pytest.fixture
def photos():
    for i in (LABELS[:400] < 2).nonzero()[0]:
        Path("photos", CLASSES[LABELS[i]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[i]).save(Path("photos", CLASSES[LABELS[i]], f"p{i // 20}_{i}.png"))
    return "photos"


@pytest.mark.parametrize(
    "flags", [["--head", "sparse"], ["--head", "fastai"], ["--arch", "resnet18", "--no-pretrained"]]
)
def test_train_and_predict(photos, flags):
    epochs = "1" if "--arch" in flags else "20"
    assert main(["train", photos, "--recipe", "adam", "--epochs", epochs, *flags]) == 0
    assert main(["predict", "model.safetensors", photos, "--out", "labels.csv"]) == 0
    table = pd.read_csv("labels.csv")
    truth = [Path(file).parent.name.replace("=", "'=") for file in table["file"]]
    assert len(table) == (LABELS[:400] < 2).sum() and (epochs == "1" or (table["predicted"] == truth).mean() > 0.9)
    assert open_model("model.safetensors").predict(table["file"][0])[2].max() == pytest.approx(
        table["confidence"][0], abs=1e-4
    )
    assert main(["train", photos]) == main(["predict", "model.safetensors", photos, "--out", "labels.csv"]) == 2


def test_train_defaults_to_the_plain_head_at_its_own_settings(photos):
    def weights(out, *flags):
        assert main(["train", photos, "--epochs", "1", "--out", out, *flags]) == 0
        return get_head(open_model(out).model).weight

    default = weights("a")
    assert default.equal(weights("b", "--head", "trained", "--recipe", "sgd_plain"))
    assert not default.equal(weights("c", "--head", "trained", "--recipe", "sgd"))


@pytest.mark.report
def test_compare_carries_on_by_itself_and_its_study_predicts(photos, capsys):
    flags = [
        "compare",
        photos,
        "--heads",
        "1to1",
        "--epochs",
        "2",
        "--trials",
        "2",
        "--groups",
        r"(p\d+)_",
        "--n-jobs",
        "1",
    ]
    assert main([*flags, "--seeds", "1"]) == main([*flags, "--seeds", "2"]) == 0
    [folder] = Path().glob("outheads-study-*")
    assert Study.open(folder).verdict in capsys.readouterr().out
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "split by group" in page and "http" not in page.split("base64")[0]
    assert main(["predict", str(folder), photos, "--head", "1to1"]) == 0
    assert list(pd.read_csv(io.StringIO(capsys.readouterr().out)))[3:] == ["p(<b>één)", "p(=zero)", "unfamiliar"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("compare missing", "missing does not exist"),
        ("compare --heads ensamble", "Did you mean 'ensemble'"),
        ("compare --arch resnet-18", "Did you mean 'resnet18'"),
        ("compare --arch timm/resnet18.nope --no-pretrained", "Check the name"),
        ("compare --pretrained", "no pretrained weights"),
        ("compare --metric f1", "Allowed: accuracy"),
        ("compare --seeds 0", "seeds must be"),
        ("compare --epochs 0", "epochs must be"),
        ("compare --size 0", "size must be"),
        ("compare --folds 1", "folds must be"),
        ("compare --per-class -1", "per_class must be"),
        ("compare --n-jobs 0", "n_jobs must be"),
        ("compare --groups patient", "finds nothing in"),
        ("compare .", "inside the data folder"),
        ("compare --arch squeezenet1_1 --no-pretrained --size 8", "does not run on inputs"),
        ("train missing", "missing does not exist"),
        ("predict model.safetensors .", "no model file"),
    ],
)
def test_bad_flags_fail_before_anything_is_written(flags, message, capsys):
    assert main(flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_advice_names_the_flag(capsys):
    assert main(["paper", "aptos"]) == 2
    assert capsys.readouterr().err.endswith("(In the shell, images= is --images.)\n")
    assert main(["train", "nowhere", "--arch", "small", "--pretrained"]) == 2
    assert "In the shell" not in capsys.readouterr().err


def test_advice_names_a_negative_flag(photos, capsys):
    assert main(["train", photos, "--arch", "small", "--pretrained"]) == 2
    assert "pretrained=False is --no-pretrained" in capsys.readouterr().err
