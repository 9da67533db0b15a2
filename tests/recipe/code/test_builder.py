import sys

import pytest
import torch

from trainrelay.errors import RecipeError
from trainrelay.recipe.code.builder import Builder, enter_folders
from trainrelay.recipe.code.code_files import with_imports
from trainrelay.recipe.load import load

CODE = """
def echo(*args, **kwargs):
    return args, kwargs

def groups(model):
    return [{"params": model.head.parameters(), "lr": 0.5}]
"""


@pytest.fixture
def builder(project, monkeypatch):
    project.write("mine.py", CODE)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def builder(*overrides, data=None):
        loaded = load(project.recipe, overrides)
        enter_folders(loaded.folders)
        made = Builder(loaded, loaded.stages[0], data)
        made.check()
        return made

    yield builder
    for name, module in list(sys.modules.items()):
        if str(project.folder) in str(vars(module).get("__file__")):
            del sys.modules[name]


def test_targets_are_called_and_refs_only_imported_at_any_depth(builder):
    args = "{a: [{target: mine:echo, args: {b: {ref: math:sqrt}}}], target: y, c: {target: price}}"
    _, kwargs = builder(f"model={{target: mine:echo, args: {args}}}").build("model")
    sqrt = sys.modules["math"].sqrt
    assert kwargs == {"a": [((), {"b": sqrt})], "target": "y", "c": {"target": "price"}}


def test_placeholders_are_replaced_and_other_text_stays(builder, monkeypatch):
    monkeypatch.setenv("X", "$total_steps")
    args = "{a: $total_steps, b: $data.sizes.x, c: $$model, d: $5 off, e: '${X}'}"
    overrides = f"model={{target: mine:echo, args: {args}}}", "data.prepare.target=mine:echo"
    made = builder(*overrides, data={"sizes": {"x": 3}})
    made = made.with_values(total_steps=21)
    assert made.build("model")[1] == {
        "a": 21,
        "b": 3,
        "c": "$model",
        "d": "$5 off",
        "e": "$total_steps",
    }


def test_an_optimizer_gets_the_parameters_unless_it_names_the_model(builder):
    plain = builder()
    model = plain.build("model")
    optimizer = plain.build("train", "optimizer", first=list(model.parameters()))
    assert len(optimizer.param_groups[0]["params"]) == 6
    grouped = builder("train.optimizer.args.params={target: mine:groups, args: {model: $model}}")
    grouped = grouped.with_values(model=model)
    (group,) = grouped.build("train", "optimizer", first=list(model.parameters())).param_groups
    assert (len(group["params"]), group["lr"]) == (2, 0.5)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [("", ""), ("", "optimizer: $optimizer"), ("optimizer: $optimizer,", "optimizer: $optimizer")],
)
def test_nested_schedulers_get_the_optimizer(builder, outer, inner):
    each = f"{{target: torch.optim.lr_scheduler:LinearLR, args: {{{inner}}}}}"
    made = builder(
        "train.scheduler.target=torch.optim.lr_scheduler:SequentialLR",
        f"train.scheduler.args={{{outer} milestones: [2], schedulers: [{each}, {each}]}}",
    )
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1)
    scheduler = made.with_values(optimizer=optimizer).build("train", "scheduler")
    assert [each.optimizer for each in (scheduler, *scheduler._schedulers)] == [optimizer] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.target=tinny:Net", "cannot import tinny: there is no such module.*mean tiny"),
        ("model.target=tiny:Nett", "tiny has no Nett; did you mean Net"),
        ("model.target=math:pi", "cannot be called; to use it as it is, write ref"),
        ("model.target=broken:Net", r"broken\.py:2: ZeroDivisionError"),
        ("model.target=needy:Net", r"needy\.py:1: ModuleNotFoundError: No module named 'absent'"),
        ("model.target=unparsed:Net", r"unparsed\.py:1: "),
        ("model.target=random:Net", "a library's module of that name hides random.py"),
        ("model.args.widht=3", "the target takes no widht; did you mean width"),
        ("model.target=mine:groups", "missing a required argument: 'model'"),
        ("model.args.width={target: tiny:Gone}", "model.args.width.target: tiny has no Gone"),
        ("model.args.width={target: tiny.Net, args: {}}", "only target: module:name and args"),
        ("model.args.width={target: tiny:Net, arg: {}}", "only target: module:name and args"),
        ("model.args.width=$total_step", r"no placeholder \$total_step here; there are \$total"),
        ("model.args.width=$optimizer", r"no placeholder \$optimizer here"),
        ("model.args.width=$data.width", "needs a data.prepare"),
    ],
)
def test_a_bad_target_is_refused(builder, project, change, message):
    project.write("broken.py", "x = 1\nx / 0\n")
    project.write("needy.py", "import absent\n")
    project.write("unparsed.py", "def f(:\n")
    project.write("random.py", "class Net: pass\n")
    with pytest.raises(RecipeError, match=message):
        builder(change)


def test_a_bad_target_in_the_file_is_refused_with_its_line(builder, project):
    project.recipe.write_text(project.recipe.read_text().replace("optim:AdamW", "optim:Adamw"))
    with pytest.raises(RecipeError, match=r"recipe\.yaml:9: train\.optimizer\.target: .*AdamW"):
        builder()


def test_the_files_that_a_recipe_imports_are_found_also_inside_functions(project):
    top = b"import os\ndef f():\n    from pack import part\n    importlib.import_module('named')"
    project.write("pack/__init__.py", "")
    project.write("pack/part.py", "from . import other\nfrom .deep.leaf import x\n")
    for name in ("pack/other.py", "pack/deep/leaf.py", "pack/unused.py", "named.py"):
        project.write(name, "x = 1\n")
    assert sorted(with_imports({"top.py": top}, [project.folder])) == [
        "named.py",
        "pack/__init__.py",
        "pack/deep/leaf.py",
        "pack/other.py",
        "pack/part.py",
        "top.py",
    ]
