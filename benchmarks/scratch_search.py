"""Search for a network, a recipe and a head that train well from scratch, on validation data alone.

    python benchmarks/scratch_search.py search cifar10.npz OUT.csv SECONDS
    python benchmarks/scratch_search.py screen cifar10.npz benchmarks/results/scratch_screen.csv

Only CIFAR-10's training images are read. Of each class's 500, the first 200 make four training sets of 50, and the
other 300 validate. This is plain PyTorch. `screen` is four runs on a CPU, and is what `strong` was chosen by.

`search` is for a GPU, and HAS NOT BEEN RUN on one. Twelve runs train at once, each as a CUDA graph on its own stream.
Every network gets as many epochs as one core can train in about the same time. Each *wave* of runs gives half its
places to the plain head and half to the dense one. The first waves are drawn at random, later ones by Thompson sampling
from a Gaussian process over the factors, and the last ones repeat each head's most promising setting with new seeds.
"""

import math
import os
import sys
import time
from multiprocessing import Pool
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import TrivialAugmentWide

Setting = dict[str, Any]

# A number is a 3×3 convolution's width, a negative one a 1×1 convolution's, and 0 a pool. Then the epochs.
NETWORKS = {
    "pilot": ([32, 0, 64, 64, 0, 128, 256], 240),
    "narrow": ([32, 0, 64, 64, 0, 128, 128], 290),
    "shallow": ([32, 0, 64, 0, 128, 128, -256], 360),
    "deep": ([32, 0, 64, 64, 0, 128, 128, 128, -256], 270),
    "three_pools": ([32, 0, 64, 64, 0, 128, 128, 0, 256], 340),
    "early": ([32, 32, 0, 64, 64, 0, 128, 128], 300),
}
SHARED = {
    "network": list(NETWORKS),
    "activation": ["relu", "silu"],
    "pool": ["max", "mean"],
    "bs": [32, 64],
    "lr": [0.03, 0.08, 0.2],
    "shrink": [1.5e-4, 4e-4, 1e-3],  # rate × decay, for each 32 images of a batch
    "smoothing": [0.0, 0.2],
    "mixup": [0.0, 0.4],
    "trivial": [False, True],
    "jitter": [0.0, 0.4],
    "zoom": [0.0, 0.25],
}
DENSE = {"grid": [8, 4, 2], "pooled": [0.0, 0.5], "classifier": ["trained", "fixed", "fixed_scaled"]}
NOT_DENSE = {"grid": 1, "pooled": 1.0, "classifier": "trained"}
SCREENED = [("plain", "relu", False), ("dense", "relu", True), ("plain", "silu", True), ("dense", "silu", False)]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WAVE, VARIANTS, CHUNK = 12, 128, 10  # runs at once; stored TrivialAugment draws an image; epochs augmented at once


def trivial_variants(numbered: tuple[int, np.ndarray]) -> np.ndarray:
    number, image = numbered
    torch.random.default_generator.manual_seed(number)
    augment, picture = TrivialAugmentWide(), Image.fromarray(image)
    return np.stack([np.asarray(augment(picture)) for _ in range(VARIANTS)])


class Data:
    def __init__(self, path: str, trivial: bool = True) -> None:
        file = np.load(path)
        x, y = file["x_train"], file["y_train"].astype("int64")
        by_class = np.stack([np.flatnonzero(y == k) for k in range(10)], 1)
        train, valid = by_class[:200].ravel(), by_class[200:].ravel()
        if trivial:
            with Pool(min(14, os.cpu_count())) as pool:
                variants = np.stack(pool.map(trivial_variants, enumerate(x[train])))
            self.variants = torch.from_numpy(variants).to(DEVICE)
        self.x, self.y, self.valid_x, self.valid_y = (
            torch.from_numpy(each).to(DEVICE) for each in (x[train], y[train], x[valid], y[valid])
        )
        self.mean = (self.x / 255).mean((0, 1, 2)).view(3, 1, 1)
        self.std = (self.x / 255).std((0, 1, 2)).view(3, 1, 1)
        self.valid_x = (self.valid_x.permute(0, 3, 1, 2) / 255 - self.mean) / self.std
        self.luma = torch.tensor([0.299, 0.587, 0.114], device=DEVICE).view(3, 1, 1)


