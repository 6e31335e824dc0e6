"""The contract that every head in the table keeps."""

import io
import math
import pickle
import random
from copy import deepcopy
from fractions import Fraction

import pytest
import torch
from helpers import changed, snapshot
from torch.testing import assert_close

from outheads import HEADS, EnsembleHead, SparseHead, make_head

every_head = pytest.mark.parametrize("name", HEADS)
DEVICES = ["cpu", "meta"] + ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()


def sizes(n=20):
    rng = random.Random(0)
    return [(rng.randint(k, 60), k) for k in (rng.randint(2, 12) for _ in range(n))]


@every_head
@pytest.mark.parametrize("rest", [(), (5,), (3, 4), (2, 3, 4)])
def test_acts_on_dimension_one(name, rest):
    for n_in, n_out in sizes(5):
        head, x = make_head(name, n_in, n_out).eval(), torch.randn(3, n_in, *rest)
        rows = head(x.movedim(1, -1).reshape(-1, n_in))
        assert_close(head(x), rows.view(3, *rest, n_out).movedim(-1, 1))
        heads = (n_in // n_out,) if name == "ensemble" else ()
        assert head.train()(x).shape == (3, *heads, n_out, *rest)


@every_head
def test_passes_gradients_and_spares_its_input(name):
    head, x = make_head(name, 12, 3).double().eval(), torch.randn(2, 12, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(head, x)
    before = x.detach().clone()
    head.train()(x).mul_(2).square().sum().backward()
    assert torch.equal(x, before)
    assert all(p.grad.any() for p in head.parameters())


@every_head
def test_all_state_is_in_the_state_dict(name):
    head, other, x, file = (
        make_head(name, 20, 4).eval(),
        make_head(name, 20, 4).eval(),
        torch.randn(3, 20),
        io.BytesIO(),
    )
    torch.save(head.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for twin in (other, deepcopy(head), pickle.loads(pickle.dumps(head))):
        assert torch.equal(twin(x), head(x))


@every_head
def test_refuses_another_heads_checkpoint_before_loading_any_of_it(name):
    head = make_head(name, 20, 4)
    before = snapshot(head)
    others = [make_head(other, 20, 4) for other in HEADS if other != name]
    for option, value in head.options.items():
        other = 2 if option in ("n_heads", "cells") else (value or 1) / 2
        others.append(make_head(f"{name}:{option}={other}", 20, 4))
    for other in others:
        with pytest.raises(RuntimeError, match="The checkpoint is from"):
            head.load_state_dict(other.state_dict(), strict=False)
    assert not changed(head, before)


@every_head
@pytest.mark.parametrize("device", DEVICES)
def test_follows_device_and_dtype(name, device):
    head = make_head(name, 20, 4).to(device, torch.float16)
    for training in (True, False):
        out = head.train(training)(torch.rand(3, 20, device=device, dtype=torch.float16))
        assert (out.device.type, out.dtype) == (device, torch.float16)


@every_head
def test_rejects_wrong_sizes_and_options(name):
    with pytest.raises(ValueError, match=r"takes \(batch, 20"):
        make_head(name, 20, 4)(torch.rand(3, 21))
    with pytest.raises(ValueError, match="n_out must be"):
        make_head(name, 20, 0)
    for option in make_head(name, 20, 4).options:
        for bad in ("-1", "nan", "inf", "many"):
            with pytest.raises(ValueError, match=f"{option} must be"):
                make_head(f"{name}:{option}={bad}", 20, 4)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("sparse:q=1.5", "0 <= q < 1"),
        ("scaled:alpha=0", "0 < alpha"),
        ("ensemble:n_heads=2.5", "whole number"),
        ("sparse:0.9", "as in 'sparse:q=0.99'"),
        ("sparse:q=0.1,q=0.2", "each option once"),
        ("trained:q=1", "Allowed: none"),
        ("linear", "Allowed: trained, scaled"),
    ],
)
def test_bad_specs_say_what_is_allowed(spec, message):
    with pytest.raises(ValueError, match=message):
        make_head(spec, 20, 4)


def test_sparse_zeroes_exactly_the_floor_of_qn_for_each_class():
    for percent in range(100):
        for n_in in (7, 100, 512):
            zeros = SparseHead(n_in, 3, q=percent / 100).weight == 0
            assert zeros.sum(1).tolist() == [math.floor(Fraction(percent, 100) * n_in)] * 3
    assert len((SparseHead(512, 10).weight == 0).unique(dim=0)) == 10


def test_ensemble_heads_are_runs_of_features():
    for n_in, k in sizes():
        head, a = EnsembleHead(n_in, k, alpha=0.5), torch.randn(4, n_in)
        by_hand = torch.stack([0.5 * a[:, h * k : h * k + k] for h in range(n_in // k)], dim=1)
        assert torch.equal(head(a), by_hand)
        assert_close(head.eval()(a), by_hand.mean(1))


@pytest.mark.parametrize("name", ["dropout", "dropconnect", "noise"])
def test_rivals_are_unbiased_in_training(name):
    head, a = make_head(name, 20, 4).requires_grad_(False), torch.rand(1, 20)
    draws = torch.cat([head(a) for _ in range(3000)])
    assert draws.std(0).min() > 0.02
    assert_close(draws.mean(0), head.eval()(a)[0], atol=0.04, rtol=0)
