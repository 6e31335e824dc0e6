"""Draw the README's picture, from results/default_check_runs.csv and results/choose.csv.

python benchmarks/readme_picture.py
"""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import torch
from matplotlib.axes import Axes

from outheads import make_head
from outheads.heads.base import linear_map
from outheads.plots import BLUE, GREY, ORANGE, plot_connections

HERE = Path(__file__).parent
HEADS = {
    "plain": "plain\n(the baseline)",
    "scaled": "scaled\nsmaller logits",
    "random": "random\nnever trained",
    "sparse:q=0.67": "sparse\nmost weights cut",
    "1to1": "1to1\nno weights",
    "ensemble": "ensemble\na loss for each part",
}
SETS = {
    "digits": "digits",
    "imagenette": "Imagenette",
    "cub20": "birds",
    "knee_oa": "knee X-rays, kappa",
    "solar": "solar cells, kappa",
    "tiles": "tile defects, balanced",
    "blood": "blood cells",
}


def bars(ax: Axes, scores: pd.DataFrame, colours: list[str], title: str) -> None:
    (100 * scores.rename(SETS)).plot.barh(ax=ax, color=colours, width=0.85, xlim=(0, 108), xlabel="", ylabel="")
    for group in ax.containers:
        ax.bar_label(group, fmt="%.0f", fontsize=8, padding=2)
    ax.invert_yaxis()
    ax.set(title=title, xticks=[])
    ax.spines[["top", "right", "bottom"]].set_visible(False)
    ax.legend(loc="upper center", bbox_to_anchor=(0.4, 0), ncols=2, frameon=False, fontsize=9, columnspacing=1)


figure = plt.figure(figsize=(9.6, 4.9), layout="constrained")
top, bottom = figure.subfigures(2, height_ratios=[1, 2.3], hspace=0.05)
torch.manual_seed(0)
for ax, (spec, title) in zip(top.subplots(ncols=len(HEADS), gridspec_kw={"wspace": 0.15}), HEADS.items(), strict=True):
    weight, _ = linear_map(make_head(spec, 6, 2).train(), 6)
    plot_connections(weight.detach(), fixed=spec not in ("plain", "scaled"), title=title, ax=ax)
    ax.title.set_fontsize(10)
    ax.set_yticks([0, 1] if spec == "plain" else [], ["features", "classes"] if spec == "plain" else [])

left, right = bottom.subplots(ncols=2)
names = {
    "plain, paper": "plain",
    "random, paper": "random",
    "ensemble, paper": "ensemble",
    "plain, tuned": "plain, tuned",
}
scratch = pd.read_csv(HERE / "results/default_check_runs.csv").pivot_table("accuracy", "set", "candidate", sort=False)
scratch = scratch[list(names)].rename(columns=names)
bars(left, scratch, ["#cccccc", ORANGE, BLUE, GREY], "From scratch, at the paper's settings")
frozen = pd.read_csv(HERE / "results/choose.csv").pivot(index="set", columns="method", values="value")
frozen = frozen.loc[["knee_oa", "solar", "tiles", "blood", "cub20"], ["plain", "committee"]]
bars(right, frozen.rename(columns={"plain": "plain, tuned"}), [GREY, BLUE], "On a pretrained network, frozen")
bottom.supxlabel("Test scores out of 100, from 100 to 600 training images; accuracy unless named", fontsize=9)
figure.savefig(HERE.parent / "nbs/tutorials/images/heads.png", dpi=100)
