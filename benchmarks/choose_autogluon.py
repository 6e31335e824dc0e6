"""AutoGluon's test predictions, for choose.py. Run it where autogluon.multimodal is installed.

    python benchmarks/choose_autogluon.py DATA WORK SET

Its default backbone, CAFormer-B36, is far too slow to train on a CPU. So it gets the ResNet-18 that the stock fastai
model has, at 128 pixels, and keeps its other defaults.
"""

import sys
import time
from pathlib import Path

import pandas as pd

METRICS = {"cub20": "accuracy", "knee_oa": "quadratic_kappa", "solar": "quadratic_kappa"}


def table_of(folder: Path) -> pd.DataFrame:
    "The `file`, `label`, `split` and any `patient` of each image of a set."
    if not (folder / "labels.csv").exists():
        files = sorted(path.relative_to(folder) for path in folder.glob("*/*/*"))
        return pd.DataFrame([{"file": str(f), "label": f.parts[1], "split": f.parts[0]} for f in files])
    names = {"filename": "file", "image": "file", "kl_grade": "label", "grade": "label"}
    table = pd.read_csv(folder / "labels.csv").rename(columns=names | {"patient_id": "patient", "specimen": "patient"})
    table["file"] = "images/" + table["file"].str.removeprefix("images/")
    return table.filter(["file", "label", "split", "patient"])


def main(data: str, work: str, name: str) -> None:
    from autogluon.multimodal import MultiModalPredictor

    began, table = time.process_time(), table_of(Path(data, name))
    table["image"] = [str(Path(data, name, file)) for file in table["file"]]
    train, test = table[table["split"] == "train"], table[table["split"] == "test"]
    folder = str(Path(work, f"autogluon-{name}"))
    predictor = MultiModalPredictor("label", "multiclass", eval_metric=METRICS[name], path=folder, verbosity=1)
    given = {"model.timm_image.checkpoint_name": "resnet18.a1_in1k", "model.timm_image.image_size": 128}
    predictor.fit(
        train[["image", "label"]], hyperparameters=given | {"env.num_workers": 0, "env.num_workers_inference": 0}
    )
    rows = test[["file", "label"]].assign(predicted=predictor.predict(test[["image"]]).to_numpy())
    rows.assign(cpu_seconds=round(time.process_time() - began, 1)).to_csv(f"{folder}.csv", index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
