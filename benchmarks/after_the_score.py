"""How well `choose`'s model flags unfamiliar images, maps defects, ranks wrong labels, and finds altered copies.

    python benchmarks/after_the_score.py unfamiliar|maps|suspects|lookalikes DATA WORK

WORK keeps the features, as for choose_cv.py. Each command writes results/COMMAND.csv.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from choose_cv import Rows, chosen, training_images
from PIL import Image, ImageDraw, ImageOps
from scipy.ndimage import maximum_filter
from shared_sets import METRICS, table_of

import outheads as oh
from outheads.study.prepare import prepare, with_lookalikes
from outheads.study.settings import Settings
from outheads.training.familiar import Familiar


def whole(data: Path, work: Path, name: str) -> oh.Study:
    return chosen(work, data / name if name == "cub20" else data / name / "labels.csv", metric=METRICS[name])


def unfamiliar(data: Path, work: Path) -> Rows:
    "Other sets' test images, and a set's own, are judged from their stored features; changed ones through `predict`."
    studies = {name: whole(data, work, name) for name in METRICS}
    tests = {name: (each.arms[0].embeddings()[0], each.arms[0].data.folds[0].test) for name, each in studies.items()}
    features = {name: torch.cat(embedding.summaries(test.rows), 1) for name, (embedding, test) in tests.items()}
    changes = {"inverted": ImageOps.invert, "upside down": ImageOps.flip}
    for name, study in studies.items():
        learn = study.learner()
        shares = {other: learn.provenance.familiar(each).double().mean().item() for other, each in features.items()}
        row = {"set": name, "its own": shares.pop(name), "other sets": np.mean([*shares.values()])}
        embedding, (ds, rows) = tests[name][0], study.arms[0].data.folds[0].fit
        some = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:40]
        few = Familiar.fitted(embedding.summaries(rows[some]), ds.at(some.tolist()).groups)
        shares = {other: few(each).double().mean().item() for other, each in features.items()}
        row |= {"its own, of 40": shares.pop(name), "other sets, of 40": np.mean([*shares.values()])}
        pictures = [Image.open(file).convert("RGB") for file in tests[name][1].ds.ids[::10][:20]]
        kinds = {kind: [change(each) for each in pictures] for kind, change in changes.items()}
        for kind, images in ({"blank": [Image.new("L", (99, 99), grey) for grey in (0, 128, 255)]} | kinds).items():
            with TemporaryDirectory() as tmp:
                for i, image in enumerate(images):
                    image.save(Path(tmp, f"{i}.png"))
                row[kind] = oh.predict(learn, tmp)["unfamiliar"].mean()
        yield row


def maps(data: Path, work: Path) -> Rows:
    "A hit is the strongest place for the true class within one patch, 14 of 224 pixels, of the defect's own patches."
    learn, rows = whole(data, work, "tiles").learner(), []
    for file, label in (
        table_of(data / "tiles").query("split == 'test' and label != 'free'")[["file", "label"]].to_numpy()
    ):
        mask = Image.open(data / "tiles_defects" / f"{Path(file).stem}.png").convert("F")
        near = maximum_filter(np.array(mask.resize((16, 16), Image.Resampling.BOX)) > 0, size=3)
        if near.any():
            found = oh.activation_maps(learn, data / "tiles" / file, label)
            row, column = divmod(int(found.maps.argmax()), 224)
            rows.append({"hit": near[row // 14, column // 14], "chance": near.mean(), "share": found.share})
    yield {"images": len(rows)} | pd.DataFrame(rows).mean().to_dict()


def suspects(data: Path, work: Path) -> Rows:
    "Twenty of the 600 training images are given another class, at random."
    for name, draw in [(name, draw) for name in ("knee_oa", "blood") for draw in range(3)]:
        table, rng = table_of(data / name), np.random.default_rng(draw)
        planted = rng.choice(table.index[table["split"] == "train"], 20, replace=False)
        for row in planted:
            table.loc[row, "label"] = rng.choice(np.setdiff1d(table["label"], [table["label"][row]]))
        ranked = (
            chosen(work, table, images=data / name, metric=METRICS[name]).suspects["id"].map(lambda id: Path(id).name)
        )
        found = ranked.isin([Path(file).name for file in table["file"][planted]])
        yield {"set": name, "draw": draw, "first 20": found[:20].sum(), "first 40": found[:40].sum()}


def altered(image: Image.Image, kind: str, rng: np.random.Generator) -> Image.Image:
    size, image = np.array(image.size), image.convert("RGB")
    if kind == "cropped":
        return image.crop((*rng.uniform(0.02, 0.1, 2) * size, *rng.uniform(0.9, 0.98, 2) * size))
    if kind == "shifted":
        return image.rotate(0, translate=tuple((rng.choice([-1, 1], 2) * rng.uniform(0.03, 0.08, 2) * size).round()))
    pen = ImageDraw.Draw(image)
    pen.text(tuple(rng.uniform(0, [0.4, 0.8]) * size), "LT 10:42 +2.3cm", fill="white", font_size=int(size.min()) // 12)
    pen.line((rng.uniform(0.2, 0.8, (2, 2)) * size).ravel().tolist(), fill="yellow")
    return image


def lookalikes(data: Path, work: Path) -> Rows:
    "Twenty copies of each kind join the 600 training images, whose patients are not given."
    for name in "knee_oa", "solar", "blood":
        table, rng = training_images(data, name)[["file", "label"]].reset_index(drop=True), np.random.default_rng(1)
        sources, kinds = rng.choice(600, 60, replace=False), ["cropped", "shifted", "written on"] * 20
        with TemporaryDirectory() as tmp:
            for i, (source, kind) in enumerate(zip(sources, kinds, strict=True)):
                altered(Image.open(table["file"][source]), kind, rng).save(
                    file := Path(tmp, f"other{i}.jpg"), quality=90
                )
                table.loc[600 + i] = str(file), table["label"][source]
            prepared = prepare(Settings(source=table, choosing=True, groups=False, progress=False), Path(tmp, "study"))
            prepared.embed(work / "features")
            ways = {"thumbnails": prepared.corpus, "features too": with_lookalikes(prepared).corpus}
        picture = np.r_[np.arange(600), sources]
        for way, corpus in ways.items():
            first = np.array(corpus.originals)
            found = pd.Series(first[600:] == first[sources], kinds).groupby(level=0).sum()
            yield {"set": name, "by": way, **found, "false joins": (picture[first] != picture)[:600].sum()}


if __name__ == "__main__":
    command = {each.__name__: each for each in (unfamiliar, maps, suspects, lookalikes)}[sys.argv[1]]
    table = pd.DataFrame(command(Path(sys.argv[2]), Path(sys.argv[3])))
    table.round(4).to_csv(Path(__file__).with_name("results") / f"{sys.argv[1]}.csv", index=False)
