"""MKL's first calls are made on single values, before any of the user's code runs."""

import json
import subprocess
import sys

from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.export import launch as exporting

WITNESS = """
import sys
from tiny import Net

mkl = sys.modules.get("trainrelay.reproducibility.mkl")
with open("warm.txt", "a") as file:
    print(bool(mkl and mkl.warm_up_mkl.cache_info().currsize), file=file)
"""

SCRIPT = """
import json, torch
from torch.overrides import TorchFunctionMode

calls = []

class Listen(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if args and isinstance(args[0], torch.Tensor):
            calls.append([function.__name__, str(args[0].dtype), args[0].numel()])
        return function(*args, **(kwargs or {}))

with Listen():
    from trainrelay import Checkpointer
print(json.dumps(calls))
"""


def test_every_child_rank_and_gate_is_warmed_up_before_it_imports_the_users_code(project):
    project.write("witness.py", WITNESS)
    context = project.train(
        "model.target=witness:Net", "train.epochs=1", "train.processes=2", "train.local_loss=true"
    )
    exporting.export(context, read_history(context.run).choose("best"), "onnx")
    answers = (project.folder / "warm.txt").read_text().split()
    assert len(answers) >= 4
    assert set(answers) == {"True"}


def test_a_script_is_warmed_up_once_it_has_imported_the_checkpointer():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True)
    calls = json.loads(done.stdout)
    for name in ("sqrt", "exp", "log", "tanh", "erf"):
        assert [name, "torch.float32", 1] in calls
        assert [name, "torch.float64", 1] in calls
