"""What `choose` costs. Run each case in a process of its own, with nothing else on the machine.

    python benchmarks/choose_scale.py DATA IMAGES CLASSES folds|split

The images are CIFAR-100's, at the backbone's 224 pixels. With `split`, a fifth of them is the test set. The second
call has one corrected label.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from peak import peak_bytes
from PIL import Image

import outheads as oh

RESULTS = Path(__file__).with_name("results") / "choose_time.csv"


def sample(data: Path, n: int, n_classes: int, folder: Path) -> pd.DataFrame:
    "Write `n` images into `folder`, with their classes in turn."
    arrays = np.load(data / "cifar100.npz")
    images, labels = (np.concatenate([arrays[f"{name}_train"], arrays[f"{name}_test"]]) for name in "xy")
    rows = np.stack([np.flatnonzero(labels == k) for k in range(n_classes)]).T.ravel()[:n]
    for row in rows:
        Image.fromarray(images[row]).save(folder / f"{row}.png")
    return pd.DataFrame({"file": [f"{row}.png" for row in rows], "label": [f"class {k}" for k in labels[rows]]})


def main(data: str, n: str, n_classes: str, design: str) -> None:
    row = {"images": int(n), "classes": int(n_classes), "design": design}
    with TemporaryDirectory() as images, TemporaryDirectory() as out:
        table = sample(Path(data), int(n), int(n_classes), Path(images))
        if design == "split":
            table["split"] = np.where(table.index < 0.8 * len(table), "train", "test")
        for name in "seconds", "corrected":
            began, cpu = time.perf_counter(), time.process_time()
            oh.choose(table, images=images, out=out, progress=False)
            row |= {name: round(time.perf_counter() - began), f"{name}_cpu": round(time.process_time() - cpu)}
            table.loc[0, "label"] = table["label"][1]
        disk = sum(path.stat().st_size for path in Path(out, "features").iterdir())
    row |= {"threads": torch.get_num_threads(), "peak_gb": peak_bytes() / 1e9, "features_gb": disk / 1e9}
    table = pd.concat([pd.read_csv(RESULTS) if RESULTS.exists() else None, pd.DataFrame([row])])
    keys = ["images", "classes", "design", "threads"]
    table.drop_duplicates(keys, keep="last").round(2).to_csv(RESULTS, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
