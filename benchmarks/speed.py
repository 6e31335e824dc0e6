"""Time studies beside the loop that a fastai user would write, and bare PyTorch.

    python benchmarks/speed.py cpu cifar10.npz > benchmarks/results/speed.csv
    python benchmarks/speed.py scores cifar10.npz > benchmarks/results/precision.csv

Run it on an idle Linux machine. Every case reads the same folders of PNG files (500 training, 120 validation and 500
test images), uses the paper's SGD, crop and flip at batch 32, and has its own process, whose imports are not timed.

cpu: "small" for 12 epochs. Each case is pinned to two cores, as many at once as there are cores
    for. The fastai loop uses its default threads and two loading processes. The time of `compare` includes starting
    its workers. One fit is timed by the CPU time of its one thread, five times in turn with a bare loop that builds,
    augments, trains and scores in the same precision.
scores: the accuracy of "small" after 40 epochs in each precision, with the same seeds.

Name cases after the folder to run only those.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import Queue
from tempfile import TemporaryDirectory
from typing import Any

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
from PIL import Image, ImageOps

from outheads import Recipe, compare, swap_head
from outheads.training.schedules import torch_sgd

EPOCHS, HEADS = 12, ["trained", "random"]
Rows = list[dict[str, Any]]


def write_folders(npz: str, root: Path) -> None:
    data = np.load(npz)
    x, y = data["x_train"], data["y_train"]
    for k in range(10):
        for name, images in zip(("train", "valid", "test"), np.split(x[y == k][:112], [50, 62]), strict=True):
            (root / name / str(k)).mkdir(parents=True)
            for i, image in enumerate(images):
                Image.fromarray(image).save(root / name / str(k) / f"{i}.png")


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    work()
    return clock() - start


class Pad(Transform):
    split_idx, order = 0, -1

    def encodes(self, image: PILImage) -> PILImage:
        return PILImage(ImageOps.expand(image, 4))


def fastai_run(root: Path, head: str) -> None:
    transforms = {"item_tfms": [Pad(), RandomCrop(32), FlipItem()], "batch_tfms": Normalize.from_stats(*cifar_stats)}
    dls = ImageDataLoaders.from_folder(root, bs=32, num_workers=2, **transforms)
    learn = Learner(dls, swap_head("small", head, 10), opt_func=torch_sgd, lr=0.1, wd=1e-4, metrics=accuracy)
    with learn.no_bar(), learn.no_logging():
        learn.fit(EPOCHS)
        learn.get_preds(dl=dls.test_dl(get_image_files(root / "test")))


def fastai_loop(root: Path) -> Rows:
    return [{"runs": 6, "seconds": seconds(lambda: [fastai_run(root, head) for head in HEADS * 3])}]


def study(root: Path, **options: Any) -> Rows:
    start = time.perf_counter()
    runs = compare(root, **{"heads": HEADS, "epochs": EPOCHS, "progress": False} | options).runs
    taken = time.perf_counter() - start
    assert set(runs["status"]) == {"ok"}, runs["error"].tolist()
    return [{"runs": len(runs), "seconds": taken, "accuracy": runs["accuracy"].mean()}]


def scores(root: Path, head: str, precision: str) -> Rows:
    options = {"heads": [head], "baseline": head, "seeds": 5, "trials": 0, "progress": False}
    runs = compare(root, precision=precision, **options).runs
    return runs[["head", "seed", "accuracy", "log_loss", "seconds"]].assign(precision=precision).to_dict("records")


def bare_fit(x: torch.Tensor, y: torch.Tensor, valid: torch.Tensor, half: bool) -> None:
    model = swap_head("small", "trained", 10).to(memory_format=torch.channels_last)
    opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True, weight_decay=1e-4, fused=True)
    windows = F.pad(x, [4] * 4).unfold(2, 32, 1).unfold(3, 32, 1)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x))[: len(x) // 32 * 32].split(32):
            crops = windows[batch, :, torch.randint(9, [32]), torch.randint(9, [32])]
            images = torch.where(torch.rand(32, 1, 1, 1) < 0.5, crops.flip(3), crops)
            with torch.autocast("cpu", torch.bfloat16, enabled=half):
                features = model[:-1]((images / 255 - 0.5) / 0.25)
            F.cross_entropy(model.fc(features.float()), y[batch]).backward()
            opt.step()
            opt.zero_grad()
    with torch.no_grad():
        model.eval()((valid / 255 - 0.5) / 0.25)


def one_fit(root: Path, precision: str) -> Rows:
    from fitting import read_sets, train_small

    from outheads.sources.layouts import list_source
    from outheads.study.runs import Job

    torch.set_num_threads(1)
    recipe = Recipe(precision=precision)
    sets = read_sets(list_source(root), None, recipe)
    ours = partial(train_small, Job("trained", 0.1, 1e-4, EPOCHS), sets, recipe)
    bare = partial(bare_fit, sets[0].images, sets[0].labels, sets[1].images, precision == "bfloat16")
    used = partial(seconds, clock=time.process_time)
    return [{"runs": 1, "bare_seconds": used(bare), "seconds": used(ours)} for _ in range(5)]


CASES: dict[str, dict[str, Callable[[Path], Rows]]] = {
    "cpu": {
        "fastai loop": fastai_loop,
        "tuned, float32": partial(study, seeds=5, trials=9, precision="float32"),
        "tuned": partial(study, seeds=5, trials=9),
        "one fit, float32": partial(one_fit, precision="float32"),
        "one fit, bfloat16": partial(one_fit, precision="bfloat16"),
    },
    "scores": {
        f"{head}, {precision}": partial(scores, head=head, precision=precision)
        for precision in ("float32", "bfloat16")
        for head in ("trained", "ensemble")
    },
}


def launch(kind: str, name: str, root: Path, cores: list[int]) -> subprocess.Popen[str]:
    env = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    env["CUDA_VISIBLE_DEVICES"] = "-1"
    command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, __file__, "case", kind, name, str(root)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env)


def result(name: str, process: subprocess.Popen[str]) -> Rows:
    lines = process.communicate()[0].splitlines()
    rows = [] if process.returncode else [{"case": name} | row for row in json.loads(lines[-1])]
    print(name, rows or "failed", file=sys.stderr, flush=True)
    return rows


def side_by_side(names: list[str], start: Callable[..., subprocess.Popen[str]]) -> Iterator[Rows]:
    cores, free = sorted(os.sched_getaffinity(0)), Queue[list[int]]()
    for first in range(0, len(cores) - 1, 2):
        free.put(cores[first : first + 2])

    def run(name: str) -> Rows:
        pair = free.get()
        rows = result(name, start(name, cores=pair))
        free.put(pair)
        return rows

    with ThreadPoolExecutor(free.qsize()) as pool:
        yield from pool.map(run, names)


def main(kind: str, npz: str, *names: str) -> None:
    with TemporaryDirectory() as tmp:
        write_folders(npz, Path(tmp))
        start = partial(launch, kind, root=Path(tmp))
        results = side_by_side(list(names or CASES[kind]), start)
        table = pd.DataFrame([row for rows in results for row in rows])
    print(table.round(3).to_csv(index=False), end="")


if __name__ == "__main__":
    if sys.argv[1] == "case":
        print(json.dumps(CASES[sys.argv[2]][sys.argv[3]](Path(sys.argv[4]))))
    else:
        main(*sys.argv[1:])
