"""Draw the README's picture from results/choose.csv.

python benchmarks/readme_picture.py
"""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

from outheads.plots import plot_intervals

HERE = Path(__file__).parent
NAMES = {"trained": "plain", "facebook/dinov2-small": "DINOv2-small", "resnet50.a1_in1k": "ResNet-50"}

rows = pd.read_csv(HERE / "results/choose.csv").query("set == 'knee_oa' and metric == 'kappa'")
rivals = rows.dropna(subset="difference")
rivals = rivals.assign(head=rivals["method"].replace(NAMES, regex=True), setting="tuned").set_index(["head", "setting"])

figure, ax = plt.subplots(figsize=(7, 2.9), layout="constrained")
plot_intervals(rivals, label="test kappa against an equally tuned plain head\non DINOv2-small (95% interval)", ax=ax)
ax.get_legend().remove()
figure.suptitle("Grading knee X-rays from 600 labelled images")
figure.savefig(HERE.parent / "nbs/tutorials/images/knees.png", dpi=110)
