"""Input past a limit is refused by name, with little memory and time."""

import re
import struct
import sys
import zlib

import pytest

from tests.capped import outcomes_under_caps
from tests.model_zoo.samples import class_folders, coco_folder, mask_folders, reviews
from trainrelay.model_zoo import coco, image_folder, mask_folder, text_table
from trainrelay.process.job import Job

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the caps"),
    pytest.mark.xdist_group("zoo-limits"),
]

DEEP, DIGITS = "[" * 200_000 + "]" * 200_000, "7" * 5000
ROW = '{"text": "a", "label": %s}\n'
POLYGON = "[[4, 4, 28, 4, 28, 20, 4, 20]]"


def prepare(reader, path):
    return Job(reader.prepare, path, val_fraction=0.3)


def sparse(path, size):
    with path.open("ab") as file:
        file.truncate(size)


def table(name, content="", size=0):
    def write(root):
        (root / name).write_text(content)
        if size:
            sparse(root / name, size)
        return prepare(text_table, root / name)

    return write


def coco_file(old="", new="", size=0):
    def write(root):
        path = coco_folder(root) / "annotations.json"
        path.write_text(path.read_text().replace(old, new, 1))
        if size:
            sparse(path, size)
        return prepare(coco, root)

    return write


def png(reader, file, side):
    """A black square, which takes a thousandth of its pixels on disk."""

    def chunk(kind, content):
        named = kind + content
        return struct.pack(">I", len(content)) + named + struct.pack(">I", zlib.crc32(named))

    def write(root):
        {image_folder: class_folders, mask_folder: mask_folders, coco: coco_folder}[reader](root)
        header = chunk(b"IHDR", struct.pack(">2I5B", side, side, 1, 0, 0, 0, 0))
        pixels = chunk(b"IDAT", zlib.compress(bytes((1 + -(-side // 8)) * side), 1))
        (root / file).write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b""))
        return prepare(reader, root)

    return write


CASES = {
    "csv of 8 GB": (table("a.csv", "text,label\n", 8 * 10**9), "a.csv is too large.* 4 GB"),
    "endless csv row": (table("a.csv", "text,label\n", 10**9), "a.csv:2: this row is too long"),
    "endless json row": (
        table("a.json", '[{"text": "' + "a" * 21_000_000),
        r"a.json:1 \(record 1\): this row is too long",
    ),
    "endless quote": (
        table("a.csv", 'text,label\n"' + ("a" * 999 + "\n") * 21_000),
        "a.csv:2: .*passes the limit of 20,000,000",
    ),
    "deep line": (table("a.jsonl", ROW % 1 + ROW % DEEP), "a.jsonl:2: .*nested too deeply"),
    "deep array": (table("a.json", DEEP), "a.json:1.*nested too deeply"),
    "deep label": (table("a.jsonl", ROW % DEEP[199_200:-199_200]), "a.jsonl:1: .*one value"),
    "long json number": (table("a.jsonl", ROW % DIGITS), "a.jsonl:1: .*4,300 digits"),
    "long csv number": (table("a.csv", f"text,label\na,1\nb,{DIGITS}\n"), "a.csv:3: .*too long"),
    "coco of 8 GB": (coco_file(size=8 * 10**9), "annotations.json is too large.* 2 GB"),
    "coco past memory": (coco_file(size=10**9), "annotations.json does not fit in this machine's"),
    "deep coco": (coco_file(POLYGON, DEEP), "annotations.json .*nested too deeply"),
    "long coco number": (coco_file("40", DIGITS), "annotations.json .*4,300 digits"),
    "large coco number": (
        coco_file("[4,", f"[{DIGITS[:400]},"),
        "annotations.json .*annotations.0.bbox",
    ),
    "far point": (coco_file(POLYGON, "[[4, 4, 1e8, 4, 4, 20]]"), r"annotations.0 .* 1e\+08"),
    "far point below 0": (
        coco_file(POLYGON, "[[4, 4, 9, -1e300, 4, 20]]"),
        r"annotations.0 .* -1e\+300",
    ),
    "long outline": (coco_file(POLYGON, str([[0, 0, 40, 64] * 20_000])), "outline is too long"),
    "many outlines": (
        coco_file(POLYGON, str([[0, 0, 40, 64, 0, 64]] * 20_000)),
        "outline is too long",
    ),
    "large image": (
        png(image_folder, "red/a.png", 13_000),
        "a.png is too large: it has 13000x13000",
    ),
    "larger image": (png(image_folder, "red/a.png", 20_000), "a.png is too large.* 125,000,000"),
    "image past memory": (
        png(image_folder, "red/a.png", 11_000),
        "a.png does not fit in this machine",
    ),
    "large mask": (png(mask_folder, "masks/0.png", 13_000), "masks/0.png is too large"),
    "large coco image": (png(coco, "images/0.png", 13_000), "images/0.png is too large"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    jobs = {name: write(tmp_path_factory.mktemp("past")) for name, (write, _) in CASES.items()}
    long = reviews(tmp_path_factory.mktemp("within") / "a.csv")
    long.write_text(long.read_text() + "word " * 10**6 + ",good\n")
    return outcomes_under_caps(jobs | {"within": prepare(text_table, long)})


@pytest.mark.parametrize("name", CASES)
def test_input_past_a_limit_is_refused_by_name(outcomes, name):
    assert re.match(f"DataError: .*{CASES[name][1]}", outcomes[name])


def test_book_in_one_cell_is_within_the_limits(outcomes):
    assert outcomes["within"]["classes"] == ["bad", "good"]
