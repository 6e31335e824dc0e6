"""Models outside fastai and outside this package: folding, export, compilation and DDP."""

import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from helpers import changed, run_python, snapshot, tiny_net
from torch.testing import assert_close

from outheads import HEADS, EnsembleLoss, fold, head_learner, swap_head

X = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
CASES = {name: (tiny_net, name, {}) for name in HEADS} | {
    "widened": (tiny_net, "ensemble:n_heads=7", {}),
    "signed": (tiny_net, "ensemble:n_heads=7", {"signed": True}),
    "flattened": ("squeezenet1_1", "ensemble", {}),
    "convolution": ("dla46_c", "ensemble", {}),
    "random_block": ("small", "random_block", {}),
    "scaled_network": ("small", "scaled_network", {}),
}


def built(name):
    arch, spec, kwargs = CASES[name]
    model = swap_head(arch, spec, 10, **kwargs)
    model(X)  # moves the running statistics
    return model.eval()


@pytest.mark.slow
def test_folded_models_load_where_outheads_is_missing(dls):
    models = [built(name) for name in CASES] + [
        head_learner(dls, tiny_net(), "random", warm_start=True).model.cpu().eval()
    ]
    before = [snapshot(model) for model in models]
    torch.save(([fold(model) for model in models], X), "folded.pt")
    assert not any(map(changed, models, before))
    assert b"outheads" not in Path("folded.pt").read_bytes()
    run_python("""
import sys, torch
sys.modules["outheads"] = None
models, x = torch.load("folded.pt", weights_only=False)
torch.save([model(x) for model in models], "out.pt")
""")
    assert_close(torch.load("out.pt"), [model(X) for model in models])


@pytest.mark.parametrize("name", ["sparse", "signed", "cosine", "random_block", "scaled_network"])
def test_folded_models_pass_export_and_onnx(name):
    model = built(name)
    program = torch.export.export(fold(model), (X,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    other = torch.randn(5, 3, 32, 32)
    assert_close(program.module()(other), model(other))
    torch.onnx.export(program, f="model.onnx", dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession("model.onnx")
    [out] = session.run(None, {session.get_inputs()[0].name: other.numpy()})
    assert_close(torch.tensor(out), model(other), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in CASES if name != "convolution"])
def test_unfolded_models_compile_and_copy(name):
    torch.compiler.reset()
    model, y, results = built(name).train(), torch.tensor([0, 1, 2]), []
    twin = deepcopy(model)
    for runner in (model, torch.compile(twin, backend="aot_eager" if name == "signed" else "eager", fullgraph=True)):
        torch.manual_seed(0)
        out = runner(X)
        (EnsembleLoss(F.cross_entropy) if out.ndim == 3 else F.cross_entropy)(out, y).backward()
        results.append((out, [p.grad for p in runner.parameters()]))
    assert_close(*results)
    assert_close(twin.eval()(X), model.eval()(X))


@pytest.mark.slow
def test_ddp_ranks_seeded_differently_end_with_the_same_weights(tmp_path):
    worker = Path(__file__).with_name("ddp_worker.py")
    ranks = [subprocess.Popen([sys.executable, worker, str(rank), tmp_path]) for rank in (0, 1)]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    (start0, end0), (start1, end1) = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert_close(end0, end1, atol=0, rtol=0)
    for spec in ("random", "sparse", "etf", "random_block"):
        assert not torch.equal(start0[spec]["fc.weight"], start1[spec]["fc.weight"])
        assert torch.equal(end1[spec]["fc.weight"], start0[spec]["fc.weight"])
    assert all(not torch.equal(start0[spec]["conv1.weight"], end0[spec]["conv1.weight"]) for spec in end0)
