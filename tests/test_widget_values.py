"""What the widgets show, without a browser. tests/end_to_end has them in one."""

import base64
import html
import io
import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import CategoryBlock, RegressionBlock
from fastai.learner import Learner
from helpers import IMAGES, LABELS, block_dls, folders, quick, tiny_net
from PIL import Image
from sklearn.metrics import confusion_matrix
from test_choose import chosen, write_table

import outheads as oh
from outheads.evaluation.scored import Scored, questions
from outheads.study import pool
from outheads.tasks.classification import Classes
from outheads.tasks.multilabel import MultiLabel
from outheads.utils.notices import progress_bar
from outheads.widgets import ablation, inspector, outcomes
from outheads.widgets.parts import still

pytestmark = pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained")
NAMES = ["<b>golden retriever", "labrador_retriever_yellow", "$5 and $6 German shepherd"]
COLOURED = IMAGES[:16, :, :, None].repeat(3, -1)


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of a widget's time."""
    for module in (ablation, inspector, outcomes):
        monkeypatch.setattr(module, "draw", lambda image, figure: None)
    monkeypatch.setattr(inspector, "plot_maps", lambda *args, **kwargs: None)


def words(widget):
    return " ".join(html.unescape(re.sub(r"(?s)<style>.*?</style>|<[^>]*>", " ", still(widget))).split())


def dogs():
    """An ensemble of 13 heads, of which the first 8 only ever have zeros."""
    dls = oh.image_dls(folders("dogs", NAMES), progress=False)
    learn = oh.head_learner(dls, tiny_net(n_out=3), "ensemble", pretrained=False)
    with torch.no_grad():
        learn.model.block[1].bias[:24] = -100
    return learn


def votes_by_hand(learn):
    """For each validation image, each head's class, or None."""
    [(x, y)] = learn.dls.valid
    features = learn.model.eval()[:-1](x.as_subclass(torch.Tensor)).tolist()
    heads = [[row[i : i + 3] for i in range(0, 39, 3)] for row in features]
    return [[each.index(max(each)) if each.count(max(each)) == 1 else None for each in row] for row in heads], y


def test_a_tie_is_no_vote():
    learn = dogs()
    (said, labels), votes = votes_by_hand(learn), oh.Votes(learn)
    heads = list(zip(*said, strict=True))
    assert votes.turnout.tolist() == [np.mean([vote is not None for vote in head]) for head in heads]
    assert votes.accuracy.tolist() == [np.mean(np.array(head) == labels.numpy()) for head in heads]
    assert not votes.accuracy[:8].any() and not votes.agreement[:8].any(axis=None) and votes.turnout.any()
    cast = [[vote for vote in row if vote is not None] for row in said]
    dissent = [np.mean(np.array(row) != int(k)) for row, k in zip(cast, learn.get_preds()[0].argmax(1), strict=True)]
    np.testing.assert_allclose(votes.images["dissent"], dissent)


def test_the_inspector_counts_only_votes_and_names_the_image(undrawn):
    learn = dogs()
    said, panel = votes_by_hand(learn)[0], oh.ensemble_inspector(learn)
    for i, (name, row) in enumerate(zip(learn.dls.valid_ds.ids, said, strict=True)):
        panel.children[0].children[0].value = i
        shown, votes = words(panel), Counter(learn.dls.vocab[k] for k in row if k is not None)
        assert f"{name} Label: {Path(name).parent.name}. Predicted: {learn.predict(name)[0]}," in shown
        assert f"{votes.total()} of the 13 heads vote, and the others have a tie" in shown
        assert all(f"{each} {count / votes.total():.1%}" in shown for each, count in votes.items())
    assert "<b>" not in still(panel)


def test_the_titles_of_maps_do_not_overlap():
    learn = dogs()
    learn.model.block[1].bias.data[3:] = 1
    figure = oh.plot_maps(oh.activation_maps(learn, learn.dls.valid_ds.ids[0]), heads=3)
    figure.draw_without_rendering()
    boxes = [ax.title.get_window_extent() for ax in figure.axes]
    assert all(left.x1 < right.x0 for left, right in zip(boxes, boxes[1:], strict=False))
    assert figure.axes[1].get_title() == "head 0 has\nno vote"


@pytest.mark.parametrize("ours", [True, False])
def test_a_file_that_fails_leaves_no_votes(ours, dls, undrawn):
    dls = dls if ours else block_dls(COLOURED[:16], LABELS[:16], CategoryBlock(vocab=range(10)), bs=4)
    panel = oh.ensemble_inspector(oh.head_learner(dls, tiny_net(), "ensemble", pretrained=False))
    _, upload, path, *_ = panel.children[0].children
    Image.fromarray(IMAGES[3]).save(file := io.BytesIO(), "PNG")
    whole = file.getvalue()

    def send(content, size=None):
        data = None if size else base64.b64encode(content).decode()
        upload.box.value = json.dumps({"name": "x.png", "size": size or len(content), "start": 0, "data": data})

    cases = {"truncated": (whole[:70],), "not an image": (b"",), "it has 300 MB": (b"", 3 * 10**8)}
    for cause, arguments in cases.items():
        send(whole)
        assert words(panel).startswith("x.png Predicted:")
        send(*arguments)
        assert cause in words(panel) and "x.png" in words(panel)
        assert "vote" not in words(panel) and "skip_broken" not in words(panel)
    path.value = "x.png"
    assert "Cannot use x.png: No such file" in words(panel)
    assert path.value == "x.png", "it stays, to be mended"
    Path("x.png").write_bytes(whole)
    path._handle_custom_msg({"event": "submit"}, [])  # Enter
    assert words(panel).startswith("x.png Predicted:")


