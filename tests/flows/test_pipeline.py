"""The whole pipeline, with the tasks that need no Prefect."""

from tests.harness.project import RECIPE
from trainrelay.flows.pipeline import run_pipeline
from trainrelay.flows.task_set import PLAIN_TASKS, TaskSet
from trainrelay.runs.report import describe


def test_tasks_run_in_the_order_of_the_diagram(project):
    def noted(name, task):
        return lambda *arguments: (called.append(name), task(*arguments))[1]

    called = []
    project.use_mlflow()
    project.write("recipe.yaml", RECIPE + "stages: [{}, {}]\npromote: {}\n")
    context = project.open("data.prepare.target=builtins:dict", "train.epochs=1")
    promotion = run_pipeline(context, TaskSet(*map(noted, TaskSet._fields, PLAIN_TASKS)))
    training = ["prepare_data", "try_export_settings", "train", "train"]
    assert called == [*training, "export", "register", "promote"]
    assert (promotion.version, promotion.promoted) == (1, True)
    assert describe(context.run)["status"] == "finished"
