"""Score against time, for `choose` and for what a user would do instead with the same DINOv2-small.

    python benchmarks/race.py DATA METHOD SIZE [SET ...]

METHOD is `choose`, `logistic` or `fastai`. Each is timed from the image files to the test predictions, with loading the
network and without imports, in CPU-seconds on one thread. All see whole images squashed to SIZE pixels, and train on
all 600. For grades the two rivals round the expected grade, which suits kappa better than the likeliest grade does.
Each run replaces its row of results/race.csv.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fastai.vision import all as fv
from PIL import Image
from shared_sets import METRICS, table_of
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import accuracy_score, cohen_kappa_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from transformers import AutoImageProcessor, AutoModel

from outheads import choose
from outheads.recipes import BACKBONE

RESULTS = Path(__file__).with_name("results") / "race.csv"


def score(table: pd.DataFrame, probabilities: np.ndarray, metric: str) -> float:
    "The columns of `probabilities` are the sorted labels."
    classes, labels = np.unique(table["label"]), table.query("split == 'test'")["label"]
    if metric == "kappa":
        return cohen_kappa_score(labels, (probabilities @ classes).round().astype(int), weights="quadratic")
    return accuracy_score(labels, classes[probabilities.argmax(1)])


def by_choose(folder: Path, size: int, metric: str) -> float:
    source = folder / "labels.csv" if (folder / "labels.csv").exists() else folder
    return choose(source, size=size, metric=metric, progress=False).score.value


def by_logistic(folder: Path, size: int, metric: str) -> float:
    "transformers' class token, and scikit-learn's search for the penalty by the log loss."
    table, model = table_of(folder), AutoModel.from_pretrained(BACKBONE).eval()
    how = {"size": {"height": size, "width": size}, "do_center_crop": False}
    processor, features = AutoImageProcessor.from_pretrained(BACKBONE, **how), []
    for start in range(0, len(table), 8):
        images = [Image.open(folder / file).convert("RGB") for file in table["file"][start : start + 8]]
        with torch.inference_mode():
            features.append(model(**processor(images, return_tensors="pt")).pooler_output)
    x, is_test = torch.cat(features).numpy(), (table["split"] == "test").to_numpy()
    search = make_pipeline(StandardScaler(), LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000))
    return score(table, search.fit(x[~is_test], table["label"][~is_test]).predict_proba(x[is_test]), metric)


class ClassToken(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = AutoModel.from_pretrained(BACKBONE)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x.as_subclass(torch.Tensor)).pooler_output


def by_fastai(folder: Path, size: int, metric: str) -> float:
    "One epoch for the head at 3e-3, and then four for all: the head at 1e-3 and the body at 2e-5, as ViTs need."
    fv.set_seed(0)
    table = table_of(folder)
    train, test = table.query("split == 'train'"), table.query("split == 'test'")
    rows = pd.concat([train.assign(valid=False), train[:2].assign(valid=True)])  # nothing is chosen by validation
    dls = fv.ImageDataLoaders.from_df(
        rows,
        folder,
        valid_col="valid",
        item_tfms=fv.Resize(size, "squish"),
        batch_tfms=[*fv.aug_transforms(max_warp=0), fv.Normalize.from_stats(*fv.imagenet_stats)],
        bs=16,
        num_workers=0,
    )
    model = nn.Sequential(ClassToken(), nn.Linear(384, dls.c))
    learn = fv.Learner(dls, model, splitter=lambda model: [fv.params(part) for part in model], train_bn=False)
    with learn.no_bar(), learn.no_logging():
        learn.freeze()
        learn.fit_one_cycle(1, 3e-3)
        learn.unfreeze()
        learn.fit_one_cycle(4, slice(2e-5, 1e-3), cbs=fv.GradientClip())
        return score(table, learn.get_preds(dl=dls.test_dl(test))[0].numpy(), metric)


METHODS = {"choose": by_choose, "logistic": by_logistic, "fastai": by_fastai}


def main(data: str, method: str, size: str, *names: str) -> None:
    torch.set_num_threads(1)
    for name in names or ["knee_oa", "solar", "cub20"]:
        began = time.process_time()
        value = METHODS[method](Path(data, name), int(size), METRICS[name])
        row = {"set": name, "metric": METRICS[name], "method": method, "size": int(size), "value": round(value, 3)}
        row["cpu_seconds"] = round(time.process_time() - began)
        table = pd.concat([pd.read_csv(RESULTS) if RESULTS.exists() else None, pd.DataFrame([row])])
        keys = ["set", "size", "method"]
        table.drop_duplicates(keys, keep="last").sort_values(keys).to_csv(RESULTS, index=False)
        print(row, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
