"""The calls that made the files in tests/stored, and the list of all that is public."""

import argparse
import inspect
import shutil
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from helpers import IMAGES, LABELS, quick, tiny_net
from PIL import Image

import outheads
from outheads import choose, cli, compare
from outheads.data.demo import write_shapes

STORED = Path(__file__).with_name("stored")


def narrow_net():
    return tiny_net(12)


def deep_digits():
    """A table of 12-bit images of three digits. Patients are spelled in two ways, and some images are copies."""
    Path("deep").mkdir(exist_ok=True)
    rows = []
    for i, source in enumerate(np.flatnonzero(LABELS < 3)[[*range(54), *range(6)]]):
        Image.fromarray(IMAGES[source].astype(np.uint16) * 16 + 7 * i % 5).save(f"deep/{i}.png")
        rows.append((f"{i}.png", LABELS[source], f"{'Pp'[i % 2]}{i // 4}"))
    pd.DataFrame(rows, columns=["image", "label", "patient_id"]).to_csv("deep/labels.csv", index=False)
    return "deep/labels.csv"


def cut_study(**options):
    return quick(**{"arch": narrow_net, "heads": ["dropout"], "trials": 2, "epochs": 4} | options)


def folds_study(**options):
    return quick(deep_digits(), **{"arch": narrow_net, "folds": 3, "per_class": None, "seeds": 1} | options)


def masks_study(**options):
    root = write_shapes("shapes", patients=5, slices=4)
    settings = {"arch": "unet:width=4,depth=1", "heads": ["ensemble:n_heads=2"], "size": 16, "epochs": 4, "lr": 0.02}
    return compare(root, masks=root, **settings | {"seeds": 1, "trials": 0, "n_jobs": 1, "progress": False} | options)


def sensitive_study(**options):
    two = (IMAGES[LABELS < 2][:120], LABELS[LABELS < 2][:120])
    settings = {"arch": narrow_net, "heads": ["random"], "trials": 2, "epochs": 4, "metric": "auc", "sensitivity": 0.9}
    return quick(two, **settings | options)


def dense_study(**options):
    return quick(**{"arch": narrow_net, "heads": ["dense"], "recipe": "strong", "epochs": 4, "seeds": 1} | options)


def chosen_study(**options):
    three = (IMAGES[LABELS < 3][:90], LABELS[LABELS < 3][:90])
    settings = {"arch": narrow_net, "heads": ["ordinal"], "metric": "kappa", "folds": 2, "fine_tune": False}
    return choose(three, **settings | {"n_jobs": 1, "progress": False} | options)


def _on_a_transformer(**options):
    """Wide images, so that their framing counts."""
    shutil.copytree(STORED / "vit", "vit", dirs_exist_ok=True)
    images, labels = IMAGES[LABELS < 3].repeat(2, axis=2), LABELS[LABELS < 3]
    settings = {"test": (images[90:130], labels[90:130]), "arch": "./vit", "n_jobs": 1, "progress": False}
    return choose((images[:90], labels[:90]), **settings | options)


def rich_study(**options):
    return _on_a_transformer(**options)


def tuned_study(**options):
    return _on_a_transformer(fine_tune=True, **options)


def threshold_study(**options):
    pair = np.isin(LABELS, (3, 8))
    settings = {"arch": narrow_net, "sensitivity": 0.9, "positive": "8", "folds": 2, "n_jobs": 1, "progress": False}
    return choose((IMAGES[pair][:80], LABELS[pair][:80]), **settings | options)


def covariates_study(**options):
    table = pd.read_csv(deep_digits())
    table = table.assign(age=40 + 6 * table["label"] + table.index % 17, sex=["F", "F", "M"] * 20)
    settings = {"images": "deep", "covariates": ["age", "sex"], "arch": narrow_net, "folds": 2, "progress": False}
    return table, choose(table, **settings | options)


def _arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [f"{p.kind.name.lower()} {p.name}" + ("" if p.default is p.empty else "=") for p in parameters]


def _members(cls):
    """The public methods and properties that outheads defines on `cls`."""
    found = {}
    for base in (base for base in reversed(cls.__mro__) if base.__module__.startswith("outheads")):
        for name, member in vars(base).items():
            if not name.startswith("_"):
                is_method = callable(getattr(cls, name)) and not isinstance(member, cached_property)
                found[name] = _arguments(getattr(cls, name)) if is_method else []
    return found


def public_surface():
    """For each public name, command and table, its arguments, flags or keys."""
    surface = {}
    for name in outheads.__all__:
        value = getattr(outheads, name)
        surface[name] = list(value) if isinstance(value, dict) else _arguments(value)
        if inspect.isclass(value):
            surface |= {f"{name}.{member}": arguments for member, arguments in _members(value).items()}
    [commands] = [action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction)]
    for name, parser in commands.choices.items():
        surface[f"outheads {name}"] = [flag for a in parser._actions for flag in a.option_strings or [a.dest]]
    return surface
