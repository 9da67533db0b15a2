"""Fine-tune a ready recipe on part of Fashion-MNIST, saved as PNG folders, and score its export.

python benchmarks/fine_tune.py {image_classifier,linear_probe} [key.path=value ...]
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from fashion_mnist import train
from PIL import Image

from trainrelay import telemetry


class Scale(NamedTuple):
    images: int
    size: int
    epochs: int


# A few minutes each on one CPU core.
SCALES = {"image_classifier": Scale(3000, 64, 3), "linear_probe": Scale(1500, 84, 2)}
TEST_IMAGES = 2000


def save_as_folders(split: str, count: int, root: Path) -> None:
    from trainrelay.model_zoo.fashion_mnist import FashionMNIST

    data = FashionMNIST(split, os.environ.get("FASHION_MNIST"))
    for index in range(count):
        pixels, label = data[index]
        folder = root / data.classes[label].replace("/", " or ")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * pixels[0]).round().byte().numpy()).save(folder / f"{index}.png")


def accuracy(file: Path, root: Path) -> float:
    """As a consumer would: with only the file and the metadata beside it."""
    import onnxruntime

    metadata = json.loads(file.with_name("metadata.json").read_text())
    steps = metadata["preprocessing"]
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    (image_input,) = session.get_inputs()
    right = []
    for path in root.glob("*/*.png"):
        with Image.open(path) as image:
            resized = image.convert(steps["color"]).resize(steps["size"], Image.Resampling.BICUBIC)
        pixels = np.asarray(resized, np.float32).transpose(2, 0, 1) / steps["divide_by"]
        (logits,) = session.run(None, {image_input.name: pixels[None]})
        right.append(metadata["classes"][logits.argmax()] == path.parent.name)
    return sum(right) / len(right)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipe", choices=SCALES)
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    args = parser.parse_args()
    telemetry.turn_off()
    scale = SCALES[args.recipe]
    sizes = [f"data.{split}.args.size={scale.size}" for split in ("train", "val")]
    with tempfile.TemporaryDirectory() as scratch:
        data, test = Path(scratch, "data"), Path(scratch, "test")
        save_as_folders("train", scale.images, data)
        save_as_folders("test", TEST_IMAGES, test)
        os.environ["DATA"] = str(data)
        result = train(args.recipe, [*sizes, f"train.epochs={scale.epochs}", *args.overrides])
        print(json.dumps({**result, "test_accuracy": accuracy(Path(str(result["onnx"])), test)}))


if __name__ == "__main__":
    main()
