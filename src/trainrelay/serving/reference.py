"""The version that `NAME`, `NAME@ALIAS` or `NAME/VERSION` means."""

from dataclasses import dataclass
from typing import Self

from trainrelay.artifact.versions import open_version
from trainrelay.errors import Outage, TrainrelayError, UsageError, headline, suggestion
from trainrelay.recipe.sections.warm_start import version_address
from trainrelay.serving.predictor import VersionPredictor
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.registered_model import RegisteredModel


@dataclass(frozen=True)
class ModelReference:
    model: RegisteredModel
    target: str | int
    """An alias, or a version."""

    @classmethod
    def parse(cls, text: str) -> Self:
        name = text.removeprefix("models:/")
        address = version_address(f"models:/{name}") or version_address(f"models:/{name}@champion")
        if address is None:
            raise UsageError(f"{text} is no model's name; write NAME, NAME@ALIAS or NAME/VERSION")
        model = RegisteredModel(Connection.from_environment(), address.model)
        return cls(model, address.alias or int(address.number or 0))

    def resolve(self) -> int:
        """The version that it means now."""
        if isinstance(self.target, int):
            return self.target
        if (version := self.model.aliased(self.target)) is None:
            name, aliases = self.model.name, self.model.aliases_and_tags()[0]
            advice = suggestion(self.target, aliases) or f"; promote a version, or name {name}/1"
            raise UsageError(f"the model {name} has no alias {self.target}{advice}")
        return version

    def load(self, version: int, spin: bool = False) -> VersionPredictor:
        """This runs the code that the version holds. `spin` is as for `OnnxRunner`."""
        self.model.tags(version)  # raises if there is no such version
        failed = f"cannot load version {version} of {self.model.name}"
        try:
            return VersionPredictor(version, open_version(self.model, version), spin)
        except Outage:
            raise
        except TrainrelayError as error:
            error.args = (f"{failed}: {error}",)
            raise
        except (Exception, SystemExit) as error:
            raise TrainrelayError(f"{failed}: {headline(error)}") from error
