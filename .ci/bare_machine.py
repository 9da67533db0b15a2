"""Makes an environment in the given folder that has only what a bare GPU machine has."""

import sys
from pathlib import Path

from benchmarks.gpu_check import EXPECTED, SMALL
from tests.harness.environments import ONNX_RUNTIME, linked_environment

names = [ONNX_RUNTIME if name == "onnxruntime" else name for name in EXPECTED]
# Torch needs typing-extensions too. Its wheel is there for a machine whose own is too old.
linked_environment(Path(sys.argv[1]), [*names, "lightning"], {*SMALL} - {"typing-extensions"})
