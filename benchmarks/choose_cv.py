"""The committee against a tuned plain head, on training images alone. Its design was settled on these figures.

    python benchmarks/choose_cv.py folds|few|shuffled DATA WORK [SET ...]

`folds` cross-validates each set's 600 training images; ARCH names other backbones, with commas between them. `few`
trains on 60 and on 150 of them, in three draws of patients, and tests on the rest. `shuffled` deals the knees' grades
anew among the patients. WORK keeps the features. Each command writes results/choose_COMMAND.csv.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from shared_sets import METRICS, table_of

import outheads as oh
from outheads.training.embedding import Embedding

Rows = Iterator[dict[str, Any]]


def chosen(work: Path, source: object, **options: Any) -> oh.Study:
    "`choose`, with the features that any earlier run has left in `work`."
    load = Embedding.load
    with patch.object(Embedding, "load", lambda self, _, **how: load(self, work / "features", **how)):
        return oh.choose(source, progress=False, **options)


def training_images(data: Path, name: str) -> pd.DataFrame:
    table = table_of(data / name).query("split == 'train'").drop(columns="split")
    return table.assign(file=[str(data / name / file) for file in table["file"]])


def figures(study: oh.Study) -> Rows:
    for row in study.table.to_dict("records"):
        yield {"head": row["head"], "arch": row["arch"], "value": row[study.metric], "log_loss": row["log_loss"]}


def folds(data: Path, work: Path, name: str) -> Rows:
    arch = os.environ["ARCH"].split(",") if "ARCH" in os.environ else None
    yield from figures(chosen(work, training_images(data, name), metric=METRICS[name], arch=arch))


def few(data: Path, work: Path, name: str) -> Rows:
    table = training_images(data, name)
    for n, draw in [(n, draw) for n in (60, 150) for draw in range(3)]:
        patients = table.groupby("patient" if "patient" in table else "file")["label"].agg(["max", "size"])
        patients = patients.sample(frac=1, random_state=draw)
        place = patients.groupby("max").cumcount() / patients.groupby("max")["size"].transform("count")
        sizes = patients.loc[place.sort_values(kind="stable").index, "size"]  # every class first, then in proportion
        taken = table[patients.index.name].isin(sizes.index[sizes.cumsum() <= n])
        try:
            study = chosen(work, table.assign(split=np.where(taken, "train", "test")), metric=METRICS[name])
        except ValueError as error:  # all the training images of a rare class may be copies of test images
            print(f"{name}, {n} images, draw {draw} was refused: {error}", file=sys.stderr)
            continue
        yield from ({"images": n, "draw": draw} | row for row in figures(study))


def shuffled(data: Path, work: Path, name: str) -> Rows:
    table = training_images(data, name).sort_values("patient")
    pairs = table["label"].to_numpy().reshape(-1, 2)
    for draw in range(10):
        rng = np.random.default_rng(draw)
        dealt = rng.permuted(rng.permutation(pairs), axis=1)  # the table lists each patient's better knee first
        yield {"draw": draw, **chosen(work, table.assign(label=dealt.ravel()), metric="kappa").score._asdict()}


def main(command: str, data: str, work: str, *names: str) -> None:
    path = Path(__file__).with_name("results") / f"choose_{command}.csv"
    for name in names or (["knee_oa"] if command == "shuffled" else METRICS):
        rows = {"folds": folds, "few": few, "shuffled": shuffled}[command](Path(data), Path(work), name)
        table = pd.concat([pd.read_csv(path) if path.exists() else None, pd.DataFrame({"set": name} | r for r in rows)])
        keys = table.columns.intersection(["set", "head", "arch", "images", "draw"])
        table.drop_duplicates(keys, keep="last").round(4).to_csv(path, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
