"""A run keeps to the commit of a Hub model that it first saw. The Hub is its offline cache here."""

import json

import pytest

from trainrelay.errors import DataError
from trainrelay.process.job import Job
from trainrelay.process.launch import run_job
from trainrelay.runs import jobs

READERS = """
    import json, sys
    from pathlib import Path

    def directly(cache):
        # As in a process that has not imported the client yet.
        for name in [name for name in sys.modules if name.startswith("huggingface_hub")]:
            del sys.modules[name]
        from huggingface_hub import hf_hub_download, snapshot_download

        file = hf_hub_download("owner/file", "config.json", cache_dir=cache)
        folder = snapshot_download(repo_id="owner/folder", cache_dir=cache)
        texts = Path(file).read_text(), Path(folder, "config.json").read_text()
        return [json.loads(text)["activation"] for text in texts]

    def through_transformers(cache):
        import huggingface_hub.constants, transformers
        from trainrelay.model_zoo.hub_models import Tokenize, text_classifier

        huggingface_hub.constants.HF_HUB_CACHE = cache
        own = transformers.AutoConfig.from_pretrained("owner/own")
        model, tokenize = text_classifier("owner/net", 2), Tokenize("owner/net")
        word = tokenize([("fine", 0)])["input_ids"][0, 1].item()
        return [own.activation, model.config.activation, word]

    def tokenizer_of(folder):
        from trainrelay.runs.pinned.hub import check_folder

        check_folder(Path(folder), ["vocab*"])
"""


def publish(cache, commit, activation, words):
    sizes = {"dim": 4, "hidden_dim": 4, "n_heads": 1, "n_layers": 1, "vocab_size": 8}
    files = {
        "config.json": json.dumps({"model_type": "distilbert", "activation": activation, **sizes}),
        "vocab.txt": "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]),
    }
    for name in ("file", "folder", "own", "net"):
        root = cache / f"models--owner--{name}"
        (snapshot := root / "snapshots" / commit).mkdir(parents=True)
        for file, text in files.items():
            (snapshot / file).write_text(text)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / "main").write_text(commit)


def opened(project, function, id="one", **args):
    project.write("readers.py", READERS)
    target = {"target": f"readers:{function}", "args": args}
    return project.open(f"data.prepare={json.dumps(target)}", id=id)


def read(context):
    return run_job(Job(jobs.prepare, context), what="data.prepare")[0]


@pytest.mark.parametrize(
    ("function", "first", "newest"),
    [
        ("directly", ["gelu", "gelu"], ["relu", "relu"]),
        ("through_transformers", ["gelu", "gelu", 5], ["relu", "relu", 6]),
    ],
)
def test_later_attempts_get_the_first_commit_and_a_new_run_the_newest(
    project, function, first, newest
):
    publish(cache := project.root / "hub", "a" * 40, "gelu", ["fine", "dull"])
    assert read(context := opened(project, function, cache=str(cache))) == first
    publish(cache, "b" * 40, "relu", ["dull", "fine"])
    assert read(context) == first
    assert read(opened(project, function, id="two", cache=str(cache))) == newest


def test_changed_file_in_a_models_folder_is_refused(project):
    vocabulary = project.write("model/vocab.txt", "fine")
    read(context := opened(project, "tokenizer_of", folder="model"))
    project.write("model/notes.md", "")
    read(context)
    vocabulary.write_text("dull")
    with pytest.raises(DataError, match=r"model/vocab\.txt has changed since this run began"):
        read(context)
