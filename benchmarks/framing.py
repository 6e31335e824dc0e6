"""Should frozen features see the whole image, or the backbone's own centre crop? On training images only.

    python benchmarks/framing.py DATA

The head is that of pooling.py, on DINOv2-small. Each score is the mean of five repeats of five-fold cross-validation.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pooling import embed, predict, training_images
from sklearn.model_selection import StratifiedGroupKFold

from outheads.tasks.classes import accuracy, kappa
from outheads.training.precision import auto_precision, autocast

CPU = torch.device("cpu")


def scores(folder: Path, crop: float) -> Iterator[dict[str, Any]]:
    files, y, groups = training_images(folder)
    with autocast(auto_precision(CPU), CPU):
        own, *more, _ = embed("facebook/dinov2-small", files, crop)
    graded = folder.name != "cub20"
    for pooling, x in {"own": own, "rich": np.hstack([own, *more])}.items():
        guesses = np.zeros((5, len(y)), int)
        for seed, guess in enumerate(guesses):
            for train, held in StratifiedGroupKFold(5, shuffle=True, random_state=seed).split(x, y, groups):
                guess[held] = predict(x, y, train, held, graded)
        metric = kappa if graded else accuracy
        score = np.mean([metric(np.eye(y.max() + 1)[guess], y, np.full((1, len(y)), 1 / len(y))) for guess in guesses])
        yield {"data": folder.name, "metric": metric.__name__, "pooling": pooling, "crop": crop, "score": score}


if __name__ == "__main__":
    folders = [Path(sys.argv[1], name) for name in ("knee_oa", "solar", "cub20")]
    rows = [row for folder in folders for crop in (0.875, 1.0) for row in scores(folder, crop)]
    pd.DataFrame(rows).round(3).to_csv(Path(__file__).parent / "results/framing.csv", index=False)
