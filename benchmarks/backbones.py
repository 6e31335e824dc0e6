"""Sweep every torchvision and timm classification family through swap, forward and backward.

    python benchmarks/backbones.py [FAMILY ...] > benchmarks/results/backbones.csv

Each family is represented by one of its smaller models, untrained. A model works if
- a trained head with the original weights gives the original outputs, and
- with a random and an ensemble head, shapes are right, gradients are finite and reach every parameter.
A refusal must be a ValueError that leaves the model as it was. Anything else is wrong, and fails the script.
"""

import csv
import re
import resource
import sys
import warnings
from collections import Counter
from collections.abc import Iterator

import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from outheads import EnsembleLoss, get_head, swap_head
from outheads.models.backbone import create_model
from outheads.models.outputs import is_head
from outheads.models.probe import example_inputs

# Patterns in model names, from the smallest to the largest.
SIZES = "atto femto pico nano xxs tiny _ti _xs _t$ _t_ b0 _m0 18 11 121 _002 x0_5 0_5 small _s$ _s_ 26 50 base _b"


def size_rank(name: str) -> int:
    return next((i for i, word in enumerate(SIZES.split()) if re.search(word, name)), 99)


def families() -> Iterator[tuple[str, str, str]]:
    by_module: dict[str, list[str]] = {}
    for name in torchvision.models.list_models(module=torchvision.models):
        by_module.setdefault(torchvision.models.get_model_builder(name).__module__.split(".")[-1], []).append(name)
    for family, names in by_module.items():
        yield "torchvision", family, min(names, key=lambda name: ("mf" not in name, size_rank(name)))
    for family in timm.list_modules():
        if names := timm.list_models(module=family, exclude_filters="test_*"):
            yield "timm", family, "timm/" + min(names, key=size_rank)


def without_gradient(model: nn.Module) -> set[nn.Parameter]:
    return {p for p in model.parameters() if p.requires_grad and (p.grad is None or not p.grad.isfinite().all())}


def check(model: nn.Module, x: Tensor) -> None:
    with torch.no_grad():
        expected, originals = model.eval()(x), dict(model.named_modules())
        swap_head(model, "trained", example=x)
        if not isinstance(model, torchvision.models.SqueezeNet):  # it now pools before it classifies
            for name, head in [(name, m) for name, m in model.named_modules() if is_head(m)]:
                head.weight.copy_(originals[name].weight.flatten(1))
                head.bias.copy_(0 if originals[name].bias is None else originals[name].bias)
            torch.testing.assert_close(model(x), expected, atol=1e-4, rtol=1e-3)
    for spec, loss in [("random", F.cross_entropy), ("ensemble", EnsembleLoss(F.cross_entropy))]:
        swap_head(model, spec, 5, example=x).train().zero_grad()
        loss(out := model(x), torch.tensor([0, 4])).backward()
        assert out.shape == ((2, get_head(model).n_heads, 5) if spec == "ensemble" else (2, 5)), out.shape
        missing = without_gradient(model)
        assert not missing, f"no gradient: {[name for name, p in model.named_parameters() if p in missing][:3]}"


def too_large(name: str) -> bool:
    """Whether a backward pass would cost more than that of 200 million parameters at 224 pixels."""
    if not name.startswith("timm/"):
        return False
    model = timm.create_model(name.removeprefix("timm/"), device="meta")
    side = model.pretrained_cfg["input_size"][-1] if model.pretrained_cfg.get("fixed_input_size") else 224
    return sum(p.numel() for p in model.parameters()) * (side / 224) ** 2 > 200e6


def outcome(name: str) -> tuple[str, str]:
    if too_large(name):
        return "not run", "even the family's smallest model is too large for this sweep"
    torch.manual_seed(0)
    model = create_model(name)
    if getattr(model, "num_classes", None) == 0:  # a feature extractor has no outputs to compare with
        model.reset_classifier(10)
    inputs = example_inputs(model)
    if inputs is None:
        return "wrong", "no input size was found"
    try:
        check(model, inputs[0])
    except ValueError as error:
        modules = list(model.modules())
        try:
            swap_head(model, "ensemble", 5, example=inputs)
        except ValueError:
            if modules == list(model.modules()):
                return "refused", str(error)
        return "wrong", str(error)
    except Exception as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            return "not run", "it needs more memory than this sweep allows"
        return "wrong", f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return "works", ""


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (9 * 2**30, 9 * 2**30))
    counts: Counter[tuple[str, str]] = Counter()
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["library", "family", "model", "outcome", "reason"])
    for library, family, name in families():
        if sys.argv[1:] and family not in sys.argv[1:]:
            continue
        result, reason = outcome(name)
        counts[library, result] += 1
        table.writerow([library, family, name, result, reason])
        sys.stdout.flush()
    print(dict(counts), file=sys.stderr)
    sys.exit(any(result == "wrong" for _, result in counts))
