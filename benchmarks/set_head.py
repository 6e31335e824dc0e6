"""What does `set_head` gain on a pretrained `vision_learner`, and from which step? One run of each way.

    python benchmarks/set_head.py imagenette/ cub20/train > benchmarks/results/set_head.csv

A source without a validation set gives up 40% of its images for one. Every way has the same batches, ImageNet's
statistics and a plain head, and is scored before `fine_tune` and with its last weights. No test image is scored.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.vision.learner import vision_learner
from warm_start import NoValidation

from outheads import head_learner, image_dls, set_head

ARCH, SIZE, EPOCHS = "resnet18.a1_in1k", 96, 2
WAYS: dict[str, Callable[[DataLoaders], Learner]] = {
    "cold": lambda dls: set_head(vision_learner(dls, ARCH), "trained", warm_start=False),
    "warm behind the hidden layer": lambda dls: set_head(vision_learner(dls, ARCH), "trained", layer="1.8"),
    "set_head": lambda dls: set_head(vision_learner(dls, ARCH), "trained"),
    "head_learner": lambda dls: head_learner(dls, ARCH),
}


def error(learn: Learner) -> float:
    probabilities, labels = learn.get_preds()
    return round((probabilities.argmax(1) != labels).double().mean().item(), 4)


def run(source: str, way: str) -> list[float]:
    torch.manual_seed(0)
    dls = image_dls(source, size=SIZE, valid_pct=0.4, recipe="finetune:stats=imagenet", progress=False)
    learn = WAYS[way](dls)
    learn.model.to(memory_format=torch.channels_last)
    with learn.no_bar(), learn.no_logging():
        start = error(learn)
        learn.fine_tune(EPOCHS, cbs=NoValidation())
        return [len(dls.train_ds), len(dls.valid_ds), start, error(learn)]


if __name__ == "__main__":
    print("data,way,train,valid,start_error,error")
    for source in sys.argv[1:]:
        for way in WAYS:
            print(Path(source.removesuffix("/train")).name, way, *run(source, way), sep=",", flush=True)
