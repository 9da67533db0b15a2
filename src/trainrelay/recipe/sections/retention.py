"""How many runs and versions keep their files."""

from trainrelay.recipe.sections.base import Section, option
from trainrelay.recipe.sections.values import Count


class RetentionConfig(Section):
    runs: Count | None = option(None, "Finished runs that keep their checkpoints and exports.")
    versions: Count | None = option(None, "Versions that stay registered.")
