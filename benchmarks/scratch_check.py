"""Confirm `compact`, `strong` and the dense head through `compare`, on images that the search did not train on.

    python benchmarks/scratch_check.py prepare DATA SETS
    python benchmarks/scratch_check.py run SETS/cifar10.npz OUT [seeds=5 trials=3 epochs=... n_jobs=...]

DATA holds cifar10.npz, stl10.zip, cub20 and solar. `prepare` draws and shrinks them into .npz files in SETS. The sets,
their sizes and the metric, accuracy, were fixed before any of their results was seen. `run` compares the dense head
with the plain one, and writes the study's table, runs and trials beside the study, in OUT. Those in
results/scratch are from seeds=3.
"""

import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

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
    "The search trained on the first 200 of each class."
    file = np.load(data / "cifar10.npz")
    x, y = file["x_train"], file["y_train"]
    train, valid = drawn(y, [50, 50], skip=200)
    return {"train": (x[train], y[train]), "valid": (x[valid], y[valid]), "test": (file["x_test"], file["y_test"])}


def stl10(data: Path) -> Splits:
    archive, splits = zipfile.ZipFile(data / "stl10.zip"), {}
    for folder, counts in {"train": {"train": 50, "valid": 50}, "test": {"test": 200}}.items():
        names = np.array(sorted(n for n in archive.namelist() if folder in Path(n).parts and n.endswith(".jpg")))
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


def run(source: str, folder: str, *changes: str) -> None:
    from outheads import compare

    name, out = Path(source).stem, Path(folder)
    settings = {"seeds": 5, "trials": 3} | {key: int(value) for key, value in (each.split("=") for each in changes)}
    fixed = {"arch": "compact", "recipe": "strong", "heads": ["dense"], "metric": "accuracy", "progress": False}
    study = compare(source, out=out / name, **fixed, **settings)
    for table in ("table", "runs", "trials"):
        getattr(study, table).to_csv(out / f"{name}_{table}.csv", index=False, float_format="%.5g")
    print(study.table.to_string())


if __name__ == "__main__":
    {"prepare": prepare, "run": run}[sys.argv[1]](*sys.argv[2:])
