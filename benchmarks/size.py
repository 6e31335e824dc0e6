"""Time and peak memory of reading 5,000 and 50,000 images and serving one epoch, kept or streamed.

    python benchmarks/size.py > benchmarks/results/size.csv

The files are generated 128-pixel JPEGs, listed in a table. Each case runs in a new process with one thread. Memory
is the peak resident size, less what it was after the imports. Times are CPU seconds.
"""

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from peak import peak_bytes
from PIL import Image

from outheads import image_dls


def measure(root: Path, n: int, memory: float) -> dict[str, float]:
    torch.set_num_threads(1)
    table, before, start = pd.DataFrame({"id": range(n), "label": np.arange(n) % 10}), peak_bytes(), time.process_time()
    dls = image_dls(table, images=root, memory=memory, progress=False)
    read = time.process_time()
    for _ in dls.train:
        pass
    times = {"read_seconds": read - start, "epoch_seconds": time.process_time() - read}
    return {"images": n, "memory": memory, **times, "peak_gib": (peak_bytes() - before) / 2**30}


if __name__ == "__main__":
    rows, rng = [], np.random.default_rng(0)
    with TemporaryDirectory() as tmp:
        written = 0
        for n in (5_000, 50_000):
            for i in range(written, written := n):
                Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((128, 128)).save(
                    f"{tmp}/{i}.jpg"
                )
            for memory in (2, 0):
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    rows.append(pool.submit(measure, Path(tmp), n, memory).result())
    print(pd.DataFrame(rows).round(2).to_csv(index=False), end="")
