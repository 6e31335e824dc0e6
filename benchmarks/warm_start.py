"""Does fine-tuning end below its frozen start? One run of each way, from the same warm start.

    python benchmarks/warm_start.py NAME DATA ARCH SIZE EPOCHS [--test] >> benchmarks/results/warm_start.csv

Without --test, 40% of the training images are for validation and no test image is scored. With it, the split is a
study's. `fine_tune` is fastai's, unguarded. `refine, last` is where `refine` got to, and `refine` what it kept.
"""

from argparse import ArgumentParser
from copy import deepcopy
from typing import Any

import torch
from fastai.callback.core import Callback, CancelValidException
from fastai.learner import Learner

from outheads import head_learner, image_dls
from outheads.training.callbacks import KeepBest
from outheads.training.predictor import set_logits
from outheads.training.schedules import refine


class NoValidation(Callback):
    "Save the time of fastai's own validation, which nothing here reads."

    def before_validate(self) -> None:
        raise CancelValidException


def score(learn: Learner, split: int, metric: str) -> float:
    ds = learn.dls[split].dataset
    y_score = ds.task.y_score(ds.task.predict(set_logits(learn, ds), ds.cases), ds.cases)
    return ds.task.metric(metric)(y_score.double().numpy(), ds.task.y_true(ds.cases))


def report(learn: Learner, way: str, given: Any) -> None:
    test = round(score(learn, 2, given.metric), 4) if given.test else ""
    sizes = [given.size, given.epochs, len(learn.dls.train_ds), len(learn.dls.valid_ds)]
    row = [given.name, given.arch, *sizes, f'"{way}"', given.metric, round(score(learn, 1, given.metric), 4), test]
    print(*row, sep=",", flush=True)


def main(given: Any) -> None:
    torch.manual_seed(0)
    valid_pct = 0.2 if given.test else 0.4
    dls = image_dls(given.data, size=given.size, valid_pct=valid_pct, per_class=given.per_class, progress=False)
    learn = head_learner(dls, given.arch, recipe="finetune", cbs=NoValidation())
    learn.model.to(memory_format=torch.channels_last)
    start = deepcopy(learn.model.state_dict())
    report(learn, "frozen start", given)
    if not given.epochs:
        return
    with learn.no_bar(), learn.no_logging():
        last = Callback(after_fit=lambda cb: report(learn, "refine, last", given))
        refine(learn, given.epochs, cbs=[last, KeepBest(given.metric)])
        report(learn, "refine", given)
        learn.model.load_state_dict(start)
        learn.create_opt()
        learn.fine_tune(given.epochs)
        report(learn, "fine_tune", given)


if __name__ == "__main__":
    parser = ArgumentParser()
    for name, kind in [("name", str), ("data", str), ("arch", str), ("size", int), ("epochs", int)]:
        parser.add_argument(name, type=kind)
    parser.add_argument("--metric", default="accuracy")
    parser.add_argument("--per-class", type=int)
    parser.add_argument("--test", action="store_true")
    main(parser.parse_args())
