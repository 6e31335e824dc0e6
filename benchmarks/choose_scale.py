"""What `choose` costs, and what it makes of shuffled labels.

    python benchmarks/choose_scale.py time DATA N SIZE  # N images of STL-10, in a process of its own
    python benchmarks/choose_scale.py shuffled DATA     # the 600 training knees, with their patients' grades dealt anew

Both cross-validate with the default backbones, frozen.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch
from zipfile import ZipFile

import numpy as np
import pandas as pd
import torch
from peak import peak_bytes

import outheads as oh
from outheads.study.embedding import Embedding

RESULTS = Path(__file__).with_name("results")


def sample(archive: Path, n: int, folder: Path) -> None:
    "Put `n` of the archive's images into class folders."
    with ZipFile(archive) as images:
        names = sorted(name for name in images.namelist() if name.endswith(".jpg"))
        for i, name in enumerate(np.random.default_rng(0).permutation(names)[:n]):
            file = folder / Path(name).parent.name / f"{i}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(images.read(name))


def timed(data: Path, n: str, size: str) -> None:
    "Seconds on the clock with two threads, and of CPU time with one, which other work does not disturb."
    threads, load, features = torch.get_num_threads(), Embedding.load, []
    clock = time.process_time if threads == 1 else time.perf_counter

    def timed_load(embedding: Embedding, folder: Path, progress: bool) -> None:
        began = clock()
        load(embedding, folder, progress=progress)
        features.append(clock() - began)

    with TemporaryDirectory() as tmp, patch.object(Embedding, "load", timed_load):
        sample(data / "stl10.zip", int(n), Path(tmp, "images"))
        options = {"size": int(size), "fine_tune": False, "progress": False}
        row = {"images": int(n), "size": int(size), "threads": threads}
        for name, metric in {"seconds": "accuracy", "second_call": "balanced_accuracy"}.items():
            began = clock()
            oh.choose(Path(tmp, "images"), metric=metric, out=Path(tmp, "study"), **options)
            row[name] = round(clock() - began)
    row |= {"features": round(sum(features[:2])), "peak_gb": round(peak_bytes() / 1e9, 2)}
    path = RESULTS / "choose_time.csv"
    table = pd.concat([*([pd.read_csv(path)] if path.exists() else []), pd.DataFrame([row])])
    table.drop_duplicates(["images", "size", "threads"], keep="last").to_csv(path, index=False)


def shuffled(data: Path) -> None:
    knees = pd.read_csv(data / "knee_oa/labels.csv").query("split == 'train'").drop(columns="split")
    knees = knees.sort_values(["patient_id", "side"])
    pairs, rows = knees["kl_grade"].to_numpy().reshape(-1, 2), []
    for seed in range(10):
        table = knees.assign(kl_grade=np.random.default_rng(seed).permutation(pairs).ravel())
        study = oh.choose(table, images=data / "knee_oa/images", metric="kappa", fine_tune=False, progress=False)
        best_held_out = study.runs.groupby("fold")["valid_kappa"].max().mean()
        rows.append({"seed": seed, **study.score._asdict(), "best_held_out": best_held_out})
        pd.DataFrame(rows).round(4).to_csv(RESULTS / "choose_shuffled.csv", index=False)


if __name__ == "__main__":
    {"time": timed, "shuffled": shuffled}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
