"""What a study writes for sharing names nobody, and what it writes replaces nothing of the user's."""

import base64
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import released
import torch
from PIL import Image
from test_choose import TEST, TRAIN, chosen, net, probabilities, write_table
from test_rules import graded

from outheads import Study, open_model
from outheads.cli import main
from outheads.evaluation.privacy import breakdowns
from outheads.sources.listing import Example

pytestmark = pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained")


def readable(path):
    data = Path(path).read_bytes()
    return (data + b"".join(map(base64.b64decode, re.findall(rb'base64,([\w+/=]+)"', data)))).decode("latin-1")


@pytest.mark.report
@pytest.mark.filterwarnings("ignore:Skipped", "ignore:.*second spelling")
def test_only_the_private_page_names_people_files_or_folders(tmp_path):
    root = tmp_path / "jsmith"
    root.mkdir()
    rows = []
    for i, (picture, grade) in enumerate(zip(*graded(120, shares=(0.5, 0.3, 0.2)), strict=True)):
        Image.fromarray(picture).save(root / f"okafor_{chr(97 + i // 26)}{chr(97 + i % 26)}.png")
        p = i // 6
        about = {"patient": f"{'Mm'[i == 7]}bappe{p}", "tel": 700900100 + p, "carer": f"Lindqvist {p}", "age": 50 + p}
        about["seen_by"] = f"Dr Xavier{p % 2}"
        site = "north" if p < 10 else "south" if p < 19 else "Lindqvist's"
        rows.append(
            {"image": f"okafor_{chr(97 + i // 26)}{chr(97 + i % 26)}.png", "label": grade, "site": site} | about
        )
    (root / rows[0]["image"]).write_bytes(b"not an image")
    pd.DataFrame(rows).to_csv(root / "labels.csv", index=False)
    out = tmp_path / "jsmith-study"
    chosen(root / "labels.csv", folds=2, skip_broken=True, out=out)

    for path in [
        *(out / name for name in ("report.html", "methods.txt", "tables.tex", "model.safetensors")),
        *out.glob("figures/*"),
    ]:
        assert not re.search("jsmith|okafor|bappe|7009001|Lindqvist|Xavier", readable(path)), path.name
    report, private = readable(out / "report.html"), readable(out / "private.html")
    assert "By site" in report and "By age" in report and "Skipped 1 of the images" in report
    assert "Dr Xavier1" in private and "okafor_aa.png" in private and private.count("image/png") > 3
    assert report.count("image/png") == 1, "the confusion matrix is its only picture"
    assert not re.search("7009001|Lindqvist", readable(out / "study.json"))


@pytest.mark.report
def test_a_backbones_folder_is_in_nothing_that_is_shared():
    Path("jsmith").mkdir()
    released.rich_study(out="first")  # which copies the network here
    Path("vit").rename("jsmith/vit")
    released.rich_study(arch="jsmith/vit", out="study")
    for name in ("report.html", "methods.txt", "tables.tex", "table.csv", "model.safetensors"):
        assert "jsmith" not in readable(f"study/{name}"), name


@pytest.mark.parametrize("seed", range(10))
def test_every_level_that_is_kept_is_shared_by_five_patients(seed):
    rng = np.random.default_rng(seed)
    patients = pd.DataFrame({name: rng.integers(0, n, 30) for name, n in [("a", 2), ("b", 6), ("c", 11), ("d", 900)]})
    patients = patients.assign(e=patients["b"].map("abcdef".__getitem__), f=rng.normal(size=30)).astype(str)
    examples = [
        Example(None, "x", f"{p}_{i}", str(p), columns=dict(row)) for p, row in patients.iterrows() for i in range(7)
    ]
    kept = breakdowns(examples)
    assert {"a", "d", "f"} <= kept.keys()
    for name, levels in kept.items():
        assert patients[name].map(levels).value_counts().drop("(other)", errors="ignore").min() >= 5


def test_a_second_metric_keeps_the_first_model_and_is_owned_up_to():
    source, network = write_table(), net()
    first = chosen(source, arch=network, folds=2, out="study")
    assert "No choice was made on test data" in first.methods
    before = Path("study/model.safetensors").read_bytes()
    for _ in range(2):
        chosen(source, arch=network, metric="log_loss", heads=["trained"], out="study")
        chosen(source, arch=network, metric="balanced_accuracy", heads=["adjusted"], out="study")
    assert before in [path.read_bytes() for path in Path("study").glob("*.safetensors")]
    study = Study.open("study")
    for text in study.methods, study.verdict:
        assert text.count("accuracy decided among plain") == text.count("log loss decided among plain") == 1
    assert "No choice was made" not in study.methods


@pytest.mark.parametrize("pattern", ["features/*-0.safetensors", "runs/*.safetensors", "models/*"])
@pytest.mark.filterwarnings("ignore:A file of the run")
def test_numbers_that_have_changed_on_disk_are_made_again(pattern):
    first = chosen(TRAIN, test=TEST, out="study")
    expected, model = first.predictions, probabilities(first.learner(), TEST[0])
    for path in Path("study").glob(pattern):
        path.write_bytes(path.read_bytes()[:-400] + bytes(400))
    if "features" in pattern:
        for path in Path("study/runs").iterdir():
            path.unlink()
    pd.testing.assert_frame_equal(chosen(TRAIN, test=TEST, out="study").predictions, expected)
    assert probabilities(open_model("study/model.safetensors", arch=net()), TEST[0]) == pytest.approx(model)


def test_the_published_predictions_are_the_models_whatever_the_precision(monkeypatch):
    monkeypatch.setenv("OUTHEADS_PRECISION", "bfloat16")
    study = chosen(TRAIN, test=TEST, precision=None)
    ours = torch.tensor(probabilities(study.learner(), TEST[0])).double()
    torch.testing.assert_close(ours, torch.tensor(study.predictions.filter(like="p(").to_numpy()), atol=1e-4, rtol=0)
    assert "bfloat16" not in study.methods


def test_check_replaces_its_own_sheet_and_no_other_file():
    source, photo = write_table(40), Path("photo.png")
    Image.new("L", (4, 4)).save(photo)
    before = photo.read_bytes()
    assert main(["check", source, "--out", "photo.png"]) == 2 and photo.read_bytes() == before
    assert main(["check", source, "--out", "sheet.png"]) == main(["check", source, "--out", "sheet.png"]) == 0


def test_a_second_calls_warnings_are_stored():
    chosen(TRAIN, test=TEST, out="study")
    stored = json.loads(Path("study/study.json").read_text(encoding="utf-8"))
    Path("study/study.json").write_text(json.dumps(stored | {"warnings": ["Of the first call."]}), encoding="utf-8")
    warnings = chosen(TRAIN, test=TEST, out="study").warnings
    assert warnings[0] == "Of the first call." and "does not seem to be pretrained" in warnings[1]
