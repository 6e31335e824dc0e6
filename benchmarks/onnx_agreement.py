"""How far are an ONNX file's probabilities from `learn.predict`'s, on real images of several sizes?

    python benchmarks/onnx_agreement.py CUB20 > benchmarks/results/onnx_agreement.csv

Each network gets a head fitted to three training images a class, so that its probabilities are far from 0 and 1.
Ten test photographs are then given at their own size, and stretched to three others.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
from PIL import Image

from outheads import head_learner, image_dls, to_onnx

ARCHS = ["facebook/dinov2-small:pool=rich", "resnet18.a1_in1k"]
SIZES = [None, (61, 97), (448, 448), (1600, 1203)]

if __name__ == "__main__":
    data = Path(sys.argv[1])
    train = [file for folder in sorted(data.glob("train/*")) for file in sorted(folder.iterdir())[:4]]
    dls = image_dls((train, [file.parent.name for file in train]), valid_pct=0.25, progress=False)
    photos = [Image.open(file).convert("RGB") for file in sorted(data.glob("test/*/*"))[::59]]
    print("arch,size,images,median_top_probability,largest_difference,same_decision")
    for arch in ARCHS:
        learn = head_learner(dls, arch)
        with TemporaryDirectory() as folder:
            session = onnxruntime.InferenceSession(to_onnx(learn, Path(folder, "model.onnx")))
        for size in SIZES:
            images = [np.array(photo.resize(size or photo.size)) for photo in photos]
            ours, decisions = zip(*(session.run(None, {"image": image}) for image in images), strict=True)
            with learn.no_bar():
                theirs = np.array([learn.predict(image)[2].numpy() for image in images])
            top, difference = np.median(theirs.max(1)), np.abs(ours - theirs).max()
            name = "x".join(map(str, size or ["own"]))
            print(f"{arch},{name},{len(images)},{top:.2f},{difference:.4f},{(theirs.argmax(1) == decisions).sum()}")
