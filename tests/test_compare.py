"""The protocol: equal tuning on validation data, paired runs, and honest tables."""

from collections import Counter
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import IMAGES, LABELS, changed, folders, quick, snapshot, tiny_net
from PIL import Image
from scipy.stats import ttest_rel
from sklearn.metrics import cohen_kappa_score
from torch import nn
from torchvision.models import resnet18

from outheads import RECIPES, Recipe, Study, image_dls, sweep
from outheads.models.backbone import as_backbone
from outheads.study.plan import Final, Plan
from outheads.study.runs import Job, Run, Status
from outheads.study.search import Search
from outheads.study.trained import TrainedArm
from outheads.study.trainer import Fit, Trainee, train
from outheads.tasks.classification import Classes


def sets_of(n, size=None):
    return [dl.dataset for dl in image_dls((IMAGES[:n], LABELS[:n]), size=size).loaders]


def test_the_table_sums_up_the_runs():
    state = torch.get_rng_state()
    study = quick(heads=["ensemble", "random_block:block=block", "fastai"], seeds=3)
    assert torch.equal(torch.get_rng_state(), state)
    assert study.table["head"].tolist() == ["trained", "ensemble:alpha=1.0", "random_block:block=block", "fastai"]
    scores = study.runs["accuracy"].to_numpy().reshape(4, 3)
    assert len(set(scores[0])) > 1, "seeds must differ"
    np.testing.assert_allclose(study.table[["accuracy", "sd"]].T, [scores.mean(1), scores.std(1, ddof=1)], atol=1e-9)
    rivals = study.table[1:]
    np.testing.assert_allclose(rivals["difference"], (scores[1:] - scores[0]).mean(1), atol=1e-9)
    # It is wider than SciPy's paired t interval over the test images alone, which leaves out the seeds and the rivals.
    labels = study.results.manifest.test[0].labels
    right = np.reshape(
        [study.results.store.y_score(job).argmax(1) == labels for job in study.results.finals.values()], (4, 3, -1)
    )
    by_images = np.array(
        [np.ptp(ttest_rel(each, right[0].mean(0)).confidence_interval()) for each in right[1:].mean(1)]
    )
    widths = rivals["high"] - rivals["low"]
    assert (by_images < widths).all() and (widths < 4 * by_images).all()
    assert set(rivals["outcome"]) == {"no verdict"} and "nothing was tuned" in study.verdict


def test_one_seed_or_one_trial_gives_no_verdict():
    assert "nothing was tuned" in quick(trials=1).verdict
    study = quick(seeds=1, trials=1)
    assert "one seed" in study.verdict and study.table["low"].isna().all()


def test_runs_are_paired():
    study = quick(heads=["scaled:alpha=1", "dropout:p=0"], trials=2)  # two more spellings of the plain head
    assert set(study.runs.groupby(["setting", "seed"])["log_loss"].nunique()) == {1}
    assert study.verdict.count("makes no significant difference: +0.0") == 2


def test_a_clear_difference_is_called():
    def blind(n_in, n_out):
        return nn.Sequential(nn.Linear(n_in, 1), nn.Threshold(1e9, 0), nn.Linear(1, n_out))

    study = quick(heads=[blind], epochs=12, seeds=5, trials=2, recipe="digits")
    assert "blind is worse" in study.verdict
    assert "blind is better" in quick(heads=[blind], epochs=1, trials=2, metric="parameters").verdict


def test_every_head_gets_the_same_budget_and_the_best_trial_wins():
    study = quick(heads=["ensemble", "dropout:p=0.1"], trials=6, seeds=1, metric="log_loss")
    first = study.trials.query("rung == 0")
    assert len({tuple(map(tuple, rows[["lr", "wd", "epochs"]].to_numpy())) for _, rows in first.groupby("head")}) == 1
    assert first.groupby("head", sort=False)["spec"].nunique().tolist() == [1, 3, 1]
    for head, rows in study.trials.groupby("head"):
        short, long = rows.query("rung == 0"), rows.query("rung == 1")
        assert set(long["trial"]) == {
            *short.nsmallest(2, "valid_log_loss")["trial"],
            *short.nsmallest(1, "lr")["trial"],
        }
        assert set(long["epochs"]) == {3}
        best, tuned = long.loc[long["valid_log_loss"].idxmin()], study.runs[study.runs["head"] == head].iloc[-1]
        assert best["chosen"] and best[["spec", "lr", "wd"]].tolist() == tuned[["spec", "lr", "wd"]].tolist()


