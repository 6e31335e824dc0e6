"""All that waits for a real GPU, in one command of at most 25 minutes.

    python benchmarks/gpu.py DATA OUT [MINUTES]

DATA holds stl10.zip, knee_oa and tiles, and `facebook/dinov2-small` must be in the cache or in reach.
The parts run in the order below, each in a process of its own that is stopped at the end of its share of the
time. Time that a part leaves goes to the later ones. Each writes OUT/PART.log, and OUT/PART.csv if it ends.
The studies are kept in OUT, so the same command carries on with them. On a CPU every part is shrunk, which only
shows that it runs.

tests: `pytest -m accelerator`, with float16 and bfloat16.
headline: ResNet-50 from scratch on STL-10 with the plain, ensemble and dense heads, for as many epochs as fit.
tuned: the plain head for as many epochs, with three tuning trials.
fine_tuning: the committee against fine-tuning, on each set's own test split.
crowd: eight small fits, one at a time and all at once.
"""

import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from PIL import Image

from outheads import choose, compare
from outheads.utils.devices import usable_device

ON_GPU = usable_device().type != "cpu"
TESTS = Path(__file__).parents[1] / "tests"


def a_few(path: Path) -> tuple[list[np.ndarray], list[str]]:
    archive = zipfile.ZipFile(path)
    names = [name for name in sorted(archive.namelist()) if name.endswith(".jpg")][::130]
    return [np.array(Image.open(archive.open(name))) for name in names], [Path(name).parent.name for name in names]


def stl10(data: Path, **options: object) -> pd.DataFrame:
    design = {"arch": "resnet50", "pretrained": False, "recipe": "stl10", "seeds": 1, "n_jobs": 1, "progress": False}
    source = data / "stl10.zip" if ON_GPU else a_few(data / "stl10.zip")
    return compare(source, **design | options, size=96 if ON_GPU else 16).runs


def epochs(data: Path, out: Path, seconds: float) -> int:
    "As many as three fits can have in `seconds`, by the time that two more epochs add to a trial fit."
    if not (path := out / "epochs.txt").exists():
        began = time.monotonic()
        short, longer = (stl10(data, heads=["trained"], trials=0, epochs=n)["seconds"].sum() for n in (1, 3))
        fitting = (0.9 * seconds - 1.5 * (time.monotonic() - began)) / 3 / max((longer - short) / 2, short / 4)
        path.write_text(str(min(max(int(fitting), 1), 200 if ON_GPU else 2)), encoding="utf-8")
    return int(path.read_text(encoding="utf-8"))


def headline(data: Path, out: Path, seconds: float) -> pd.DataFrame:
    n = epochs(data, out, seconds)
    return stl10(data, heads=["ensemble", "dense"], trials=0, epochs=n, out=out / "headline").assign(epochs=n)


def tuned(data: Path, out: Path, seconds: float) -> pd.DataFrame:
    n = epochs(data, out, seconds)
    return stl10(data, heads=["trained"], trials=3, epochs=n, out=out / "tuned").assign(epochs=n)


def fine_tuning(data: Path, out: Path, seconds: float) -> pd.DataFrame:
    small = {} if ON_GPU else {"arch": "resnet18.a1_in1k", "size": 32}
    tables = []
    for name, metric in {"knee_oa": "kappa", "tiles": "balanced_accuracy"}.items():
        study = choose(data / name / "labels.csv", metric=metric, fine_tune=True, out=out / name, **small)
        tables.append(study.table.assign(set=name, chosen=study.best.arm))
    return pd.concat(tables)


def crowd(data: Path, out: Path, seconds: float) -> pd.DataFrame:
    fits, rows = 8 if ON_GPU else 2, []
    design = {"heads": ["trained"], "seeds": fits, "trials": 0, "per_class": 50, "progress": False}
    for n_jobs in 1, fits:
        compare(epochs=1, n_jobs=n_jobs, **design)  # which starts the workers
        began = time.perf_counter()
        compare(epochs=20 if ON_GPU else 2, n_jobs=n_jobs, **design)
        rows.append({"n_jobs": n_jobs, "seconds": time.perf_counter() - began})
    return pd.DataFrame(rows).assign(times_as_fast=lambda table: table["seconds"][0] / table["seconds"])


SHARES = {"tests": 3, "headline": 6, "tuned": 10, "fine_tuning": 4, "crowd": 2}


def run_for(seconds: float, command: list[str], log: Path) -> str:
    with log.open("ab") as file:
        process = psutil.Popen([sys.executable, *command], stdout=file, stderr=subprocess.STDOUT)
    with suppress(psutil.TimeoutExpired):
        return "failed" if process.wait(seconds) else "done"
    process.kill()  # its workers end with it
    return "out of time"


def main(data: str, out: str, minutes: str = "25") -> None:
    end, left = time.monotonic() + 60 * float(minutes) - 10, dict(SHARES)
    Path(out).mkdir(exist_ok=True)
    for name, share in SHARES.items():
        seconds = (end - time.monotonic()) * share / sum(left.values())
        command = [__file__, "part", name, data, out, str(seconds)]
        if name == "tests":
            command = ["-m", "pytest", "-m", "accelerator", "-n", "4" if ON_GPU else "0", str(TESTS)]
        print(f"{name}: {run_for(seconds, command, Path(out, f'{name}.log'))}", flush=True)
        del left[name]


if __name__ == "__main__":
    if sys.argv[1] == "part":
        name, data, out, seconds = sys.argv[2:]
        part = {each.__name__: each for each in (headline, tuned, fine_tuning, crowd)}[name]
        part(Path(data), Path(out), float(seconds)).to_csv(Path(out, f"{name}.csv"), index=False)
    else:
        main(*sys.argv[1:])
