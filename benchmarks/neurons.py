"""Time `Neurons` beside Captum, and at ImageNet's shape.

    python benchmarks/neurons.py > benchmarks/results/neurons.csv

The first case is the instance-based dependency and the importance of every neuron for every class, on "small" with
100 classes and 64 images of 32 pixels. Captum gets them from a layer attribution for each class and a layer ablation,
through the network. The second is both curves on generated features. Times are CPU seconds, with one thread.
"""

import time

import pandas as pd
import torch
from captum.attr import LayerFeatureAblation, LayerGradientXActivation
from peak import peak_bytes

from outheads import Neurons, make_head, swap_head


def against_captum() -> dict[str, object]:
    model, x, y = swap_head("small", "trained", 100).eval(), torch.randn(64, 3, 32, 32), torch.randint(100, (64,))

    def probabilities(x: torch.Tensor) -> torch.Tensor:
        return model(x).softmax(1)

    Neurons(model, [(x, y)])  # so that neither side pays for torch's first call
    start = time.process_time()
    neurons = Neurons(model, [(x, y)])
    ours, by_class = neurons.instance_dependency(), neurons.class_importance
    middle = time.process_time()
    attribution, predicted = LayerGradientXActivation(probabilities, model.flatten), model(x).argmax(1)
    importance = torch.stack([attribution.attribute(x, target=k).detach() for k in range(100)])
    drops = LayerFeatureAblation(probabilities, model.flatten).attribute(x, target=predicted)
    theirs = drops.gather(1, importance[predicted, range(64)].argmax(1, keepdim=True)).mean().item()
    end = time.process_time()
    assert abs(ours - theirs) < 1e-5 and torch.allclose(by_class, importance.sum(1), atol=1e-5)
    return {"case": "against Captum", "our_seconds": middle - start, "captum_seconds": end - middle}


def at_imagenets_shape() -> dict[str, object]:
    a, y = torch.empty(50_000, 2048).normal_().relu_(), torch.randint(1000, (50_000,))
    before, start = peak_bytes(), time.process_time()
    neurons = Neurons.from_features(make_head("trained", 2048, 1000), a, y)
    points = len(neurons.dependency()) + len(neurons.expressivity())
    case = f"50,000 × 2,048 features, 1,000 classes, {points} points"
    return {"case": case, "our_seconds": time.process_time() - start, "extra_gb": (peak_bytes() - before) / 1e9}


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    large = at_imagenets_shape()  # first, while the peak memory is still the features' own
    print(pd.DataFrame([against_captum(), large]).round(3).to_csv(index=False), end="")
