"""Fine-tune a pretrained ResNet-18 for 4 epochs with each head, beside stock fastai.

    python benchmarks/fine_tune.py DATA STUDY > benchmarks/results/fine_tune.csv

DATA has train/ and test/ class folders, and STUDY is a folder to work in.
Every row has the same split, and for a seed the same batches.
`stock` is `vision_learner(...).fine_tune(4)`. `stock, statistics kept` is that with the body's BatchNorm
statistics held, which the warm start also does.
"""

import sys
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from fastai.callback.core import Callback
from fastai.vision.learner import vision_learner
from fitting import read_sets
from joblib import Parallel, delayed

from outheads import Recipe, compare
from outheads.data.sets import ImageSet
from outheads.models.backbone import as_backbone
from outheads.recipes import choose_recipe, suggest_recipe
from outheads.sources.layouts import list_source
from outheads.study.trainer import Trainee

ARCH, SIZE, SEEDS = "resnet18.a1_in1k", 128, 3


def stock(sets: list[ImageSet], recipe: Recipe, name: str, seed: int) -> dict[str, Any]:
    dls = Trainee(as_backbone(ARCH), "trained").learner(sets, recipe, seed).dls
    learn = vision_learner(dls, ARCH)
    learn.model.to(memory_format=torch.channels_last)
    cbs = [Callback(before_train=lambda cb: cb.model[0].eval())] if "kept" in name else []
    with learn.no_bar(), learn.no_logging():
        learn.fine_tune(4, cbs=cbs)
        scores = [(p.argmax(1) == y).double().mean().item() for p, y in map(learn.get_preds, (2, 1))]
    return {"head": name, "seed": seed, "status": "ok", "accuracy": scores[0], "valid_accuracy": scores[1]}


if __name__ == "__main__":
    listing = list_source(sys.argv[1])
    recipe = choose_recipe(None, suggest_recipe(listing.recipe, SIZE), pretrained=True)
    sets = read_sets(listing, SIZE, recipe, need_test=True)
    unguarded = replace(recipe, keep_best=False)  # so that every row has its last weights
    ours = compare(sys.argv[1], arch=ARCH, size=SIZE, recipe=unguarded, seeds=SEEDS, trials=0, out=sys.argv[2]).runs
    jobs = [
        delayed(stock)(sets, recipe, name, seed)
        for name in ("stock", "stock, statistics kept")
        for seed in range(SEEDS)
    ]
    runs = pd.concat([ours, pd.DataFrame(Parallel(-1)(jobs))])
    print(runs[["head", "seed", "status", "accuracy", "valid_accuracy"]].to_csv(index=False), end="")
