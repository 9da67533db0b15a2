"""One model of the census: its recipe, what `check` finds, and its row of the table."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml

from trainrelay.artifact.schema import GateReport
from trainrelay.check.launch import rehearse
from trainrelay.errors import TrainrelayError
from trainrelay.export.report_text import summary
from trainrelay.process import fork_server
from trainrelay.recipe.load import load

HERE = Path(__file__).parent
MODELS = {
    name: {"field": field, **model}
    for field, models in yaml.safe_load((HERE / "models.yaml").read_text()).items()
    for name, model in models.items()
}
HEADING = (
    "| model | field | from | `check` | exporter | rewrites | largest error |\n"
    "|---|---|---|---|---|---|---|"
)
_LIBRARIES = {
    "torchvision": "torchvision",
    "timm": "timm",
    "transformers": "transformers.models.llama.modeling_llama",
}


class Outcome(NamedTuple):
    problem: str | None
    report: GateReport | None = None

    @property
    def rewrites(self):
        notes = self.report["notes"] if self.report else []
        return [note.split()[3].rstrip(":") for note in notes if note.startswith("exported with")]


def source_of(name):
    return next(key for key in (*_LIBRARIES, "pattern") if key in MODELS[name])


def warm_up(names):
    """The fork server imports each library once, so that no model's processes do."""
    modules = [_LIBRARIES.get(source_of(name)) for name in names]
    for module in ["trainrelay.export.formats.preload", *filter(None, dict.fromkeys(modules))]:
        fork_server.fork(module, ())


def recipe_of(name, format):
    model, source = MODELS[name], source_of(name)
    if source == "pattern":
        built = {"target": f"patterns:{model[source]}", "args": model.get("args", {})}
    else:
        args = {"name": model[source], **model.get("args", {})}
        built = {"target": f"libraries:from_{source}", "args": args}
    inputs = model["inputs"]
    return {
        "name": "census",
        "model": built,
        "objective": {"target": "rows:MeanOutput"},
        "data": {
            "train": {"target": "rows:Rows", "args": {"inputs": inputs, "seed": 0}},
            "val": {"target": "rows:Rows", "args": {"inputs": inputs, "seed": 1}},
            "collate": {"ref": "rows:pad"},
            "batch_size": 4,
        },
        "train": {"epochs": 2},
        "export": {"formats": [format], "provider": "cpu", **model.get("export", {})},
    }


def check(name, format="onnx"):
    with tempfile.TemporaryDirectory(prefix="trainrelay-census-") as folder:
        shutil.copytree(HERE / "code", folder, dirs_exist_ok=True)
        (recipe := Path(folder, "recipe.yaml")).write_text(json.dumps(recipe_of(name, format)))
        try:
            resumes, [report] = rehearse(load(recipe))
        except TrainrelayError as error:
            return Outcome(str(error))
    problems = [each.text for each in resumes.values() if not each.exact]
    problems += [] if report["passed"] else [summary(report)]
    return Outcome("\n".join(problems) or None, report)


def table_row(name, outcome):
    source, report = source_of(name), outcome.report
    cells = [name, MODELS[name]["field"], "hand-written" if source == "pattern" else source]
    if outcome.problem:
        cells += ["**fails**", "", "", ""]
    else:
        error = f"{max(report['errors'].values()):.0e}"
        cells += ["passes", report["exporter"], ", ".join(outcome.rewrites), error]
    return f"| {' | '.join(cells)} |"
