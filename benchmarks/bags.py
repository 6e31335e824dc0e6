"""Score `choose` where the label belongs to a patient or to a volume.

    python benchmarks/bags.py DATA WORK [CASE …]

WORK is a folder for tables, volumes and studies. Each case replaces its rows of results/bags.csv.

- `solar`: bags of four cells, of which one or none has a grade of 2 or more. `knees`: both knees, of which the worse
  counts. Each is fitted to patients, and to images that have their patient's label and whose probabilities are then
  averaged. DINOv2-small at 112 pixels, tested on the sets' own test splits.
- `size` and `lesions`: the hippocampus volumes, with the size of each mask, or with a bright ball in half of them.
- `memory`: generated CT volumes of 512 × 512 × 100. The network has DINOv2-small's width and patches, so its features
  are as large; but it has two blocks without attention, so that this takes minutes.
"""

import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nibabel
import numpy as np
import pandas as pd
from peak import peak_bytes
from torch import nn

import outheads as oh
from outheads.study.lineup import line_up

RESULTS = Path(__file__).parent / "results/bags.csv"
Rows = Iterator[dict[str, Any]]


def scored(study: oh.Study, method: str) -> dict[str, Any]:
    "The committee's score, whichever model the study has preferred."
    row = study.table.set_index("head").loc["committee"]
    interval = study.score._asdict() if study.best == "committee" else {}
    return {"method": method, "metric": study.metric, "value": row[study.metric]} | interval


def both_ways(table: pd.DataFrame, images: Path, **options: Any) -> Rows:
    choose = partial(oh.choose, table, images=images, per_patient=True, size=112, progress=False, **options)
    yield scored(choose(), "fitted to patients")

    def by_image(settings: Any, *others: Any) -> Any:
        return line_up(replace(settings, per_patient=False), *others)

    with patch("outheads.study.prepare.line_up", by_image):
        yield scored(choose(), "fitted to images, averaged")


def solar(data: Path, work: Path) -> Rows:
    rows = []
    for split, part in pd.read_csv(data / "solar/labels.csv").sample(frac=1, random_state=0).groupby("split"):
        faulty, sound = (part.loc[chosen, "image"].tolist() for chosen in (part["grade"] >= 2, part["grade"] < 2))
        for bag in range(len(sound) // 7 * 2):
            cells = [sound.pop() for _ in range(3)] + [(faulty if bag % 2 else sound).pop()]
            about = {"label": ["negative", "positive"][bag % 2], "patient_id": f"{split}{bag}", "split": split}
            rows += [{"image": cell} | about for cell in cells]
    return both_ways(pd.DataFrame(rows), data / "solar", metric="auc")


def knees(data: Path, work: Path) -> Rows:
    table = pd.read_csv(data / "knee_oa/labels.csv")
    table["kl_grade"] = table.groupby("patient_id")["kl_grade"].transform("max")
    for metric in "auc", "kappa":
        yield from both_ways(table, data / "knee_oa", task="grades", metric=metric)


def size(data: Path, work: Path) -> Rows:
    masks = sorted((data / "hippocampus/labels").iterdir())
    table = pd.DataFrame({"file": [each.name for each in masks]})
    table["size"] = [np.count_nonzero(nibabel.load(each).get_fdata()) for each in masks]
    study = oh.choose(table, images=data / "hippocampus/images", task="regression", metric="r2", progress=False)
    yield scored(study, "5 folds")


def lesions(data: Path, work: Path) -> Rows:
    "A ball of radius 3 voxels, anywhere, and brighter by 1.5 standard deviations of the volume."
    rng = np.random.default_rng(0)
    for i, file in enumerate(sorted((data / "hippocampus/images").iterdir())):
        image, label = nibabel.load(file), ["healthy", "lesion"][i % 2]
        voxels = image.get_fdata(dtype=np.float32)
        offsets = np.indices(voxels.shape).T - rng.integers(4, np.array(voxels.shape) - 4)
        voxels += i % 2 * 1.5 * voxels.std() * (np.linalg.norm(offsets, axis=-1).T <= 3)
        (work / label).mkdir(parents=True, exist_ok=True)
        nibabel.Nifti1Image(voxels, image.affine).to_filename(work / label / file.name)
    yield scored(oh.choose(work, metric="auc", progress=False), "5 folds")


def stand_in() -> nn.Module:
    blocks = nn.Conv2d(3, 384, 14, stride=14), nn.Conv2d(384, 384, 1)
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(384, 2))


def memory(data: Path, work: Path) -> Rows:
    rng, rows = np.random.default_rng(0), []
    work.mkdir(parents=True, exist_ok=True)
    for i in range(200):
        coarse = rng.integers(-1000, 300 + 100 * (i % 2), (16, 16, 10), dtype=np.int16)
        voxels = np.asfortranarray(coarse.T.repeat(10, 0).repeat(32, 1).repeat(32, 2).T)
        nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(work / f"{i}.nii.gz")
        rows.append({"file": f"{i}.nii.gz", "label": "ab"[i % 2], "split": "test" if i % 10 < 2 else "train"})
    for n in 50, 200:
        began = time.process_time()
        oh.choose(pd.DataFrame(rows[:n]), images=work, arch=stand_in, size=224, out=f"{work}-{n}", progress=False)
        peak = peak_bytes() / 1e9
        yield {"method": f"{n} volumes", "metric": "CPU-seconds", "value": time.process_time() - began}
        yield {"method": f"{n} volumes", "metric": "peak GB", "value": peak}


CASES = {case.__name__: case for case in (memory, solar, knees, size, lesions)}


def main(data: str, work: str, *names: str) -> None:
    for name in names or CASES:
        found = pd.DataFrame([{"case": name} | row for row in CASES[name](Path(data), Path(work, name))]).round(3)
        others = pd.read_csv(RESULTS).query("case != @name") if RESULTS.exists() else None
        pd.concat([others, found]).to_csv(RESULTS, index=False)
        print(found, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
