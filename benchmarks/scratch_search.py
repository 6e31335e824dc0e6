"""Train one setting from scratch and add its validation accuracy to a table. Plain PyTorch, on one core.

    python benchmarks/scratch_search.py cifar10.npz OUT.csv [head=plain epochs=50 ...]

Only CIFAR-10's training images are read. Of each class's 500, the first 200 make four training sets of 50 (`draw`), and
the other 300 validate. A row of results/scratch_search.csv holds all the arguments that repeat its run.
"""

import math
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.fft import dct
from torch import Tensor, nn
from torchvision.transforms import TrivialAugmentWide


@dataclass
class Setting:
    stage: str = "own"
    network: str = "32 pool 64 64 pool 128 256"  # widths of 3×3 convolutions; 256x1 is a 1×1 convolution
    stem: str = "learned"  # or "cosine": fixed cosine filters, standardised, then a 1×1 convolution
    window: int = 3  # the side of the cosine filters
    eps: float = 1e-5  # added to their variances
    edges: str = "zeros"  # or "replicate": what they see beyond the image
    pool: str = "max"  # or "mean", or "blur": a maximum, blurred before it is subsampled
    activation: str = "ReLU"
    init: str = "random"  # or "identity": each convolution starts by passing its input on
    head: str = "dense"
    grid: int = 0  # the side of the map that a dense head sees; 0 for the whole map
    pooled: float = 0.0  # the pooled loss's share of a dense head's loss
    classifier: str = "trained"  # or "fixed", or "fixed_scaled" to give the first logits a spread of one
    alpha: float = 1.0  # multiplies the logits
    dropout: float = 0.0
    epochs: int = 100
    bs: int = 32
    lr: float = 0.05
    wd: float = 0.005
    momentum: float = 0.9
    decayed: str = "all"  # or "weights": not BatchNorm's parameters, nor biases
    shift: int = 4
    fill: str = "constant"  # or "reflect": what a shift brings into the image, in place of black
    smoothing: float = 0.0
    mixup: float = 0.0
    trivial: float = 0.0  # the share of images that TrivialAugment changes
    jitter: float = 0.0
    zoom: float = 0.0
    per_class: int = 50
    draw: int = 0
    seed: int = 0


