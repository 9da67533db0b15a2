"""The GPU's tests and the CUDA benchmark, on a machine that has torch and no network.

`wheels` gathers the small packages that such a machine lacks. `run` uses them if they are there.
This file needs only the standard library.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".wheels"

# What the machine must have. Lightning, MLflow and onnxruntime-gpu are used if it has them.
EXPECTED = (
    *("torch", "torchvision", "torchmetrics", "numpy", "scipy", "scikit-learn", "safetensors"),
    *("onnx", "onnxscript", "onnxruntime", "pyarrow", "httpx", "psutil", "rich", "xxhash"),
    *("pip", "pytest", "pytest-timeout", "pytest-xdist"),
)
SMALL = (
    *("platformdirs", "ruamel.yaml", "tenacity"),
    *("pydantic", "pydantic-core", "annotated-types", "typing-extensions", "typing-inspection"),
)
PIP = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"
PINNED = "--no-deps", "--only-binary=:all:", "--constraint", ROOT / "constraints.txt", *SMALL

# With the installation, and the time that a step gets to stop, that is under 9 minutes.
TOTAL_SECONDS, TEST_SECONDS, GRACE_SECONDS = 520, 300, 10


def gather_wheels():
    """For this Python, and for Python 3.12 on x86-64 Linux."""
    for machine in [], ["--python-version=3.12", "--platform=manylinux2014_x86_64"]:
        subprocess.run([*PIP, "download", "--dest", WHEELS, *machine, *PINNED], check=True)
    size = sum(file.stat().st_size for file in WHEELS.iterdir())
    print(f"{WHEELS.name}/ holds {size / 1e6:.1f} MB. Bring it along with the checkout.")
    return 0


def run_check(out):
    deadline = time.monotonic() + TOTAL_SECONDS
    out.mkdir(parents=True, exist_ok=True)
    figures, junit = out / "figures.json", out / "tests.xml"
    for stale in (figures, junit):
        stale.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="trainrelay-gpu-check-") as packages:
        if WHEELS.is_dir():
            source = "--no-index", "--find-links", WHEELS
            subprocess.run([*PIP, "install", "--target", packages, *source, *PINNED], check=True)
        path = filter(None, [str(ROOT / "src"), str(ROOT), packages, os.getenv("PYTHONPATH")])
        os.environ.update(PYTHONPATH=os.pathsep.join(path), PYTHONUNBUFFERED="1")
        if (has_gpu := find_gpu()) is None:
            return 1
        processes = min(os.cpu_count() or 1, 8)
        tests = "pytest", "-q", "-m", "gpu or gpu_twin", f"-n{processes}", f"--junitxml={junit}"
        tests += "--no-fold-skipped", "--tb=short", "--durations=5"
        bench = "benchmarks.bench", "cuda", "--json", figures, *([] if has_gpu else ["--quick"])
        codes = {"the tests": run_module(tests, TEST_SECONDS, out / "tests.log")}
        codes["the benchmark"] = run_module(bench, deadline - time.monotonic(), out / "bench.log")
    print()
    for step, code in codes.items():
        print(f"{step}: {'passed' if not code else 'cut short' if code == 124 else 'FAILED'}")
    print(f"The figures and the logs are in {out}.")
    if not has_gpu:
        print("There is no GPU here. Only the twins ran, and the figures mean nothing.")
    return int(any(codes.values()))


def find_gpu():
    """Whether there is one, or None if the check cannot run. A GPU that fails is not skipped."""
    code = (
        "import sys, torch, trainrelay.training.jobs, trainrelay.gpus as gpus\n"
        "print(f'Python {sys.version.split()[0]}, torch {torch.__version__}')\n"
        "for index in range(torch.cuda.device_count()):\n"
        "    print(torch.cuda.get_device_name(gpus.start(index)))"
    )
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    print(found.stdout, end="", flush=True)
    if found.returncode:
        print(found.stderr, end="", file=sys.stderr)
        if "ModuleNotFoundError" in found.stderr:
            print(f"This machine must have {', '.join(EXPECTED)}.", file=sys.stderr)
            print(f"For the rest, bring {WHEELS.name}/ from `make gpu-wheels`.", file=sys.stderr)
        return None
    return len(found.stdout.splitlines()) > 1


def run_module(arguments, seconds, log):
    """Shows its output and keeps it in `log`. Returns its exit code, or 124 if time ran out."""
    limit = "--foreground", "--signal=INT", f"--kill-after={GRACE_SECONDS}", str(max(seconds, 1))
    command = "timeout", *limit, sys.executable, "-m", *arguments
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "cwd": ROOT}
    with subprocess.Popen(command, **options) as process, log.open("wb", buffering=0) as file:
        while text := process.stdout.read1():
            file.write(text)
            sys.stdout.buffer.write(text)
            sys.stdout.buffer.flush()
    return process.returncode


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("command", choices=["run", "wheels"])
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="for figures and logs")
    args = parser.parse_args()
    return gather_wheels() if args.command == "wheels" else run_check(args.out.resolve())


if __name__ == "__main__":
    sys.exit(main())
