"""Which pooling of frozen features is worth having? Cross-validated on training images only.

    python benchmarks/pooling.py DATA [ARCH ...]   # DATA is a folder with cub20, knee_oa and solar

Each pooling adds columns to the network's own features. The head is ridge regression with its penalty chosen by
leave-one-out: on one-hot classes for cub20 (accuracy), and on the grade, cut at the training set's class shares, for
the others (quadratic kappa). Scores are over five folds, by patient where there are patients. The interval is a paired
bootstrap, over patients or images, of the gain on the own features.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.linear_model import RidgeClassifierCV, RidgeCV
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler

from outheads.data.reader import Reader
from outheads.models.backbone import as_backbone
from outheads.tasks.classification import accuracy, kappa

PENALTIES = np.logspace(0, 5, 11)


def training_images(folder: Path) -> tuple[list[Path], np.ndarray, np.ndarray]:
    if folder.name == "cub20":
        files = sorted(folder.glob("train/*/*"))
        return files, pd.factorize(np.array([file.parent.name for file in files]))[0], np.arange(len(files))
    table = pd.read_csv(folder / "labels.csv").query("split == 'train'")
    grades = table["kl_grade" if "kl_grade" in table else "grade"].to_numpy()
    files = [folder / "images" / Path(name).name for name in table.iloc[:, 0]]
    return files, grades, pd.factorize(table.get("patient_id", table.index))[0]


@torch.no_grad()
def embed(arch: str, files: list[Path], crop: float | None = None) -> tuple[Any, ...]:
    """The columns of the rich features by name, and the last block's positions."""
    backbone = as_backbone(arch).pooled("rich")
    model, expects = backbone.build().eval(), backbone.expects()
    reader = Reader(expects.size, expects.squash, crop=crop or expects.crop, interpolation=expects.interpolation)
    mean, std = (torch.tensor(each)[:, None, None] for each in expects.stats)
    parts, rows, positions = model.parts, [], []
    for start in range(0, len(files), 8):
        x = reader.batch([reader.decode(file) for file in files[start : start + 8]], None)
        own, last, earlier = parts((x / 255 - mean) / std)
        model.parts = lambda _, found=(own, last, earlier): found  # so that the network runs only once
        rows.append(model.features(x))
        positions.append(last.flatten(2).mT if last.ndim == 4 else last)
    widths = [model.n_own, *[positions[0].shape[2]] * 2]
    own, last_mean, last_spread, earlier = np.split(torch.cat(rows).float().numpy(), np.cumsum(widths), axis=1)
    positions = torch.cat(positions).float()
    return own, last_mean, last_spread, earlier, F.layer_norm(positions, positions.shape[2:])


def attended(positions: torch.Tensor, y: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Positions averaged by the attention of one query, which is learned with a linear head on `train`."""
    torch.manual_seed(0)
    width = positions.shape[2]
    query, head = torch.zeros(width, requires_grad=True), torch.nn.Linear(width, int(y.max()) + 1)
    opt = torch.optim.AdamW([query, *head.parameters()], lr=3e-3, weight_decay=0.05)

    def pooled(x: torch.Tensor) -> torch.Tensor:
        return ((x @ query).softmax(1)[:, None] @ x)[:, 0]

    for _ in range(10):
        for batch in torch.tensor(train)[torch.randperm(len(train))].split(32):
            opt.zero_grad()
            F.cross_entropy(head(pooled(positions[batch])), torch.tensor(y)[batch]).backward()
            opt.step()
    return pooled(positions).detach().numpy()


def predict(x: np.ndarray, y: np.ndarray, train: np.ndarray, held: np.ndarray, graded: bool) -> np.ndarray:
    x = StandardScaler().fit(x[train]).transform(x).astype(float)
    if not graded:
        return RidgeClassifierCV(PENALTIES).fit(x[train], y[train]).predict(x[held])
    alpha = RidgeCV(PENALTIES).fit(x[train], y[train]).alpha_
    ridge = RidgeCV([alpha], scoring="neg_mean_squared_error", store_cv_results=True).fit(x[train], y[train])
    cuts = np.quantile(ridge.cv_results_, np.bincount(y[train]).cumsum()[:-1] / len(train))
    return np.searchsorted(cuts, ridge.predict(x[held]))


def compare(folder: Path, arch: str) -> Iterator[dict[str, Any]]:
    files, y, groups = training_images(folder)
    own, mean, spread, earlier, positions = embed(arch, files)
    graded, guesses = folder.name != "cub20", {}
    for train, held in StratifiedGroupKFold(5, shuffle=True, random_state=0).split(own, y, groups):
        poolings = {
            "own": [],
            "mean": [mean],
            "mean and spread": [mean, spread],
            "earlier block": [earlier],
            "rich": [mean, spread, earlier],
            "attention": [attended(positions, y, train)],
        }
        for name, more in poolings.items():
            guesses.setdefault(name, np.zeros_like(y))[held] = predict(np.hstack([own, *more]), y, train, held, graded)
    n_groups = groups.max() + 1
    draws = np.random.default_rng(0).multinomial(n_groups, np.full(n_groups, 1 / n_groups), 2000)[:, groups]
    weights = np.vstack([np.ones(len(y)), draws])
    metric = kappa if graded else accuracy
    scores = {
        name: metric(np.eye(y.max() + 1)[guess], y, weights / weights.sum(1, keepdims=True))
        for name, guess in guesses.items()
    }
    for name, score in scores.items():
        low, high = np.quantile((score - scores["own"])[1:], [0.025, 0.975])
        row = {"data": folder.name, "arch": arch, "metric": metric.__name__, "pooling": name}
        yield row | {"score": score[0], "gain": score[0] - scores["own"][0], "low": low, "high": high}


if __name__ == "__main__":
    rows = []
    for arch in sys.argv[2:] or ["facebook/dinov2-small"]:
        for name in ("knee_oa", "solar", "cub20"):
            rows += compare(Path(sys.argv[1], name), arch)
            pd.DataFrame(rows).round(3).to_csv(Path(__file__).parent / "results/pooling.csv", index=False)
