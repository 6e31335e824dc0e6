"""What the diagnostics find on real images.

    python benchmarks/diagnostics.py DATA benchmarks/results

DATA has knee_oa/ and cifar10.npz. Every model is "small", trained from scratch and untuned, over 3 seeds.
- class_report.csv: knee X-rays at 64 pixels, 30 epochs of the paper's Adam; the test set.
- uncertainty.csv: an ensemble on 100 CIFAR-10 images a class, 40 epochs; the temperature is fitted on validation
  data, and all is scored on the test set.
"""

import sys
from pathlib import Path

import pandas as pd
import torch
from fastai.learner import Learner

from outheads import Votes, calibrate, class_report, head_learner, image_dls


def trained(source: Path, head: str, seed: int, epochs: int, **reading: object) -> Learner:
    torch.manual_seed(seed)
    learn = head_learner(image_dls(source, seed=seed, progress=False, **reading), "small", head)
    learn.model.to(memory_format=torch.channels_last)
    with learn.no_bar(), learn.no_logging():
        learn.fit(epochs)
    return learn


def uncertainty(learn: Learner) -> dict[str, float]:
    votes, calibration = Votes(learn, split="test"), calibrate(learn, split="test")
    return {
        "accuracy": votes.images["correct"].mean(),
        "accuracy of one head": votes.accuracy.mean(),
        "agreement of two heads": votes.agreement.stack().loc[lambda s: [i < j for i, j in s.index]].mean(),
        **votes.error_detection().add_prefix("AUROC of "),
        "temperature": calibration.temperature,
        **calibration.table["calibration_error"].add_prefix("calibration error "),
    }


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    reports = {
        (head, seed): class_report(trained(data / "knee_oa", head, seed, 30, size=64, recipe="adam"), split="test")
        for head in ("trained", "random")
        for seed in range(3)
    }
    pd.concat(reports, names=["head", "seed"]).round(4).to_csv(out / "class_report.csv")
    rows = [uncertainty(trained(data / "cifar10.npz", "ensemble", seed, 40, per_class=100)) for seed in range(3)]
    pd.DataFrame(rows).rename_axis("seed").round(4).to_csv(out / "uncertainty.csv")