def encoder(setting: Setting) -> tuple[nn.Module, int]:
    layers, n_in = [], 3
    for width in NETWORKS[setting["network"]][0]:
        if width == 0:
            layers.append({"max": nn.MaxPool2d, "mean": nn.AvgPool2d}[setting["pool"]](2))
            continue
        kernel = 3 if width > 0 else 1
        conv = nn.Conv2d(n_in, abs(width), kernel, padding=kernel // 2, bias=False)
        n_in = abs(width)
        layers += [conv, nn.BatchNorm2d(n_in), {"relu": nn.ReLU, "silu": nn.SiLU}[setting["activation"]]()]
    return nn.Sequential(*layers), n_in


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda", cache_enabled=False)


def wait_for_device() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


class Run:
    def __init__(self, setting: Setting, seed: int, data: Data) -> None:
        self.setting, self.seed, self.data = setting, seed, data
        self.bs, self.epochs = setting["bs"], round(NETWORKS[setting["network"]][1] * setting["length"])
        self.batches = 500 // self.bs
        self.wd = setting["shrink"] / setting["lr"] * self.bs / 32
        torch.random.default_generator.manual_seed(seed)
        self.random = torch.Generator(DEVICE).manual_seed(seed)
        self.body, width = encoder(setting)
        self.fc = nn.Linear(width, 10).requires_grad_(setting["classifier"] == "trained")
        self.model = nn.ModuleList([self.body, self.fc]).to(DEVICE, memory_format=torch.channels_last)
        self.weights = [p for p in self.model.parameters() if p.requires_grad]
        self.momenta = [torch.zeros_like(p) for p in self.weights]
        self.state = [t for t in self.model.state_dict().values() if t.is_floating_point()]
        self.average, self.averaged = [t.clone() for t in self.state], 0
        self.shares = torch.from_numpy(self.mixup_shares()).float().to(DEVICE)
        self.rates = torch.tensor([self.rate(step) for step in range(self.epochs * self.batches)], device=DEVICE)
        self.steps = torch.zeros(1, dtype=torch.long, device=DEVICE)
        self.x, self.y = self.augmented(0)
        self.graph = None
        if setting["classifier"] == "fixed_scaled":  # α such that the first logits have a spread of one
            with torch.no_grad(), autocast():
                spread = self.fc(self.body(self.x[0].permute(0, 3, 1, 2)).movedim(1, -1)).float().std()
            self.fc.weight.div_(spread)

    def mixup_shares(self) -> np.ndarray:
        shape = (self.epochs + CHUNK) * self.batches, self.bs
        alpha = self.setting["mixup"] or 1
        shares = np.random.default_rng(self.seed).beta(alpha, alpha, shape)
        return np.maximum(shares, 1 - shares)

    def rate(self, step: int) -> float:
        done = step / (self.epochs * self.batches)
        if done < 0.03:
            return self.setting["lr"] * done / 0.03
        return self.setting["lr"] * (1 + math.cos(math.pi * (done - 0.03) / 0.97)) / 2

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.random, device=DEVICE)

    def about_one(self, n: int, by: float) -> Tensor:
        return 1 + by * (2 * self.uniform(n, 1, 1, 1) - 1)

    def augmented(self, epoch: int) -> tuple[Tensor, Tensor]:
        "The batches of the next `CHUNK` epochs, with their soft targets."
        data, setting = self.data, self.setting
        rows = self.uniform(CHUNK, 500).argsort(1)[:, : self.batches * self.bs].flatten() + 500 * (self.seed % 4)
        n = len(rows)
        variant = (self.uniform(n) * VARIANTS).long() % VARIANTS
        x = data.variants[rows, variant] if setting["trivial"] else data.x[rows]
        line = torch.arange(32, device=DEVICE)
        down, across = (self.uniform(2, n, 1) * 9).long() % 9 + line
        across = torch.where(self.uniform(n, 1) < 0.5, across.flip(1), across)
        each = torch.arange(n, device=DEVICE).view(n, 1, 1)
        x = F.pad(x, (0, 0, 4, 4, 4, 4))[each, down[:, :, None], across[:, None, :]].permute(0, 3, 1, 2) / 255
        if setting["zoom"]:
            centres = (line + 0.5) / 16 - 1
            grid = torch.stack(torch.meshgrid(centres, centres, indexing="xy"), -1)
            x = F.grid_sample(x, grid / self.about_one(n, setting["zoom"]), align_corners=False)
        if setting["jitter"]:
            x = x * self.about_one(n, setting["jitter"])
            grey = (x * data.luma).sum(1, keepdim=True)
            x = torch.lerp(grey, x, self.about_one(n, setting["jitter"]))
            x = torch.lerp(grey.mean((2, 3), keepdim=True), x, self.about_one(n, setting["jitter"])).clamp(0, 1)
        x = ((x - data.mean) / data.std).permute(0, 2, 3, 1).reshape(-1, self.bs, 32, 32, 3)
        y = (data.y[rows, None] == torch.arange(10, device=DEVICE)).float().view(-1, self.bs, 10)
        if setting["mixup"]:
            share = self.shares[epoch * self.batches :][: len(x), :, None]
            x = torch.lerp(x.roll(1, 1), x, share[..., None, None])
            y = torch.lerp(y.roll(1, 1), y, share)
        return x.contiguous(), y * (1 - setting["smoothing"]) + setting["smoothing"] / 10

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        with autocast():
            logits = self.fc(self.body(x).movedim(1, -1))
        logits, pooled = logits.float(), self.setting["pooled"]

        def at_grid(side: int) -> Tensor:
            side = min(side, logits.shape[1])
            cells = logits.unflatten(2, (side, -1)).unflatten(1, (side, -1)).mean((2, 4))
            return -(cells.log_softmax(-1).mean((1, 2)) * y).sum() / len(y)

        if pooled in (0, 1):
            return at_grid(self.setting["grid"])
        return pooled * at_grid(1) + (1 - pooled) * at_grid(self.setting["grid"])

    def step(self) -> None:
        "One step of torch's Nesterov SGD, written so that nothing in it depends on the host."
        place = self.steps % len(self.x)
        x, y = self.x.index_select(0, place)[0], self.y.index_select(0, place)[0]
        gradients = torch.autograd.grad(self.loss(x.permute(0, 3, 1, 2), y), self.weights)
        with torch.no_grad():
            moves = torch._foreach_add(list(gradients), self.weights, alpha=self.wd)
            torch._foreach_mul_(self.momenta, 0.9)
            torch._foreach_add_(self.momenta, moves)
            torch._foreach_add_(moves, self.momenta, alpha=0.9)
            torch._foreach_mul_(moves, self.rates.index_select(0, self.steps)[0])
            torch._foreach_sub_(self.weights, moves)
            self.steps += 1

    def capture(self) -> None:
        wait_for_device()
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin()
        self.step()
        self.graph.capture_end()

    def epoch(self, number: int) -> None:
        if number and number % CHUNK == 0:
            x, y = self.augmented(number)
            self.x.copy_(x)
            self.y.copy_(y)
        for batch in range(self.batches):
            if DEVICE.type == "cuda" and (number, batch) == (0, 2):
                self.capture()
            (self.graph.replay if self.graph else self.step)()
        if number >= 0.75 * self.epochs:
            self.averaged += 1
            torch._foreach_lerp_(self.average, self.state, 1 / self.averaged)

    @torch.no_grad()
    def accuracies(self) -> list[float]:
        "As it is, and with flip testing."
        self.model.eval()
        with autocast():
            views = self.data.valid_x, self.data.valid_x.flip(3)
            plain, mirrored = (self.fc(self.body(x).mean((2, 3))).float() for x in views)
        return [100 * (z.argmax(1) == self.data.valid_y).float().mean().item() for z in (plain, plain + mirrored)]

    def result(self) -> Setting:
        scores = self.accuracies()
        torch._foreach_copy_(self.state, self.average)
        scores += self.accuracies()
        names = "accuracy", "flip_test", "averaged", "averaged_flip_test"
        about = {"wd": round(self.wd, 5), "epochs": self.epochs, "seed": self.seed}
        return self.setting | about | dict(zip(names, np.round(scores, 2), strict=True))


