"""Peak memory of the ensemble's loss and its gradient, at batch 16, 512 pixels, 10 heads and 2 classes.

    python benchmarks/loss_memory.py > benchmarks/results/loss_memory.csv

Each case runs in a new process. Memory is the peak resident size beyond the logits (0.34 GB) and the masks.
`stacked` folds the heads into the batch, as `EnsembleLoss` does for a classifier.
"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pandas as pd
import torch
from peak import peak_bytes

from outheads import EnsembleLoss, MaskLoss


def measure(dice: int, stacked: bool) -> float:
    loss, pred, y = MaskLoss(dice=dice), torch.randn(16, 10, 2, 512, 512), torch.randint(2, (16, 512, 512))
    before, heads = peak_bytes(), pred.requires_grad_().transpose(0, 1)
    (loss(heads.flatten(0, 1), y.repeat(10, 1, 1)) if stacked else EnsembleLoss(loss)(pred, y)).backward()
    return (peak_bytes() - before) / 1e9


if __name__ == "__main__":
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = [
            (name, *(pool.submit(measure, dice, stacked).result() for stacked in (False, True)))
            for dice, name in enumerate(["cross-entropy", "cross-entropy + Dice"])
        ]
    print(pd.DataFrame(rows, columns=["loss", "peak_gb", "stacked_peak_gb"]).round(2).to_csv(index=False), end="")
