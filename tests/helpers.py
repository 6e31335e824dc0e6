import subprocess
import sys
from collections import OrderedDict
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from fastai.data.block import DataBlock
from fastai.vision.data import ImageBlock
from PIL import Image
from torch import nn

from outheads import compare
from outheads.data.demo import digits
from outheads.study import trained
from outheads.study.store import Store

IMAGES, LABELS = digits()


def tiny_net(width=40, n_out=10):
    """A convolutional classifier that trains in milliseconds."""
    return nn.Sequential(
        OrderedDict(
            stem=nn.Sequential(nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
            block=nn.Sequential(nn.Conv2d(16, width, 3, stride=2, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            fc=nn.Linear(width, n_out),
        )
    )


def seeded_net():
    """The same untrained `tiny_net` each time, to stand in for a frozen backbone."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return tiny_net()


def block_dls(images, labels, block, bs=16, **kwargs):
    """fastai's own loaders over arrays; every fourth example is for validation."""
    data = DataBlock(
        (ImageBlock, block),
        get_x=lambda i: images[i],
        get_y=lambda i: labels[i],
        splitter=lambda items: ([i for i in items if i % 4], [i for i in items if not i % 4]),
        **kwargs,
    )
    return data.dataloaders(list(range(len(images))), bs=bs, num_workers=0)


def in_colour(images):
    return images[..., None].repeat(3, -1)


def snapshot(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def changed(module, before):
    """The names of the tensors that are no longer bit-identical."""
    now = module.state_dict()
    assert now.keys() == before.keys()
    return [name for name in before if not torch.equal(now[name].cpu(), before[name].cpu())]


def run_python(code):
    """Run `code` in a new interpreter, and return what it printed."""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def quick(source=(IMAGES[:300], LABELS[:300]), **kwargs):
    """A study that takes a second or two."""
    settings = {"arch": tiny_net, "heads": ["ensemble"], "per_class": 10, "epochs": 3, "seeds": 2, "trials": 0}
    return compare(source, **settings | {"n_jobs": 1, "progress": False} | kwargs)


def killed_at_every_checkpoint(call, **kwargs):
    """The study that `call` arrives at if it is interrupted after each epoch, and repeated until it is done."""
    save = Store.save

    def save_and_stop(store, outcome):
        save(store, outcome)
        if outcome.run.status == "running":
            raise KeyboardInterrupt

    with patch.object(Store, "save", save_and_stop), patch.object(trained, "CHECKPOINT_SECONDS", 0):
        for kills in count():
            with suppress(KeyboardInterrupt):
                study = call(out="killed", **kwargs)
                assert kills, "nothing was resumed"
                return study


def assert_same_numbers(study, other):
    for name in ("runs", "trials", "table"):
        ours, theirs = (getattr(each, name).drop(columns="seconds", errors="ignore") for each in (study, other))
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)


def folders(root, names, n=5):
    """`n` random images in each of the folders `names`."""
    rng = np.random.default_rng(0)
    for name in names:
        Path(root, name).mkdir(parents=True)
        for i in range(n):
            Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(Path(root, name, f"{i}.png"))
    return Path(root)