def train_wave(jobs: list[tuple[Setting, int]], data: Data, streams: list[Any]) -> list[Setting]:
    runs = []
    wait_for_device()
    for (setting, seed), stream in zip(jobs, streams, strict=False):
        with torch.cuda.stream(stream):
            runs.append(Run(setting, seed, data))
    for number in range(max(run.epochs for run in runs)):
        for run, stream in zip(runs, streams, strict=False):
            if number < run.epochs:
                with torch.cuda.stream(stream):
                    run.epoch(number)
    wait_for_device()
    return [run.result() for run in runs]


def draw(head: str, rng: np.random.Generator, near: Setting | None = None) -> Setting:
    "A random setting, or one that differs from `near` in a few factors."
    factors = SHARED | (DENSE if head == "dense" else {})
    setting = {"head": head, "length": 1.0} | NOT_DENSE
    for name, levels in factors.items():
        setting[name] = near[name] if near and rng.random() < 0.7 else levels[rng.integers(len(levels))]
    return setting


def kernel(some: list[Setting], others: list[Setting]) -> np.ndarray:
    "Settings are alike by how many factors they share: effects of about 1 point, and 0.35 for a pair of factors."
    same = 0
    for name in ("head", *SHARED, *DENSE):
        same = same + (np.array([s[name] for s in some])[:, None] == np.array([s[name] for s in others]))
    return 1.0 * same + 0.35**2 * same * (same - 1) / 2


