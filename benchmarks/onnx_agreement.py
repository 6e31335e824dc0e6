"""How far are an ONNX file's probabilities from `learn.predict`'s, on real images of several sizes?

    python benchmarks/onnx_agreement.py CUB20 > benchmarks/results/onnx_agreement.csv

The models are the default of `choose`, which is a committee on DINOv2-small, and a ResNet-18 with a plain head. Each is
fitted to five training images of each of ten species. One test photograph of each species is then given at its own
size, and stretched to three others. Probabilities near 0 or 1 hide differences, so the median top one is recorded.
"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
from fastai.learner import Learner
from PIL import Image

from outheads import choose, head_learner, image_dls, to_onnx

SIZES = [None, (61, 97), (448, 448), (1600, 1203)]


def print_agreement(model: str, learn: Learner, photos: list[Image.Image]) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        session = onnxruntime.InferenceSession(to_onnx(learn, Path(folder, "model.onnx")), options)
    for size in SIZES:
        images = [np.array(photo.resize(size or photo.size)) for photo in photos]
        ours, decisions = zip(*(session.run(None, {"image": image}) for image in images), strict=True)
        with learn.no_bar():
            theirs = np.array([learn.predict(image)[2].numpy() for image in images])
        top, difference = np.median(theirs.max(1)), np.abs(ours - theirs).max()
        name, same = "x".join(map(str, size or ["own"])), (theirs.argmax(1) == decisions).sum()
        print(f"{model},{name},{len(images)},{top:.2f},{difference:.4f},{same}", flush=True)


if __name__ == "__main__":
    data = Path(sys.argv[1])
    species = sorted(folder.name for folder in data.glob("train/*"))[:10]
    files = [file for name in species for file in sorted(Path(data, "train", name).iterdir())[:5]]
    source = files, [file.parent.name for file in files]
    photos = [Image.open(min(Path(data, "test", name).iterdir())).convert("RGB") for name in species]
    print("model,size,images,median_top_probability,largest_difference,same_decision")
    print_agreement("committee on DINOv2-small", choose(source, progress=False).learner(), photos)
    dls = image_dls(source, progress=False)
    print_agreement("plain head on ResNet-18", head_learner(dls, "resnet18.a1_in1k"), photos)
