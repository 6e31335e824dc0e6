"""Single fits outside a study, for the benchmarks that need them."""

import time
from typing import Any

import torch
from fastai.callback.core import Callback, CancelValidException
from fastai.learner import Learner

from outheads import Recipe
from outheads.data.corpus import Corpus, choose_size
from outheads.data.reader import Framing
from outheads.data.sets import ImageSet
from outheads.data.splits import Splitting, draw_folds
from outheads.heads.table import Spec
from outheads.models.backbone import as_backbone
from outheads.sources.listing import Listing
from outheads.study.runs import Job, Outcome
from outheads.study.trainer import Fit, Trainee, train


def read_sets(listing: Listing, size: int | None, recipe: Recipe, **splitting: Any) -> list[ImageSet]:
    corpus = Corpus.read(listing, Framing.of(choose_size(listing, size, recipe), recipe))
    [sets] = corpus.sets(draw_folds(corpus.members(), Splitting(**splitting)))
    return sets


def train_small(job: Job, sets: list[ImageSet], recipe: Recipe, head: Spec | None = None) -> Outcome:
    "Train the small network from scratch. `head` is for one that `job` can only name."
    return train(Fit.of(job, Trainee(as_backbone("small"), head or job.spec), sets, recipe))


def _never_validate(callback: Callback) -> None:
    raise CancelValidException


def fit_and_score(learn: Learner, epochs: int) -> dict[str, float]:
    "Train a learner whose metric is accuracy, and look at its validation set only at the end."
    learn.model.to(memory_format=torch.channels_last)
    began = time.process_time()
    with learn.no_bar(), learn.no_logging():
        learn.fit(epochs, cbs=Callback(before_validate=_never_validate))
        _, accuracy = learn.validate()
    return {"accuracy": round(accuracy, 5), "cpu_seconds": round(time.process_time() - began)}
