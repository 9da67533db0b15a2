import pytest

from trainrelay.errors import RecipeError, UsageError
from trainrelay.flows.deployment import deployments
from trainrelay.recipe.load import load


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("{timezone: UTC}", "needs either cron or interval"),
        ("{cron: '0 2 * * *', interval: 5}", "needs either cron or interval"),
        ("{cron: '0 2 * *'}", "five fields"),
        ("{cron: '0 25 * * *'}", "schedule.cron should be a minute, an hour"),
        ("{cron: '@sometimes'}", "schedule.cron should be a minute, an hour"),
        ("{interval: 0}", "greater than or equal to 1"),
        ("{interval: true}", "valid integer"),
        ("{interval: 60, timezone: Europe/Pariss}", "such as Europe/Paris, not"),
        ("{interval: 60, start: best}", "'fresh' or 'champion'"),
    ],
)
def test_bad_schedule_is_refused_with_its_line(project, schedule, message):
    recipe = project.write("nightly.yaml", f"extends: recipe.yaml\nschedule: {schedule}\n")
    with pytest.raises(RecipeError, match=rf"nightly\.yaml:2: .*{message}"):
        deployments.check([load(recipe)])


def test_two_recipes_with_one_name_are_refused():
    with pytest.raises(UsageError, match="both named digits"):
        deployments.check([load("digits"), load("demo")])