def test_the_inspector_refuses_other_targets():
    dls = block_dls(COLOURED[:8], LABELS[:8].astype(float), RegressionBlock, bs=2)
    with pytest.raises(ValueError, match="one class for each image"):
        oh.ensemble_inspector(oh.set_head(Learner(dls, tiny_net(n_out=1)), "ensemble"))


@pytest.mark.parametrize("head", ["dense", "ordinal", "expected", "adjusted", "adjusted_ordinal"])
def test_the_newer_heads_work_or_are_refused(head, dls, undrawn):
    learn = oh.head_learner(dls, tiny_net(width=4), head, pretrained=False)
    learn.fit(1)
    _, labels, predicted = learn.get_preds(with_decoded=True)
    accuracy = float((predicted == labels).float().mean())
    shown = re.search(r"top 0 of 4 neurons removed: model ([\d.]+)%", words(oh.ablation_explorer(learn)))
    assert float(shown[1]) / 100 == pytest.approx(accuracy, abs=1.1 / len(labels))  # one image lies on the median cut
    if head == "dense":
        assert "9 of the 9 places vote." in words(oh.ensemble_inspector(learn))
    else:
        with pytest.raises(ValueError, match="head='ensemble' or 'dense'"):
            oh.ensemble_inspector(learn)


def test_the_ablation_picture_follows_its_controls(monkeypatch):
    figures = []
    monkeypatch.setattr(ablation, "draw", lambda image, figure: figures.append(figure))
    neurons = oh.Neurons.from_features(oh.OneToOneHead(3, 2), torch.eye(3)[:2], torch.arange(2))
    mode, count = oh.ablation_explorer(neurons).children[0].children
    count.value = 1
    mode.value = "keep only"
    assert [figure.axes[0].lines[-1].get_xydata().tolist() for figure in figures] == [[[0, 1]], [[1, 0.5]], [[1, 1]]]


def matrix_of(panel):
    [matrix] = [each for each in panel.children[3].children[0].children[1:] if each.layout.display != "none"]
    return matrix, [[int(button.description) for button in row] for row in matrix.cells]


def pictured(panel):
    return [html.unescape(name) for name in re.findall(r'<figure title="(.*?)"[^>]*><img', still(panel))]


def test_a_chosen_studys_results_match_its_predictions(undrawn):
    write_table(60)
    found = chosen("data", task="grades", heads=["ordinal"], folds=2, out="study")
    table = found.predictions.astype({"label": int, "predicted": int})
    assert words(oh.study_explorer(found)) == words(panel := oh.study_explorer("study"))
    menu, slider, back = panel.children[0].children
    assert matrix_of(panel)[1] == confusion_matrix(table["label"], table["predicted"]).tolist()
    assert slider.layout.display == "none"

    menu.label = "1 or above"
    true, own = table["label"] >= 1, words(panel)
    assert matrix_of(panel)[1] == confusion_matrix(true, table["predicted"] >= 1, labels=[True, False]).tolist()
    slider.value = 0.3
    given = table.filter(regex=r"^p\(?[12]|^[12]$").sum(axis=1) >= 0.3
    assert 0 < given.sum() < len(table)
    assert f"sensitivity {given[true].mean():.1%}" in words(panel)
    assert f"specificity {1 - given[~true].mean():.1%}" in words(panel)
    assert "Not a publishable score" in words(panel) and "publishable" not in own

    matrix_of(panel)[0].cells[0, 0].click()
    names = pictured(panel)
    panel.children[-1].more.click()
    assert {*names, *pictured(panel)} == set(table["id"][true & given])
    back.click()
    assert words(panel) == own


def test_a_studys_own_threshold_is_where_the_slider_starts(undrawn):
    found = quick((IMAGES[:200], LABELS[:200] % 2), heads=["trained"], seeds=1, epochs=1, sensitivity=0.8, positive="0")
    panel, evaluation = oh.study_explorer(found), found.evaluate()
    menu, slider, _ = panel.children[0].children
    assert (menu.label, slider.value) == ("0", round(evaluation.threshold, 3))
    assert f"sensitivity {evaluation.table['value']['sensitivity']:.1%}" in words(panel)
    menu.label = "1"
    assert slider.value == pytest.approx(1 - evaluation.threshold, abs=0.02) and "publishable" not in words(panel)


def scored(task, y_score, y_true):
    return Scored(task, y_score, y_true, list(map(str, range(len(y_true)))), [None] * len(y_true), pd.DataFrame())


def test_of_many_classes_the_most_confused_are_shown():
    given = np.array([*range(18), 19, 19])
    sorting = outcomes._by_class(scored(Classes(tuple("abcdefghijklmnopqrst")), np.eye(20)[given], np.arange(20)))
    assert len(sorting.names) == 12
    assert sorting.examples(*sorting.largest_error()) == ("Label s, predicted t", {18: "100.0% sure"})


def test_each_label_is_a_question():
    _, second = questions(scored(MultiLabel(("a", "b")), [[0.9, 0.2], [0.1, 0.7]], [[1, 1], [0, 1]]))
    assert (second.yes, second.true.tolist(), second.y_pred.tolist()) == ("b", [True, True], [False, True])


def test_a_finished_study_shows_no_bar(capsys, monkeypatch):
    monkeypatch.setattr(pool, "progress_bar", lambda **options: progress_bar(**options | {"delay": 0}))
    for expected in (True, False):
        quick(heads=["trained"], trials=2, seeds=1, epochs=1, out="study", progress=True)
        assert ("epoch/s" in (said := capsys.readouterr().err) or "?epoch" in said) == expected
