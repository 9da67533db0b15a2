"""Run the Fashion-MNIST recipe, and score the exported ONNX file on the test set.

python benchmarks/fashion_mnist.py [key.path=value ...]
python benchmarks/fashion_mnist.py --onnx FILE
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from trainrelay import telemetry

PUBLISHED = 0.916


def train(recipe: str, overrides: list[str]) -> dict[str, object]:
    command = Path(sysconfig.get_path("scripts"), "trainrelay")
    done = subprocess.run([command, "run", recipe, *overrides, "--json"], stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.stdout.decode())
    run = json.loads(done.stdout)
    export = next(export for export in run["exports"] if export["format"] == "onnx")
    return {
        "onnx": export["path"],
        "step": export["step"],
        "val_accuracy": run["metrics"]["accuracy"],
    }


def accuracy_on_test_set(file: str) -> float:
    # Imported here because ONNX Runtime reads its telemetry setting as it loads.
    import onnxruntime
    from torch.utils.data import DataLoader

    from trainrelay.model_zoo.fashion_mnist import FashionMNIST

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    (image_input,) = session.get_inputs()
    test = FashionMNIST("test", os.environ.get("FASHION_MNIST"))
    right = 0
    for images, labels in DataLoader(test, batch_size=250):
        (logits,) = session.run(None, {image_input.name: images.numpy()})
        right += int((logits.argmax(1) == labels.numpy()).sum())
    return right / len(test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    parser.add_argument("--onnx", metavar="FILE", help="score this file, and train nothing")
    args = parser.parse_args()
    telemetry.turn_off()
    result = {"onnx": args.onnx} if args.onnx else train("fashion_mnist", args.overrides)
    accuracy = accuracy_on_test_set(str(result["onnx"]))
    print(json.dumps({**result, "test_accuracy": accuracy}))
    if accuracy < PUBLISHED:
        sys.exit(f"{accuracy} is below the published {PUBLISHED}")


if __name__ == "__main__":
    main()
