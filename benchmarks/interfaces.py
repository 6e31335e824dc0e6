"""What each way in costs, in CPU-seconds on one thread, beside another checkout.

    python benchmarks/interfaces.py DATA [OTHER]

OTHER is the folder of another checkout, which is timed in the same run; then the ratios are printed too. The images are
the 600 training knees at 224 pixels, of which a fifth are the test set, or which are cross-validated. This checkout's
figures go to results/interfaces.csv.
"""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pandas as pd
from shared_sets import table_of

HERE = Path(__file__).resolve()


def seconds(call: Callable[[], object], times: int = 1) -> float:
    def once() -> float:
        began = time.process_time()
        call()
        return time.process_time() - began

    return median(once() for _ in range(times))


def in_the_shell(*arguments: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    program = "import sys; from outheads.cli import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", program, *arguments], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(folder: Path) -> dict[str, float]:
    "With whichever outheads is on the path, in the working directory."
    import torch
    from transformers import Dinov2Model  # noqa: F401  (imports are timed in the shell alone)

    from outheads import choose, open_model, predict

    table = table_of(folder).query("split == 'train'").drop(columns="split")
    split = table.assign(split=["train" if number % 5 else "test" for number in pd.factorize(table["patient"])[0]])
    how = {"images": folder, "metric": "kappa", "progress": False}
    found = {
        "choose, with a test set": seconds(lambda: choose(split, out="split", **how)),
        "choose, in five folds": seconds(lambda: choose(table, out="folds", **how)),
        "choose again, unchanged": seconds(lambda: choose(table, out="folds", **how), 3),
    }
    model, image = "folds/model.safetensors", str(folder / table["file"].iloc[0])
    found["outheads predict, one image"] = median(in_the_shell("predict", model, image) for _ in range(3))
    found["open_model"] = seconds(lambda: open_model(model), 3)
    learn, x = open_model(model), torch.zeros(1, 3, 224, 224)
    calls = lambda: predict(learn, image), torch.no_grad()(lambda: learn.model(x))
    times = pd.DataFrame([list(map(seconds, calls)) for _ in range(21)]).median()  # in turn, so under the same load
    return found | {"predict, one image, warm": times[0], "the bare forward pass": times[1]}


def of_checkout(checkout: Path, data: str) -> pd.Series:
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve()), "OMP_NUM_THREADS": "1"}
    with TemporaryDirectory() as work:
        command = [sys.executable, str(HERE), "--measure", str(Path(data, "knee_oa").resolve())]
        done = subprocess.run(command, cwd=work, env=environment, check=True, stdout=subprocess.PIPE, text=True)
    return pd.Series(json.loads(done.stdout.splitlines()[-1]), name="cpu_seconds")


def main(data: str, other: str | None = None) -> None:
    ours = of_checkout(HERE.parents[1], data)
    ours.round(3).to_csv(HERE.with_name("results") / "interfaces.csv", index_label="call")
    print(ours, flush=True)
    if other:
        theirs = of_checkout(Path(other), data)
        print(pd.DataFrame({"this": ours, "other": theirs, "ratio": ours / theirs}).round(3))


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        print(json.dumps(measure(Path(sys.argv[2]))))
    else:
        main(*sys.argv[1:])
