"""Whether each image's mirror image is worth embedding too. It uses training images alone.

    python benchmarks/mirror.py DATA [SIZE]

Each set's 600 training images are cross-validated in five folds of patients. With mirrors, the committee is fitted to
both versions of each image, and predicts from the mean of their probabilities. It writes results/mirror.csv.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from shared_sets import METRICS, table_of
from sklearn.model_selection import StratifiedGroupKFold

import outheads as oh
from outheads.evaluation.intervals import estimate, leave_outs
from outheads.tasks.classification import Classes


def compared(folder: Path, metric: str, size: int) -> dict[str, float]:
    table = table_of(folder).query("split == 'train'")
    images = [Image.open(folder / file).convert("RGB") for file in table["file"]]
    features = oh.embed([*images, *map(ImageOps.mirror, images)], size=size, progress=False)
    y, patients = np.unique(table["label"], return_inverse=True)[1], table.get("patient", table["file"]).to_numpy()
    draws = {}
    for n_views in 1, 2:
        decisions = np.zeros_like(y)
        for train, test in StratifiedGroupKFold(5, shuffle=True, random_state=0).split(y, y, patients):
            rows = np.concatenate([train + view * len(y) for view in range(n_views)])
            fitted = oh.CommitteeClassifier(metric=metric).fit(
                features[rows], y[rows % len(y)], patients[rows % len(y)]
            )
            views = [fitted.predict_proba(features[test + view * len(y)]) for view in range(n_views)]
            decisions[test] = fitted.classes_[fitted.task_.decisions(np.mean(views, axis=0))]
        y_score = np.eye(y.max() + 1)[decisions]
        draws[n_views] = Classes.metric(metric).function(y_score, y, leave_outs(list(map(str, patients))))
    gain = estimate(draws[2] - draws[1])
    return {"without": draws[1][0], "with": draws[2][0], "gain": gain.value, "low": gain.low, "high": gain.high}


def main(data: str, size: str = "112") -> None:
    rows = []
    for name, metric in METRICS.items():
        rows.append({"set": name, "metric": metric} | compared(Path(data, name), metric, int(size)))
        pd.DataFrame(rows).round(3).to_csv(Path(__file__).with_name("results") / "mirror.csv", index=False)
        print(rows[-1], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
