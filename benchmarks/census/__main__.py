"""Runs each model of models.yaml through `trainrelay check`. Exits with 1 if any fails."""

import argparse
import sys

from benchmarks.census.census import HEADING, MODELS, check, table_row, warm_up


def main():
    parser = argparse.ArgumentParser(prog="make census", description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all of them")
    parser.add_argument("--format", default="onnx", choices=["onnx", "torchscript", "pt2"])
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"models.yaml has no {', '.join(sorted(unknown))}")
    names, failed = options.names or list(MODELS), 0
    warm_up(names)
    print(HEADING, flush=True)
    for name in names:
        outcome = check(name, options.format)
        print(table_row(name, outcome), flush=True)
        if outcome.problem:
            failed += 1
            print(f"{name}: {outcome.problem}", file=sys.stderr, flush=True)
    print(f"\n{len(names) - failed} of {len(names)} pass.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
