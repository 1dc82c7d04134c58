"""Checks the real ViT-B/16 against the logits that transformers gave for 16 photos.

    python tools/check_vit_b16.py PHOTOS

PHOTOS is the development set of the NIPS 2017 adversarial challenge, at 224 pixels, in WordNet-id folders.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from dptta_jax import Adapter

if __name__ == "__main__":
    expected = np.load(Path(__file__).parent.parent / "tests/reference/vit_b16_logits.npz")
    images = [Image.open(Path(sys.argv[1]) / name) for name in expected["files"]]
    error = np.abs(Adapter("google/vit-base-patch16-224", mode="source").predict(images) - expected["logits"]).max()
    print(f"The largest difference in a logit is {error:.1e}.")
    sys.exit(int(not error < 1e-3))
