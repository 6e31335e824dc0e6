"""The five labelled sets that the benchmarks of `choose` share."""

from pathlib import Path

import pandas as pd

METRICS = {"knee_oa": "kappa", "solar": "kappa", "blood": "accuracy", "cub20": "accuracy", "tiles": "balanced_accuracy"}


def table_of(folder: Path) -> pd.DataFrame:
    "The `file`, `label`, `split` and any `patient` of each image of a set."
    if not (folder / "labels.csv").exists():
        files = sorted(path.relative_to(folder) for path in folder.glob("*/*/*"))
        return pd.DataFrame([{"file": str(f), "label": f.parts[1], "split": f.parts[0]} for f in files])
    names = {"filename": "file", "image": "file", "kl_grade": "label", "grade": "label"}
    table = pd.read_csv(folder / "labels.csv").rename(columns=names | {"patient_id": "patient", "specimen": "patient"})
    table["file"] = "images/" + table["file"].str.removeprefix("images/")
    return table.filter(["file", "label", "split", "patient"])
