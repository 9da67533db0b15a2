"""Makes a table to fine-tune on from WordNet 3.0, which is Princeton University's.

    apt-get install wordnet-base
    python benchmarks/wordnet.py definitions words.jsonl --rows 1200

`definitions` has prompts and completions, and `pairs` has queries and their positives.
"""

import argparse
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path

FOLDER = Path("/usr/share/wordnet")
PARTS_OF_SPEECH = {"noun": "noun", "verb": "verb", "adj": "adjective", "adv": "adverb"}


def synsets(folder: Path = FOLDER) -> Iterator[tuple[list[str], str, str]]:
    """Each meaning's words, its definition without the examples, and its part of speech."""
    for suffix, part in PARTS_OF_SPEECH.items():
        for line in (folder / f"data.{suffix}").read_text().splitlines():
            if line.startswith(" "):  # the licence
                continue
            entry, _, gloss = line.partition(" | ")
            _, _, _, count, *rest = entry.split()
            # An adjective may end in a mark such as (p), for where in a sentence it stands.
            words = [re.sub(r"\(\w+\)$", "", word) for word in rest[: 2 * int(count, 16) : 2]]
            if definition := gloss.partition('"')[0].strip(" ;:"):
                yield [word.replace("_", " ") for word in words], definition, part


def as_definition(words: list[str], definition: str, part: str) -> dict[str, str]:
    return {"prompt": f"Define the {part} {words[0]}:", "completion": f" {definition}"}


def as_pair(words: list[str], definition: str, part: str) -> dict[str, str]:
    return {"query": definition, "positive": ", ".join(words)}


FORMS = {"definitions": as_definition, "pairs": as_pair}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=FORMS)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=1200)
    parser.add_argument("--wordnet", type=Path, default=FOLDER, help="the folder with data.noun")
    arguments = parser.parse_args()
    chosen = list(synsets(arguments.wordnet))
    random.Random(0).shuffle(chosen)
    rows = (FORMS[arguments.form](*each) for each in chosen[: arguments.rows])
    arguments.file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    main()