def test_scrambled_test_labels_change_no_choice():
    labels = LABELS[300:500]
    right, wrong = (
        quick(trials=4, epochs=6, test=(IMAGES[300:500], y)) for y in (labels, np.random.permutation(labels))
    )
    assert right.trials.equals(wrong.trials)
    assert right.runs.filter(like="valid_").equals(wrong.runs.filter(like="valid_"))
    assert not changed(right.learner().model, snapshot(wrong.learner().model))
    assert right.runs["accuracy"].mean() > wrong.runs["accuracy"].mean() + 0.1


def test_the_order_in_which_runs_finish_does_not_matter():
    heads, outcomes = ("trained", "ensemble:alpha=1.0"), []
    arms = tuple(TrainedArm(name=head, head=head, arch="", label="", framing={}, recipe=Recipe()) for head in heads)
    plan = Plan(
        arms,
        Search.default(12, Recipe()).including({head: head for head in heads}),
        Classes.metric("accuracy"),
        seeds=2,
        folds=2,
    )
    for seed in range(3):
        rng, results = np.random.default_rng(seed), {}
        while jobs := plan.ready(results):
            job = jobs[rng.integers(len(jobs))]
            results[job.key] = Run(job, Status.OK, valid={"accuracy": int(job.key, 16) % 3})  # many ties
        outcomes.append((set(results), plan.finals(results)))
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_grouped_folds_tune_inside_each_fold_and_test_every_image_once():
    source = (IMAGES[:300], LABELS[:300], np.arange(300) // 5)
    study = quick(source, folds=3, trials=2, per_class=None, epochs=2, seeds=1, metric="kappa", heads=["trained"])
    assert study.trials.query("chosen")["fold"].tolist() == [0, 1, 2]
    assert sorted(name for fold in study.results.manifest.test for name in fold.ids) == sorted(
        f"images[{i}]" for i in range(300)
    )
    for sets in study.arms[0].folds:
        patients = [{int(name[7:-1]) // 5 for name in ds.ids} for ds in sets]
        assert sum(map(len, patients)) == len(set.union(*patients)) == 60
    guesses = np.concatenate(
        [study.results.store.y_score(study.results.finals[Final("trained", "tuned", 0, k)]).argmax(1) for k in range(3)]
    )
    labels = np.concatenate([fold.labels for fold in study.results.manifest.test])
    assert study.table["kappa"].iloc[-1] == pytest.approx(cohen_kappa_score(labels, guesses, weights="quadratic"))


@pytest.mark.parametrize("recipe", ["sgd", "cub200"])
def test_each_image_is_decoded_once_and_kept_once_for_all_folds_and_heads(recipe, monkeypatch):
    opened, open_image = Counter(), Image.open
    monkeypatch.setattr(Image, "open", lambda path: opened.update([path]) or open_image(path))
    root, options = folders("data", ["a", "b"], n=15), {"size": 7, "per_class": None, "seeds": 1, "epochs": 1}
    just_enough = 30 * 3 * 2 * 8 * 8 / 2**30  # whole and framed; three folds with a copy each would need more
    study = quick(root, folds=3, recipe=recipe, memory=just_enough, groups=False, **options)
    assert len(opened) == 30 and set(opened.values()) == {1}
    assert set(study.runs["status"]) == {"ok"} and "streamed" not in study.description


def test_training_images_have_first_call_on_the_memory():
    dls = image_dls(folders("data", ["a", "b"], n=20), per_class=4, memory=10 * 3 * 8 * 8 / 2**30)
    assert [sum(not callable(row) for row in dl.dataset.rows) for dl in dls.loaders] == [8, 2]


def test_no_fit_is_given_test_labels():
    sets, arm = [*sets_of(100), sets_of(150)[1]], Trainee(as_backbone("small"), "trained")
    trial, final = (Fit.of(Job("trained", 0.1, 0, 1, final=each), arm, sets, Recipe()) for each in (False, True))
    assert len(trial.sets) == 2 and final.sets[2].targets is None
    assert {(case.label, case.truth) for case in final.sets[2].cases} == {(None, None)}


def test_leaks_into_the_test_set_are_refused():
    source = (IMAGES[:300], LABELS[:300], np.arange(300) // 5)
    with pytest.raises(ValueError, match="Group '0' is in both train and test"):
        quick(source, test=(IMAGES[300:320], LABELS[300:320], np.zeros(20, int)))
    np.savez("data.npz", x=IMAGES[:300], y=LABELS[:300])
    with pytest.raises(ValueError, match="test holds training or validation images"):
        quick("data.npz", test="data.npz")
    with pytest.warns(UserWarning, match=r"10 training image\(s\) are copies"):
        quick(test=(IMAGES[290:320], LABELS[290:320]), per_class=None, seeds=1, epochs=1)


@pytest.mark.parametrize("arch", ["resnet18", resnet18(num_classes=10)], ids=["name", "module"])
def test_the_fastai_baseline_has_the_same_body(arch):
    arms = [Trainee(as_backbone(arch, pretrained=False), head) for head in ("trained", "fastai")]
    plain, stock = (arm.learner(sets_of(100), Recipe(), 0).model for arm in arms)
    assert torch.equal(plain.conv1.weight, stock.conv1.weight) and stock.fc[2].in_features == 1024


@pytest.mark.report
def test_runs_without_a_score_are_reported_and_the_rest_go_on():
    class Fragile(nn.Linear):
        def forward(self, x):
            if self.training and torch.is_grad_enabled():
                raise RuntimeError("<out of memory>")
            return super().forward(x)

    study = quick(heads=[Fragile], trials=2, out="study")
    assert study.table["unscored"].tolist() == [0, 0, 2, 2]
    assert "Fragile, untuned, seed 1, fold 0: failed. RuntimeError: <out of memory>" in str(study)
    assert "2 tuning fit(s) failed, so it is not tuned yet" in str(study)
    assert "Fragile: no verdict" in study.verdict
    assert "&lt;out of memory&gt;" in Path("study/report.html").read_text(encoding="utf-8")
    study = quick(recipe=Recipe(lr=1e30), out="wild")
    assert "0 of 2 runs" in str(study) and "diverged" in str(Study.open("wild"))


def test_a_pretrained_run_is_fastais_fine_tune():
    sets, recipe = sets_of(200), replace(RECIPES["finetune"], epochs=2)
    arm = Trainee(as_backbone(tiny_net(), pretrained=True), "sparse:q=0.9", warm_start=True)
    learn = arm.learner(sets, recipe, 0)
    learn.fine_tune(2)
    stored, _ = train(Fit.of(Job(arm.name, recipe.lr, recipe.wd, 2), arm, sets, recipe, keep_model=True)).model
    assert not changed(learn.model, {name: each for name, each in stored.items() if not name.startswith("familiar.")})


@pytest.mark.parametrize("over", [{"n_heads": [1, 2]}, {"per_class": [4, 8]}, {"lr": [0.01, 0.1], "wd": [0, 0.1]}])
def test_sweeps(over):
    options = {"arch": tiny_net, "epochs": 1, "seeds": 1, "n_jobs": 1, "progress": False}
    result = sweep((IMAGES[:200], LABELS[:200]), over=over, heads=["ensemble"], **options)
    assert result.runs["log_loss"].nunique() == len(result.table) == 2 ** len(over)
    assert result.plot().axes[0].get_xlabel() == next(iter(over))


@pytest.mark.parametrize("recipe", ["sgd", "adam"])
def test_a_studys_faster_learner_takes_the_steps_of_torch_optim(recipe):
    learn = Trainee(as_backbone("small"), "trained").learner(sets_of(100, size=16), RECIPES[recipe], 0)
    plain = deepcopy(learn.model).to(memory_format=torch.contiguous_format)
    kind = partial(torch.optim.SGD, momentum=0.9, nesterov=True) if recipe == "sgd" else torch.optim.Adam
    oracle, (x, y) = kind(plain.parameters(), lr=learn.lr), learn.dls.one_batch()
    learn.create_opt()
    assert learn.opt.param_groups[0]["fused"]
    for _ in range(3):
        learn.loss_func(learn.model(x), y).backward()
        for ours, theirs in zip(learn.model.parameters(), plain.parameters(), strict=True):
            theirs.grad = ours.grad.contiguous().clone()
        for opt in (oracle, learn.opt):
            opt.step()
            opt.zero_grad()
    torch.testing.assert_close(list(learn.model.parameters()), list(plain.parameters()))
