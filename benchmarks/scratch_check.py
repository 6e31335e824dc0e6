"""Confirm `compact`, `strong` and the dense head through `compare`, on images that they were not designed on.

    python benchmarks/scratch_check.py prepare DATA SETS
    python benchmarks/scratch_check.py run SETS/cifar10.npz OUT
    python benchmarks/scratch_check.py longer SETS/cifar10.npz OUT
    python benchmarks/scratch_check.py whole DATA/stl10.zip OUT HEAD

DATA holds cifar10.npz, stl10.zip, cub20 and solar. `prepare` draws and shrinks them into .npz files in SETS. The sets,
their sizes and the metric, accuracy, were fixed before any of their results was seen. `run` compares the dense head
with an equally tuned plain one. `longer` trains the dense head alone, for three times as long. Both write the study's
table, runs and trials beside the study, in OUT. `whole` trains one head, once and untuned, on all of STL-10's 5,000
images, and adds a row to OUT/stl10_whole.csv.
"""

import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.metrics import accuracy
from fitting import fit_and_score
from PIL import Image, ImageOps

from outheads import compare, head_learner, image_dls

DENSE = "dense:pooled=0.5"
Splits = dict[str, tuple[np.ndarray, Any]]


def shrunk(file: Any, side: int, mode: str = "RGB") -> np.ndarray:
    return np.asarray(ImageOps.fit(Image.open(file).convert(mode), (side, side), Image.Resampling.LANCZOS))


def drawn(labels: np.ndarray, counts: list[int], skip: int = 0) -> list[np.ndarray]:
    "For each of `counts`, that many other rows of each class, from those after its first `skip`."
    rng = np.random.default_rng(2024)
    shuffled = [rng.permutation(np.flatnonzero(labels == label)[skip:]) for label in np.unique(labels)]
    ends = np.cumsum(counts)
    return [np.concatenate([rows[end - n : end] for rows in shuffled]) for n, end in zip(counts, ends, strict=True)]


def cifar10(data: Path) -> Splits:
    "The design trained on the first 200 of each class."
    file = np.load(data / "cifar10.npz")
    x, y = file["x_train"], file["y_train"]
    train, valid = drawn(y, [50, 50], skip=200)
    return {"train": (x[train], y[train]), "valid": (x[valid], y[valid]), "test": (file["x_test"], file["y_test"])}


def stl10_names(archive: zipfile.ZipFile, folder: str) -> np.ndarray:
    return np.array(sorted(name for name in archive.namelist() if folder in Path(name).parts and name.endswith(".jpg")))


def stl10(data: Path) -> Splits:
    archive, splits = zipfile.ZipFile(data / "stl10.zip"), {}
    for folder, counts in {"train": {"train": 50, "valid": 50}, "test": {"test": 200}}.items():
        names = stl10_names(archive, folder)
        labels = np.array([Path(name).parent.name for name in names])
        for split, rows in zip(counts, drawn(labels, list(counts.values())), strict=True):
            splits[split] = np.stack([shrunk(archive.open(name), 32) for name in names[rows]]), labels[rows]
    return splits


def cub20(data: Path) -> Splits:
    files = {split: sorted((data / "cub20" / split).glob("*/*")) for split in ("train", "test")}
    return {
        split: (np.stack([shrunk(path, 64) for path in paths]), np.array([path.parent.name for path in paths]))
        for split, paths in files.items()
    }


def solar(data: Path) -> Splits:
    table = pd.read_csv(data / "solar/labels.csv")
    return {
        split: (np.stack([shrunk(data / "solar/images" / Path(n).name, 64, "L") for n in rows["image"]]), rows["grade"])
        for split, rows in table.groupby("split")
    }


def prepare(data: str, sets: str) -> None:
    Path(sets).mkdir(parents=True, exist_ok=True)
    for read in (cifar10, stl10, cub20, solar):
        arrays = {}
        for split, (x, y) in read(Path(data)).items():
            arrays |= {f"x_{split}": x, f"y_{split}": y}
        np.savez_compressed(Path(sets, read.__name__), **arrays)


def study(source: str, out: Path, **settings: Any) -> None:
    fixed = {"arch": "compact", "recipe": "strong", "heads": [DENSE], "metric": "accuracy", "n_jobs": 1}
    found = compare(source, out=out, progress=False, **fixed | settings)
    for table in ("table", "runs", "trials") if settings["trials"] else ("table", "runs"):
        getattr(found, table).to_csv(f"{out}_{table}.csv", index=False, float_format="%.5g")


def run(source: str, folder: str) -> None:
    study(source, Path(folder, Path(source).stem), seeds=3, trials=3)


def longer(source: str, folder: str) -> None:
    study(source, Path(folder, f"{Path(source).stem}_longer"), baseline=DENSE, epochs=135, wd=0.007, seeds=2, trials=0)


def stl10_images(source: str, folder: str) -> tuple[np.ndarray, list[str]]:
    archive = zipfile.ZipFile(source)
    names = stl10_names(archive, folder)
    return np.stack([shrunk(archive.open(name), 64) for name in names]), [Path(name).parent.name for name in names]


def whole(source: str, folder: str, head: str) -> None:
    "No image is held out, so the test images stand in the place of the validation set. They are scored once."
    splits = {"train": stl10_images(source, "train"), "valid": stl10_images(source, "test")}
    dls = image_dls(splits, recipe="strong:wd=0.0012", size=64, progress=False)
    torch.manual_seed(0)
    learn = head_learner(dls, "compact", head, metrics=accuracy)
    row = {"head": head, "images": len(dls.train_ds)} | fit_and_score(learn, 12)
    out = Path(folder, "stl10_whole.csv")
    pd.DataFrame([row]).to_csv(out, mode="a", header=not out.exists(), index=False)


if __name__ == "__main__":
    commands = {"prepare": prepare, "run": run, "longer": longer, "whole": whole}
    commands[sys.argv[1]](*sys.argv[2:])
