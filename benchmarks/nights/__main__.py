"""A year of nightly runs on one store. Exits with 1 unless every check held on every night."""

import argparse
import json
import logging
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.nights.inbox import Inbox
from benchmarks.nights.plan import EARLY_NIGHT, plan
from trainrelay import telemetry

MAX_SLOWDOWN = 1.2
FEWEST_NIGHTS = 12


def main():
    parser = argparse.ArgumentParser(prog="make nights", description=__doc__)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replays", type=int, default=5, help="of the two nights that are timed")
    parser.add_argument("--output", type=Path, default=Path("nights.json"))
    options = parser.parse_args()
    if options.nights < FEWEST_NIGHTS:
        parser.error(f"it takes {FEWEST_NIGHTS} nights to have every event")
    folder = Path(tempfile.mkdtemp(prefix="trainrelay-nights-")).resolve()
    print(f"The log is {folder / 'nights.log'}, and the figures go to {options.output}", flush=True)
    if problems := simulate(folder, options):
        sys.exit("\n".join([*problems, f"The store and the log are kept in {folder}"]))
    shutil.rmtree(folder)
    print("Every check held.")


def simulate(folder, options):
    inbox = Inbox()
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        del os.environ[name]
    os.environ.update(telemetry.OFF, TRAINRELAY_HOME=str(folder / "home"), OMP_NUM_THREADS="1")
    os.environ.update(DATA=str(folder / "rows.csv"), TARGET="segment", INBOX=inbox.address)
    from benchmarks.nights import flow

    # The launcher is forked before this process has threads, torch or an open store.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), flow.warm_up) as launcher:
        launcher.submit(int)
        from benchmarks.nights.year import Year

        logging.getLogger("trainrelay").setLevel(logging.ERROR)
        with inbox:
            return _live(Year(folder, launcher, inbox, options.seed), options)


def _live(year, options):
    nights, lived, started = plan(options.nights, options.seed), [], time.monotonic()
    timed = nights[EARLY_NIGHT - 1], nights[-1]
    try:
        for night in nights:
            year.write_table(night)
            if night in timed:
                year.save(night)
            lived.append(figures := year.live(night))
            print(_progress(figures), flush=True)
            summary = _summary(lived, year, time.monotonic() - started)
            _write(options, summary, lived)
    finally:
        if year.endpoint:
            year.endpoint.stop()
    problems = [f"night {each['night']}: {text}" for each in lived for text in each["problems"]]
    if options.replays:
        print(f"Running nights {EARLY_NIGHT} and {len(nights)} again, in turns", flush=True)
        summary["in_turns"] = medians = year.replay_in_turns(timed, options.replays)
        early, last = medians.values()
        summary["slowdown"] = {key: round(last[key] / early[key], 3) for key in early}
        if (slowdown := summary["slowdown"]["cpu_seconds"]) > MAX_SLOWDOWN:
            problems.append(f"night {len(nights)}: it takes {slowdown} times night {EARLY_NIGHT}")
    _write(options, summary | {"problems": problems}, lived)
    print(json.dumps(summary, indent=1))
    return problems


def _progress(night):
    line = (
        "night {night:>3}  {event:<36}{outcome:<9}{seconds:5.1f} s  champion {champion:>3} "
        "at {accuracy:.3f}  {versions} versions, {weight_bytes:,} bytes of weights"
    ).format(**night | {"accuracy": night["accuracy"] or 0})
    return "\n".join([line, *(f"  FAILED: {text}" for text in night["problems"])])


def _summary(lived, year, seconds):
    plain = [each["cpu_seconds"] for each in lived[1:] if each["kind"] == "plain"] or [0]
    added = lived[-1]["other_bytes"] - lived[0]["other_bytes"]
    return {
        "nights": len(lived),
        "minutes": round(seconds / 60, 1),
        "events": Counter(each["kind"] for each in lived),
        "outcomes": Counter(each["outcome"] for each in lived),
        "messages": len(year.inbox.messages),
        "requests": year.endpoint.requests,
        "most_versions": max(each["versions"] for each in lived),
        "most_weight_bytes": max(each["weight_bytes"] for each in lived),
        "record_bytes_a_night": added // len(lived),
        "median_cpu_seconds_of_20_plain_nights": {
            "first": statistics.median(plain[:20]),
            "last": statistics.median(plain[-20:]),
        },
    }


def _write(options, summary, lived):
    figures = {"seed": options.seed, "summary": summary, "nights": lived}
    options.output.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
