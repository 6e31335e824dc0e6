"""Does the dense head help a pretrained network? Cross-validated, so that no test image has a say in `choose`.

    python benchmarks/dense_fine_tuning.py DATA SET OUT

DATA holds cub20, knee_oa and solar, and SET names one of them. The recipe is the one that `choose` fine-tunes with.
The study goes into OUT, and its table is added to OUT/dense_fine_tuning.csv.
"""

import sys
from pathlib import Path
from typing import Any

import pandas as pd

from outheads import compare

HEADS = ["dense", "dense:pooled=0.5"]


def graded(folder: Path, **settings: Any) -> dict[str, Any]:
    rows = pd.read_csv(folder / "labels.csv").query("split != 'test'").drop(columns="split")
    return {"source": rows, "images": folder / "images", "metric": "kappa"} | settings


def main(data: str, name: str, out: str) -> None:
    sets = {
        "cub20": {"source": Path(data, "cub20/train"), "metric": "accuracy"},
        "knee_oa": graded(Path(data, "knee_oa"), label_col="kl_grade", groups="patient_id"),
        "solar": graded(Path(data, "solar"), label_col="grade"),
    }
    training = {"arch": "resnet18.a1_in1k", "size": 128, "recipe": "refine", "precision": "float32"}
    design = {"heads": HEADS, "folds": 3, "seeds": 1, "trials": 0}
    study = compare(**sets[name], **training, **design, out=Path(out, name), n_jobs=1, progress=False)
    metric, file = sets[name]["metric"], Path(out, "dense_fine_tuning.csv")
    table = study.table.rename(columns={metric: "score"}).assign(set=name, metric=metric)
    columns = ["set", "metric", "head", "score", "difference", "low", "high"]
    table[columns].to_csv(file, mode="a", header=not file.exists(), index=False, float_format="%.5g")


if __name__ == "__main__":
    main(*sys.argv[1:])
