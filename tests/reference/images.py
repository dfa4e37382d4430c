"""A small folder of images whose class is their tint."""

from pathlib import Path

import numpy as np
from PIL import Image


def write_images(folder, per_class, seed=0):
    random = np.random.default_rng(seed)
    for channel, name in enumerate(["red", "green", "blue"]):
        Path(folder, name).mkdir(parents=True)
        for number in range(per_class):
            pixels = random.integers(0, 150, (*random.integers(20, 40, 2), 3), np.uint8)
            pixels[..., channel] += 100
            Image.fromarray(pixels).save(Path(folder, name, f"{number}.png"))
