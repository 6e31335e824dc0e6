"""How many planted copies are found by their looks, and how many different images are taken for copies?

    python benchmarks/copies.py DATA > benchmarks/results/copies.csv

DATA holds knee_oa, solar and cub20. Each kind of copy is made of 100 images, and added to the whole set.
"""

import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance

from outheads.data.copies import near_copies, originals, signature
from outheads.formats.pictures import load_image


def compressed(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return Image.open(file)


VERSIONS = {
    "JPEG at quality 75": compressed,
    "half size, mirrored": lambda image: image.reduce(2).transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "20% darker": lambda image: ImageEnhance.Brightness(image).enhance(0.8),
    "2% cropped": lambda image: image.crop((image.width // 50, image.height // 50, *image.size)),
}


def measure(files: list[Path]) -> dict[str, int]:
    images = [Image.open(file).convert("RGB") for file in files]
    own, n = [signature(load_image(image)) for image in images], len(images)
    row = {"images": n, "taken for copies": int((np.array(originals(n, near_copies(own))) != np.arange(n)).sum())}
    for name, version in VERSIONS.items():
        planted = [signature(load_image(version(image))) for image in images[:500:5]]
        found = originals(n + 100, near_copies(own + planted))
        row[name] = sum(found[n + i] == found[5 * i] for i in range(100))
    return row


if __name__ == "__main__":
    patterns = {"knee_oa": "images/*", "solar": "images/*", "cub20": "*/*/*"}
    rows = {name: measure(sorted(Path(sys.argv[1], name).glob(pattern))) for name, pattern in patterns.items()}
    print(pd.DataFrame(rows).T.to_csv(index_label="set"), end="")