class Data:
    def __init__(self, path: str, per_class: int, draw: int) -> None:
        file = np.load(path)
        x, y = torch.from_numpy(file["x_train"]), torch.from_numpy(file["y_train"]).long()
        by_class = torch.stack([torch.where(y == k)[0] for k in range(10)], 1)
        train, valid = by_class[:200].split(per_class)[draw].flatten(), by_class[200:].flatten()
        self.x, self.y, self.valid_y = x[train], y[train], y[valid]
        self.mean = (self.x / 255).mean((0, 1, 2)).view(3, 1, 1)
        self.std = (self.x / 255).std((0, 1, 2)).view(3, 1, 1)
        self.valid_x = self.standardised(x[valid].permute(0, 3, 1, 2) / 255)

    def standardised(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


def waves(n: int) -> Tensor:
    return torch.from_numpy(dct(np.eye(n), norm="ortho", axis=0)).float()


def cosine_stem(setting: Setting) -> list[nn.Module]:
    side = setting.window
    filters = torch.einsum("ac,bh,dw->abdchw", waves(3), waves(side), waves(side)).flatten(0, 2)
    conv = nn.Conv2d(3, len(filters), side, padding="same", padding_mode=setting.edges, bias=False)
    conv.weight = nn.Parameter(filters, requires_grad=False)
    return [conv, nn.BatchNorm2d(len(filters), setting.eps, affine=False)]


def pool(kind: str) -> list[nn.Module]:
    if kind == "blur":
        return [nn.MaxPool2d(2, stride=1), nn.AvgPool2d(3, stride=2, padding=1, count_include_pad=False)]
    return [{"max": nn.MaxPool2d, "mean": nn.AvgPool2d}[kind](2)]


def encoder(setting: Setting) -> tuple[nn.Module, int]:
    words, layers, n_in = setting.network.split(), [], 3
    if setting.stem == "cosine":
        words[0], layers, n_in = words[0] + "x1", cosine_stem(setting), 3 * setting.window**2
    for place, word in enumerate(words):
        if word == "pool":
            layers += pool(setting.pool)
            continue
        width, side = int(word.removesuffix("x1")), 1 if word.endswith("x1") else 3
        conv = nn.Conv2d(n_in, width, side, padding=side // 2, bias=False)
        if setting.init == "identity" and place:
            nn.init.dirac_(conv.weight[:n_in])
        layers += [conv, nn.BatchNorm2d(width), getattr(nn, setting.activation)()]
        n_in = width
    return nn.Sequential(*layers), n_in


class Network(nn.Module):
    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.body, width = encoder(setting)
        self.drop, self.alpha = nn.Dropout(setting.dropout), setting.alpha
        self.fc = nn.Linear(width, 10).requires_grad_(setting.classifier == "trained")

    def forward(self, x: Tensor) -> Tensor:
        "Logits at each place: batch × class × height × width."
        return self.alpha * self.fc(self.drop(self.body(x).movedim(1, -1))).movedim(-1, 1)


def shifted_and_mirrored(x: Tensor, setting: Setting) -> Tensor:
    n, line = len(x), torch.arange(32)
    down, across = torch.randint(2 * setting.shift + 1, (2, n, 1)) + line
    across = torch.where(torch.rand(n, 1) < 0.5, across.flip(1), across)
    padded = F.pad(x, [setting.shift] * 4, setting.fill).permute(0, 2, 3, 1)
    return padded[torch.arange(n).view(n, 1, 1), down[:, :, None], across[:, None, :]].permute(0, 3, 1, 2)


def about_one(x: Tensor, by: float) -> Tensor:
    return 1 + by * (2 * torch.rand(len(x), 1, 1, 1) - 1)


def zoomed(x: Tensor, by: float) -> Tensor:
    centres = (torch.arange(32) + 0.5) / 16 - 1
    grid = torch.stack(torch.meshgrid(centres, centres, indexing="xy"), -1)
    return F.grid_sample(x, grid / about_one(x, by), align_corners=False)


def jittered(x: Tensor, by: float) -> Tensor:
    x = x * about_one(x, by)
    grey = (x * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)
    x = torch.lerp(grey, x, about_one(x, by))
    return torch.lerp(grey.mean((2, 3), keepdim=True), x, about_one(x, by)).clamp(0, 1)


def batch(data: Data, rows: Tensor, setting: Setting) -> tuple[Tensor, Tensor]:
    "Augmented images and their soft targets."
    x, y = data.x[rows], F.one_hot(data.y[rows], 10).float()
    for i in torch.where(torch.rand(len(x)) < setting.trivial)[0]:
        x[i] = torch.tensor(np.asarray(TrivialAugmentWide()(Image.fromarray(x[i].numpy()))))
    x = shifted_and_mirrored(x.permute(0, 3, 1, 2) / 255, setting)
    if setting.zoom:
        x = zoomed(x, setting.zoom)
    if setting.jitter:
        x = jittered(x, setting.jitter)
    if setting.mixup:
        share = torch.distributions.Beta(setting.mixup, setting.mixup).sample((len(x), 1))
        x, y = torch.lerp(x.roll(1, 0), x, share[..., None, None]), torch.lerp(y.roll(1, 0), y, share)
    return data.standardised(x), y * (1 - setting.smoothing) + setting.smoothing / 10


def loss(logits: Tensor, y: Tensor, setting: Setting) -> Tensor:
    pooled = F.cross_entropy(logits.mean((2, 3)), y)
    if setting.head == "plain":
        return pooled
    cells = F.adaptive_avg_pool2d(logits, setting.grid) if setting.grid else logits
    dense = -(cells.log_softmax(1).mean((2, 3)) * y).sum(1).mean()
    return torch.lerp(dense, pooled, setting.pooled)


def optimiser(model: nn.Module, setting: Setting) -> torch.optim.SGD:
    trained = [p for p in model.parameters() if p.requires_grad]
    vectors = {"params": [p for p in trained if p.ndim == 1], "weight_decay": setting.wd * (setting.decayed == "all")}
    weights = {"params": [p for p in trained if p.ndim > 1], "weight_decay": setting.wd}
    return torch.optim.SGD([vectors, weights], setting.lr, setting.momentum, nesterov=setting.momentum > 0, fused=True)


def warm_then_cosine(done: float) -> float:
    return done / 0.03 if done < 0.03 else (1 + math.cos(math.pi * (done - 0.03) / 0.97)) / 2


def train(data: Data, setting: Setting) -> tuple[nn.Module, nn.Module]:
    "The last weights, and the average of the last quarter of the epochs."
    torch.manual_seed(setting.seed)
    model = Network(setting).to(memory_format=torch.channels_last)
    if setting.classifier == "fixed_scaled":
        model.alpha *= setting.alpha / model(batch(data, torch.arange(100), setting)[0]).std().item()
    average = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
    sgd, batches = optimiser(model, setting), len(data.y) // setting.bs
    schedule = torch.optim.lr_scheduler.LambdaLR(sgd, lambda step: warm_then_cosine(step / setting.epochs / batches))
    for epoch in range(setting.epochs):
        for rows in torch.randperm(len(data.y)).split(setting.bs)[:batches]:
            x, y = batch(data, rows, setting)
            loss(model(x), y, setting).backward()
            sgd.step()
            sgd.zero_grad()
            schedule.step()
        if epoch >= 0.75 * setting.epochs:
            average.update_parameters(model)
    return model.eval(), average.eval()


@torch.no_grad()
def accuracies(model: nn.Module, average: nn.Module, data: Data) -> dict[str, float]:
    def logits(network: nn.Module, x: Tensor) -> Tensor:
        return torch.cat([network(part).mean((2, 3)) for part in x.split(50)])

    once = logits(model, data.valid_x)
    each = {
        "accuracy": once,
        "flip_test": once + logits(model, data.valid_x.flip(3)),
        "averaged": logits(average, data.valid_x),
    }
    return {name: round(100 * (z.argmax(1) == data.valid_y).float().mean().item(), 2) for name, z in each.items()}


def main(path: str, out: str, *changes: str) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    given = dict(each.split("=") for each in changes)
    setting = Setting(**{name: type(getattr(Setting, name))(value) for name, value in given.items()})
    data, began = Data(path, setting.per_class, setting.draw), time.process_time()
    scores = accuracies(*train(data, setting), data)
    row = asdict(setting) | scores | {"cpu_seconds": round(time.process_time() - began)}
    pd.DataFrame([row]).to_csv(out, mode="a", header=not Path(out).exists(), index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
