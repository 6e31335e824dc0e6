"""Real images, from the folder that OUTHEADS_DATA names."""

from fastai.metrics import accuracy

from outheads import compare, head_learner, image_dls

QUICK = {"seeds": 1, "trials": 0, "n_jobs": 1, "progress": False}


def test_heads_learn_cifar(real_data):
    study = compare(real_data / "cifar10.npz", heads=["ensemble"], per_class=30, epochs=8, **QUICK)
    assert "300 training, 1000 validation and 2000 test" in study.description
    assert study.runs["accuracy"].iloc[-1] > 0.2


def test_imagenettes_val_folder_is_the_test_set_of_a_study(real_data):
    study = compare(real_data / "imagenette", heads=["sparse"], size=32, epochs=1, **QUICK)
    assert "400 training, 100 validation and 300 test" in study.description
    assert study.runs["status"][0] == "ok"


def test_a_pretrained_ensemble_works_from_its_first_epoch(real_data):
    dls = image_dls(real_data / "cub20", size=96, per_class=8)
    learn = head_learner(dls, "resnet18.a1_in1k", "ensemble", metrics=accuracy)
    learn.fit_one_cycle(1)
    assert learn.recorder.values[-1][-1] > 0.3  # chance is 0.05