def posterior(rows: list[Setting], candidates: list[Setting]) -> tuple[np.ndarray, np.ndarray]:
    scores = np.array([row["flip_test"] for row in rows])
    scores = np.maximum(scores, np.median(scores) - 6)  # a failure says little about its neighbours
    cross = kernel(candidates, rows)
    weights = np.linalg.solve(kernel(rows, rows) + np.eye(len(rows)), cross.T).T
    return weights @ (scores - scores.mean()), kernel(candidates, candidates) - weights @ cross.T


def promising(head: str, rows: list[Setting], rng: np.random.Generator, n: int, explore: float) -> list[Setting]:
    best = sorted((row for row in rows if row["head"] == head), key=lambda row: -row["flip_test"])[:8]
    candidates = [draw(head, rng, near=best[i % len(best)]) for i in range(600)]
    mean, covariance = posterior(rows, candidates)
    noise = np.linalg.cholesky(covariance + 1e-4 * np.eye(len(mean))) @ rng.normal(size=(len(mean), n))
    return [candidates[i] for i in (mean[:, None] + explore * noise).argmax(0)]


def next_wave(stage: str, rows: list[Setting], rng: np.random.Generator) -> list[Setting]:
    half, heads = WAVE // 2, ("plain", "dense")
    if stage == "random":
        return [draw(head, rng) for head in heads for _ in range(half)]
    if stage == "guided":
        return [setting for head in heads for setting in promising(head, rows, rng, half, explore=1)]
    plain, dense = (promising(head, rows, rng, 1, explore=0)[0] for head in heads)
    return [each | {"length": length} for each in (plain, dense) for length in (1.0, 1.0, 1.0, 1.0, 0.5, 0.5)]


def main(path: str, out: str, seconds: str) -> None:
    end = time.time() + float(seconds)
    data, rng, rows = Data(path), np.random.default_rng(0), []
    streams = [torch.cuda.Stream() if DEVICE.type == "cuda" else None for _ in range(WAVE)]
    stage, took = "random", 0.0
    while stage != "finalists":
        began = time.time()
        if len(rows) >= 3 * WAVE:
            stage = "guided"
        if end - began < 2 * took:
            stage = "finalists"
        jobs = [(setting, len(rows) + i) for i, setting in enumerate(next_wave(stage, rows, rng))]
        rows += [{"stage": stage} | row for row in train_wave(jobs, data, streams)]
        pd.DataFrame(rows).to_csv(out, index=False)
        torch.cuda.empty_cache()
        took = time.time() - began
        print(stage, f"{took:.1f} s", [float(row["flip_test"]) for row in rows[-WAVE:]], flush=True)


def screen(path: str, out: str) -> None:
    "Four short runs for a CPU, in which each two of head, activation and augmentation meet at each pair of levels."
    data, rows = Data(path, trivial=False), []
    fixed = {"network": "pilot", "pool": "max", "length": 0.35, "bs": 32, "lr": 0.08, "shrink": 5e-4}
    fixed |= {"smoothing": 0.0, "mixup": 0.0, "trivial": False}
    for head, activation, augmented in SCREENED:
        setting = {"head": head, "activation": activation} | fixed | NOT_DENSE
        setting |= {"jitter": 0.4, "zoom": 0.25} if augmented else {"jitter": 0.0, "zoom": 0.0}
        if head == "dense":
            setting |= {"grid": 8, "pooled": 0.0}
        began = time.process_time()
        [row] = train_wave([(setting, 0)], data, [None])
        rows.append(row | {"cpu_seconds": round(time.process_time() - began)})
        pd.DataFrame(rows).to_csv(out, index=False)


if __name__ == "__main__":
    {"search": main, "screen": screen}[sys.argv[1]](*sys.argv[2:])
