"""How should an image that is not square be brought to the network's size? Cross-validated on training images only.

    python benchmarks/framing.py DATA [SIDE]   # DATA is a folder with tiles and cub20

The features are those of a frozen facebook/dinov2-small, at about SIDE x SIDE pixels (140). The head is a ridge
on one-hot classes of equal weight, with its penalty chosen by leave-one-out. The score is balanced accuracy (on cub20,
whose classes are of one size, that is accuracy) over five folds, by specimen on tiles, and the mean of five such draws.
The interval is a paired bootstrap, over specimens or images, of the gain on squashing.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from outheads.data.reader import resize_and_crop
from outheads.formats.pictures import load_image
from outheads.models.backbone import as_backbone

PATCH = 14


def training_images(folder: Path) -> tuple[list[Path], np.ndarray, np.ndarray]:
    if folder.name == "cub20":
        files = sorted(folder.glob("train/*/*"))
        return files, pd.factorize(np.array([file.parent.name for file in files]))[0], np.arange(len(files))
    table = pd.read_csv(folder / "labels.csv").query("split == 'train'")
    return [folder / name for name in table.image], pd.factorize(table.label)[0], pd.factorize(table.specimen)[0]


def padded(image: Tensor) -> Tensor:
    rows, columns = (max(image.shape[1:]) - side for side in image.shape[1:])
    return F.pad(image, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])


def framings(images: list[Tensor], side: int) -> dict[str, Callable[[Tensor], Tensor]]:
    stretch = np.median([image.shape[2] / image.shape[1] for image in images]) ** 0.5
    typical = round(side / stretch / PATCH) * PATCH, round(side * stretch / PATCH) * PATCH
    square = side, side
    return {
        "squash": lambda image: resize_and_crop(image, square, 1, True, "bicubic"),
        "centre crop": lambda image: resize_and_crop(image, square, 1, False, "bicubic"),
        "pad": lambda image: resize_and_crop(padded(image), square, 1, True, "bicubic"),
        "typical proportions": lambda image: resize_and_crop(image, typical, 1, True, "bicubic"),
    }


def hits(x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The share of five draws of folds in which each image is right."""
    head = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 5, 11), class_weight="balanced"))
    draws = [StratifiedGroupKFold(5, shuffle=True, random_state=seed) for seed in range(5)]
    return np.mean([cross_val_predict(head, x, y, groups=groups, cv=folds) == y for folds in draws], axis=0)


@torch.no_grad()
def compare(folder: Path, side: int) -> Iterator[dict[str, object]]:
    files, y, groups = training_images(folder)
    images = [load_image(file).expand(3, -1, -1) for file in files]
    backbone = as_backbone("facebook/dinov2-small")
    model = backbone.build().eval()
    model.fc = torch.nn.Identity()
    mean, std = (torch.tensor(each)[:, None, None] for each in backbone.expects().stats)
    n_groups = groups.max() + 1
    draws = np.random.default_rng(0).multinomial(n_groups, np.full(n_groups, 1 / n_groups), 2000)[:, groups]
    weights, classes, scores = np.vstack([np.ones(len(y)), draws]), np.eye(y.max() + 1)[y], {}
    for name, frame in framings(images, side).items():
        pixels = torch.stack([frame(image) for image in images])
        x = torch.cat([model((batch / 255 - mean) / std) for batch in pixels.split(16)]).double().numpy()
        with np.errstate(invalid="ignore"):  # a draw may lack a class
            scores[name] = np.nanmean((weights * hits(x, y, groups)) @ classes / (weights @ classes), axis=1)
        gains = scores[name] - scores["squash"]
        low, high = np.quantile(gains[1:], [0.025, 0.975])
        row = {"data": folder.name, "framing": name, "size": "{}x{}".format(*pixels.shape[2:])}
        yield row | {"score": scores[name][0], "gain": gains[0], "low": low, "high": high}


if __name__ == "__main__":
    rows = []
    for name in ("tiles", "cub20"):
        for row in compare(Path(sys.argv[1], name), int(sys.argv[2]) if sys.argv[2:] else 140):
            rows.append(row)
            pd.DataFrame(rows).round(3).to_csv(Path(__file__).parent / "results/framing.csv", index=False)
