"""Measures trainrelay beside its peers, interleaved, and prints medians, spread and ratios."""

import argparse
import json
import os
import pkgutil
import platform
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.bench.results import Result, plot
from trainrelay import telemetry

GROUPS = {
    "saves": "saves:measure",
    "evidence": "evidence:measure",
    "interval": "interval:measure",
    "sizes": "sizes:measure",
    "stored": "stored:measure",
    "steps": "steps:measure",
    "cadence": "steps:measure_cadence",
    "curves": "curves:measure",
    "restart": "restart:measure",
    "digits": "digits:measure",
    "growth": "growth:measure",
    "streams": "streams:measure",
    "ranks": "ranks:measure",
    "start": "ranks:measure_start",
    "serving": "serving:measure",
    "optimized": "optimized:measure",
    "generation": "generation:measure",
    "cuda": "cuda:measure",
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.bench", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every sample there")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the comparisons there")
    args = parser.parse_args()
    for name in set(args.groups) - GROUPS.keys():
        parser.error(f"no group {name}; choose from {', '.join(GROUPS)}")
    for name in [each for each in os.environ if each.startswith(("MLFLOW_", "PREFECT_"))]:
        del os.environ[name]
    os.environ.update(telemetry.OFF)
    import torch

    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, torch "
        f"{torch.__version__} on {torch.get_num_threads()} threads. Median (least to most)."
    )
    results: list[Result] = []
    for name in args.groups or GROUPS:
        with tempfile.TemporaryDirectory(prefix="trainrelay-bench-") as scratch:
            os.environ["TRAINRELAY_HOME"] = str(Path(scratch, "home"))
            measure = pkgutil.resolve_name(f"{__package__}.{GROUPS[name]}")
            for result in measure(Path(scratch), args.quick):
                print(f"\n{result}", flush=True)
                results.append(result)
                if args.json:  # each time, so that a run that is cut short leaves its figures
                    args.json.write_text(json.dumps([asdict(each) for each in results], indent=1))
    if args.plot:
        plot([each for each in results if each.plotted], args.plot)
    missed = sum(not each.holds(target) for each in results for target in each.targets)
    print(f"\n{missed} of {sum(len(each.targets) for each in results)} targets missed")
    return int(bool(missed) and not args.quick)


if __name__ == "__main__":
    sys.exit(main())
