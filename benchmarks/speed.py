"""Time `compare` beside the loop that a fastai user would write, and one fit beside bare PyTorch.

    python benchmarks/speed.py cifar10.npz > benchmarks/results/speed.csv

Run it on an idle machine. Both sides read the same folders of PNG files (500 training, 120 validation and 500 test
images) and train "small" for 12 epochs with the paper's SGD, crop and flip. The fastai loop uses its default
workers and threads. `compare` starts its workers afresh for each row.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from fastai.data.transforms import Normalize, get_image_files
from fastai.learner import Learner
from fastai.metrics import accuracy
from fastai.vision.augment import FlipItem, RandomCrop
from fastai.vision.core import PILImage, cifar_stats
from fastai.vision.data import ImageDataLoaders
from fasttransform import Transform
from fitting import read_sets, train_small
from joblib.externals.loky import get_reusable_executor
from PIL import Image, ImageOps

from outheads import Recipe, compare, swap_head
from outheads.data.sources.layouts import list_source
from outheads.engine.runs import Job
from outheads.training.optimizers import torch_sgd

EPOCHS, HEADS = 12, ["trained", "random"]


def write_folders(npz: str, root: Path) -> None:
    data = np.load(npz)
    x, y = data["x_train"], data["y_train"]
    for k in range(10):
        for name, images in zip(("train", "valid", "test"), np.split(x[y == k][:112], [50, 62]), strict=True):
            (root / name / str(k)).mkdir(parents=True)
            for i, image in enumerate(images):
                Image.fromarray(image).save(root / name / str(k) / f"{i}.png")


class Pad(Transform):
    split_idx, order = 0, -1

    def encodes(self, image: PILImage) -> PILImage:
        return PILImage(ImageOps.expand(image, 4))


def fastai_loop(root: Path, seeds: int) -> None:
    for head in HEADS * seeds:
        transforms = {
            "item_tfms": [Pad(), RandomCrop(32), FlipItem()],
            "batch_tfms": Normalize.from_stats(*cifar_stats),
        }
        dls = ImageDataLoaders.from_folder(root, bs=32, **transforms)
        learn = Learner(dls, swap_head("small", head, 10), opt_func=torch_sgd, lr=0.1, wd=1e-4, metrics=accuracy)
        with learn.no_bar(), learn.no_logging():
            learn.fit(EPOCHS)
            learn.get_preds(dl=dls.test_dl(get_image_files(root / "test")))


def bare_loop(x: torch.Tensor, y: torch.Tensor) -> None:
    model = swap_head("small", "trained", 10).to(memory_format=torch.channels_last)
    opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True, weight_decay=1e-4)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x))[: len(x) // 32 * 32].split(32):
            opt.zero_grad()
            F.cross_entropy(model(x[batch]), y[batch]).backward()
            opt.step()


def seconds(work: Callable[[], object]) -> float:
    get_reusable_executor().shutdown(wait=True)
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


if __name__ == "__main__":
    with TemporaryDirectory() as tmp:
        write_folders(sys.argv[1], root := Path(tmp))
        options = {"heads": HEADS, "epochs": EPOCHS, "progress": False}
        loop = seconds(lambda: fastai_loop(root, 3))
        same = seconds(lambda: compare(root, seeds=3, trials=0, **options))
        tuned = seconds(lambda: compare(root, seeds=5, trials=9, **options))
        listing = list_source(root)
        sets = read_sets(listing, None, Recipe())
    torch.set_num_threads(1)
    job = Job("trained", 0.1, 1e-4, EPOCHS, 0, 0, False)
    x, y = (sets[0].images / 255 - 0.5) / 0.25, sets[0].labels
    pairs = [(seconds(lambda: bare_loop(x, y)), seconds(lambda: train_small(job, sets, Recipe()))) for _ in range(3)]
    rows = [
        ("the same 6 runs, against the fastai loop", loop, same),
        # Nine full trials, and five seeds each untuned and tuned, for each head.
        ("a tuned verdict, against 38 runs at that loop's pace", loop / 6 * 38, tuned),
        ("one fit, against bare PyTorch (best of 3)", *np.min(pairs, axis=0)),
    ]
    print(pd.DataFrame(rows, columns=["case", "their_seconds", "our_seconds"]).round(2).to_csv(index=False), end="")
