"""Plant a hospital in real images, and count how often `choose` flags it, and how often it flags columns of noise.

    python benchmarks/shortcuts.py DATA WORK

Each set's 600 training images get two classes. A made-up hospital agrees with the class for 85% of the patients, and
its images get a faint border. `choose` cross-validates DINOv2-small at 112 pixels. Each study's predictions are then
tried with 20 draws of ten columns of noise. WORK is a folder for the images. It writes results/shortcuts.csv.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from PIL import Image

import outheads as oh
from outheads.evaluation.shortcuts import shortcut_table
from outheads.sources.layouts import list_source
from outheads.study.shortcuts import find_shortcuts

POSITIVES = {
    "knee_oa": {"2", "3", "4"},
    "solar": {"1", "2", "3"},
    "tiles": {"blowhole", "break", "crack", "fray", "uneven"},
}


def with_borders(source: Path, work: Path) -> pd.DataFrame:
    "A row for each training image, with its file and one that is a tenth brighter along its edges."
    rows = []
    work.mkdir(parents=True, exist_ok=True)
    for example in list_source(source).splits["train"]:
        pixels = np.array(Image.open(example.image).convert("L").resize((112, 112)), float)
        for name in "plain", "border":
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(work / f"{name}{len(rows)}.png")
            pixels += 25 * np.pad(np.zeros((104, 104)), 4, constant_values=1)
        rows.append({"label": example.label, "patient_id": example.group or f"P{len(rows)}"})
    return pd.DataFrame(rows)


def planted(table: pd.DataFrame, positives: set[str], rng: np.random.Generator) -> pd.DataFrame:
    ill = table["label"].isin(positives)
    by_patient = ill.groupby(table["patient_id"]).max()
    hospital = table["patient_id"].map(by_patient ^ (rng.random(len(by_patient)) < 0.15))
    files = [f"{'border' if marked else 'plain'}{i}.png" for i, marked in enumerate(hospital)]
    return table.assign(file=files, label=np.where(ill, "ill", "healthy"), hospital=np.where(hospital, "A", "B"))


def noise(n: int, rng: np.random.Generator) -> pd.DataFrame:
    columns = [rng.integers(levels, size=n) for levels in (2, 2, 3, 4, 6, 10)] + [rng.normal(size=n) for _ in range(4)]
    return pd.DataFrame({f"noise {k}": column for k, column in enumerate(columns)}).astype(str)


def trial(table: pd.DataFrame, folder: Path, rng: np.random.Generator) -> dict[str, float]:
    spent = []

    def timed(*args: object) -> pd.DataFrame:
        began = time.process_time()
        found = find_shortcuts(*args)
        spent.append(time.process_time() - began)
        return found

    began = time.process_time()
    with patch("outheads.study.api.find_shortcuts", timed):
        source = table.join(noise(len(table), rng))
        study = oh.choose(source, images=folder, label_col="label", metric="auc", size=112, progress=False)
    share, scored = sum(spent) / (time.process_time() - began), study.evaluate().scored
    alarms = [shortcut_table(replace(scored, columns=noise(len(scored), rng)))["flagged"].any() for _ in range(20)]
    row = study.shortcuts.loc["hospital", ["flagged", "overall", "within"]].astype(float).to_dict()
    return row | {"noise_flagged": np.mean(alarms), "share_of_time": share}


def main(data: str, work: str, draws: int = 7) -> None:
    rows = []
    for name, positives in POSITIVES.items():
        table = with_borders(Path(data, name), folder := Path(work, "planted", name))
        for seed in range(draws):
            rng = np.random.default_rng(seed)
            rows.append({"set": name, "seed": seed} | trial(planted(table, positives, rng), folder, rng))
            pd.DataFrame(rows).round(3).to_csv(Path(__file__).with_name("results") / "shortcuts.csv", index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
