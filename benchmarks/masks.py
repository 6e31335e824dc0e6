"""Score `choose(images, masks=…)` with its defaults, and the U-Net of the segmentation guide where that is the rival.

    python benchmarks/masks.py DATA WORK [CASE …]

WORK is a folder for the splits. Each case replaces its row of results/masks.csv. `pooled` is the Dice of all test
pixels together, as a mean over the classes; `dice` and its interval are the study's own, a mean over test patients.
"""

import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

import outheads as oh
from outheads.evaluation.summary import Evaluation
from outheads.tasks.segmentation import overlaps

RESULTS = Path(__file__).parent / "results/masks.csv"


def copy_pair(image: Path, mask: Path, folder: Path, name: str) -> None:
    for kind, file in ("images", image), ("masks", mask):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / kind / f"{name}{''.join(file.suffixes)}")


def liver(data: Path, work: Path, most: int | None = None) -> None:
    "The first 11 patients are for training: all of their slices, or `most` of those that show the liver."
    root = data / "chaos_mr_liver"
    table = pd.read_csv(root / "slices.csv")
    is_test = table["patient_id"].isin(np.unique(table["patient_id"])[11:])
    train = table[~is_test] if most is None else table[~is_test].query("liver_pixels > 0").sample(most, random_state=0)
    for split, part in ("train", train), ("test", table[is_test]):
        for name in part["filename"]:
            copy_pair(root / "images" / name, root / "masks" / name, work / split, Path(name).stem)


def hippocampus(data: Path, work: Path) -> None:
    for i, image in enumerate(sorted((data / "hippocampus/images").iterdir())):
        split = "train" if i % 5 else "test"
        copy_pair(image, data / "hippocampus/labels" / image.name, work / split, image.name.partition(".")[0])


def tiles(data: Path, work: Path) -> None:
    "One exposure of each tile that has a defect."
    table = pd.read_csv(data / "tiles/labels.csv")
    table["mask"] = [data / "tiles_defects" / f"{Path(name).stem}.png" for name in table["image"]]
    for i, row in table[table["mask"].map(Path.exists)].drop_duplicates("specimen").iterrows():
        copy_pair(data / "tiles/images" / Path(row["image"]).name, row["mask"], work / row["split"], f"tile{i}")


def curves(data: Path, work: Path) -> None:
    "Three faint curves, two pixels wide, on a blotchy and noisy ground of 128 × 128; 40 to train on and 20 to test."
    rng, t = np.random.default_rng(0), np.linspace(0, 1, 200)[:, None]
    for i in range(60):
        mask = Image.new("L", (128, 128))
        for a, b, c in rng.uniform(0, 128, (3, 3, 2)):
            points = (1 - t) ** 2 * a + 2 * t * (1 - t) * b + t**2 * c
            ImageDraw.Draw(mask).line(points[::10].ravel().tolist(), 255, width=2)
        ground = 120 + 400 * gaussian_filter(rng.normal(size=(128, 128)), 5) + rng.normal(0, 20, (128, 128))
        image = Image.fromarray((ground - 40 * (np.array(mask) > 0)).clip(0, 255).astype(np.uint8))
        for kind, picture in ("images", image), ("masks", mask):
            (folder := work / ("train" if i < 40 else "test") / kind).mkdir(parents=True, exist_ok=True)
            picture.save(folder / f"curve{i}.png")


def by_choose(work: Path) -> Evaluation:
    return oh.choose(work / "train", masks=work / "train", test=work / "test", progress=False).evaluate()


def by_cross_validation(work: Path) -> Evaluation:
    return oh.choose(work / "train", masks=work / "train", progress=False).evaluate()


def by_unet(work: Path) -> Evaluation:
    "The guide's call, at 128 pixels."
    dls = oh.mask_dls(work / "train", test=work / "test", size=128, progress=False)
    learn = oh.head_learner(dls, "unet:width=16,depth=3", head="ensemble")
    with learn.no_bar(), learn.no_logging():
        learn.fit(20)
    return oh.evaluate(learn, split="test")


CASES: dict[str, tuple[Callable[[Path, Path], None], Callable[[Path], Evaluation]]] = {
    "liver": (liver, by_choose),
    "liver-50-cv": (partial(liver, most=50), by_cross_validation),
    "liver-30": (partial(liver, most=30), by_choose),
    "liver-30-unet": (partial(liver, most=30), by_unet),
    "hippocampus": (hippocampus, by_choose),
    "tiles": (tiles, by_choose),
    "curves": (curves, by_choose),
    "curves-unet": (curves, by_unet),
}


def main(data: str, work: str, *names: str) -> None:
    for name in names or CASES:
        write, run = CASES[name]
        write(Path(data), folder := Path(work, name))
        began, began_cpu = time.perf_counter(), time.process_time()
        found = run(folder)
        times = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - began_cpu}
        pooled = overlaps(found.scored.y_score.sum(0))["dice"][1:].mean()
        row = {"pooled": pooled, **dict(zip(["dice", "low", "high"], found.score("dice"), strict=True)), **times}
        table = pd.read_csv(RESULTS, index_col="case") if RESULTS.exists() else pd.DataFrame(columns=list(row))
        table.loc[name] = row
        table.reindex([each for each in CASES if each in table.index]).round(3).to_csv(RESULTS, index_label="case")
        print(name, row, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
