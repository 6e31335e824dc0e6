"""Draw test sets for models whose true scores are known, and count how often `evaluate`'s intervals hold them.

python benchmarks/intervals.py > benchmarks/results/intervals.csv
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri, softmax

from outheads.evaluation.scored import Scored
from outheads.evaluation.summary import Evaluation
from outheads.tasks.classification import Classes

Sample = tuple[np.ndarray, np.ndarray]  # probabilities and classes


@dataclass(frozen=True)
class Ranked:
    "Normal scores with so many examples of each class. `area` is the AUC of two classes with none hidden."

    counts: tuple[int, ...]
    area: float
    hidden: float = 0  # the share of positives that look like negatives

    def draw(self, rng: np.random.Generator, times: int = 1) -> Sample:
        y = np.repeat(range(len(self.counts)), np.multiply(self.counts, times))
        looks = np.where(rng.random(len(y)) < self.hidden, 0, y)
        logits = rng.normal(size=(len(y), len(self.counts))) + ndtri(self.area) * np.eye(len(self.counts))[looks]
        return softmax(logits, 1), y


@dataclass(frozen=True)
class Stated:
    "Classes drawn from true probabilities, which the model states with its logits times `boldness`."

    images: int
    classes: int = 2
    spread: float = 1.5  # of the true logits
    boldness: float = 1
    lift: float = 0  # what the model adds to the last class's logit

    def draw(self, rng: np.random.Generator, times: int = 1) -> Sample:
        logits = rng.normal(0, self.spread, (self.images * times, self.classes))
        y = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        return softmax(self.boldness * logits + self.lift * np.eye(self.classes)[-1], 1), y


def covered(model: Ranked | Stated, metric: str, sets: int = 500) -> dict[str, float]:
    "The true score, how many intervals hold it, and their median width, all in percent."
    rng = np.random.default_rng(0)
    p, y = model.draw(rng)
    task, ids = Classes(tuple(map(str, range(p.shape[1])))), list(map(str, range(len(y))))
    perfect = isinstance(model, Stated) and (model.boldness, model.lift) == (1, 0)
    truth = 0 if perfect else Classes.metric(metric)(*model.draw(rng, 400_000 // len(y)))
    tested = (Scored(task, *model.draw(rng), ids, [None] * len(y), pd.DataFrame()) for _ in range(sets))
    _, lows, highs = np.transpose([Evaluation(scored).score(metric) for scored in tested])
    inside = (lows <= truth) & (truth <= highs)
    share = np.nan if np.isnan(lows).all() else inside.mean()
    return {"truth": 100 * truth, "covered": 100 * share, "width": 100 * np.median(highs - lows)}


RANKED = {
    "10 positives of 110, AUC 0.95": Ranked((100, 10), 0.95),
    "10 positives of 110, AUC 0.8": Ranked((100, 10), 0.8),
    "10 positives of 110, AUC 0.99": Ranked((100, 10), 0.99),
    "10 positives of 110, some hidden": Ranked((100, 10), 0.99, hidden=0.1),
    "2 positives of 102": Ranked((100, 2), 0.9),
    "5 positives of 105": Ranked((100, 5), 0.9),
    "30 positives of 130, some hidden": Ranked((100, 30), 0.99, hidden=0.1),
    "100 positives of 110": Ranked((10, 100), 0.95),
    "100 positives of 200": Ranked((100, 100), 0.9),
    "classes of 80, 20 and 5": Ranked((80, 20, 5), 0.98),
}
STATED = {
    "200 images, calibrated": Stated(200),
    "200 images, calibrated and sure": Stated(200, spread=12),
    "200 images, too bold": Stated(200, boldness=3),
    "200 images, one class lifted": Stated(200, lift=2),
    "40 images, calibrated": Stated(40),
    "200 images of 5 classes, calibrated": Stated(200, 5),
    "200 images of 5 classes, too timid": Stated(200, 5, boldness=0.3),
}
DESIGNS = {"auc": RANKED, "average_precision": RANKED, "calibration_error": STATED}

if __name__ == "__main__":
    rows = {(metric, name): covered(model, metric) for metric, each in DESIGNS.items() for name, model in each.items()}
    print(pd.DataFrame.from_dict(rows, orient="index").round(2).to_csv(index_label=["metric", "design"]), end="")
