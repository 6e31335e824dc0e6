"""Does `compact` suit every size from 16 to 128 pixels? One fit with a plain head, scored on Imagenette's `val`.

    python benchmarks/scratch_sizes.py imagenette OUT.csv ARCH SIZE SEED

ARCH is `compact`, which trains with `strong`, or `small`, which trains with its own default recipe for as many epochs.
"""

import sys
from pathlib import Path

import pandas as pd
import torch
from fastai.metrics import accuracy
from fitting import fit_and_score

from outheads import head_learner, image_dls

RECIPES = {"compact": "strong", "small": "sgd_plain"}


def main(source: str, out: str, arch: str, size: str, seed: str) -> None:
    torch.manual_seed(int(seed))
    dls = image_dls(source, recipe=RECIPES[arch], size=int(size), progress=False)
    learn = head_learner(dls, arch, metrics=accuracy)
    row = {"arch": arch, "size": size, "seed": seed} | fit_and_score(learn, 45)
    pd.DataFrame([row]).to_csv(out, mode="a", header=not Path(out).exists(), index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
