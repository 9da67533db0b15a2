"""The Run forms of a recipe's deployments, and the overrides that a filled-in form stands for."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from trainrelay.errors import RecipeError, UsageError, suggestion
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.recipe.merge import merge, override
from trainrelay.recipe.reader import Document, KeyPath, children, read_value
from trainrelay.recipe.schema import Format
from trainrelay.recipe.sections.triggers import check_overrides
from trainrelay.secrets import CREDENTIAL_WORDS, is_secret_name

_RUN_FIELDS = ("epochs", "steps", "learning_rate", "seed", "formats", "promote", "overrides")
FIELDS = (*_RUN_FIELDS, "run", "version", "accept_new_interface")
"""The fields of all forms."""


class _FormField(NamedTuple):
    type: Any
    settings: Any
    key: str | None = None
    """The key of the recipe that it sets."""
    replaces: str | None = None
    """A key that has no effect beside that one."""


class _Override(NamedTuple):
    label: str
    text: str
    """The value as an override, key.path=value."""
    replaces: str | None = None
    """A key that has no effect beside this one."""

    @property
    def key(self) -> str:
        return self.text.partition("=")[0].strip()

    @property
    def path(self) -> KeyPath:
        return tuple(int(name) if name.isdecimal() else name for name in self.key.split("."))

    @property
    def value(self) -> Any:
        return read_value(self.text.partition("=")[2], self.path, self.label).data


class Form:
    def __init__(self, loaded: LoadedRecipe, fields: Mapping[str, _FormField]) -> None:
        self.loaded, self.fields = loaded, fields
        definitions: dict[str, Any] = {name: (f.type, f.settings) for name, f in fields.items()}
        config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
        self.model: type[BaseModel] = create_model("Parameters", __config__=config, **definitions)

    def schema(self) -> dict[str, Any]:
        schema = self.model.model_json_schema()
        for position, field in enumerate(schema["properties"].values()):
            field["position"] = position
            # An empty field means the recipe's value, so that it follows edits of the recipe.
            if field.get("default") is None:
                field.pop("default", None)
        return schema

    def read(self, parameters: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The values that were given, and their overrides. The UI's own check can be turned off."""
        given = {name: value for name, value in parameters.items() if value not in (None, [], "")}
        try:
            values = self.model.model_validate(given).model_dump(exclude_unset=True)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            if first["type"] == "extra_forbidden":
                problem = f"the form has no such field{suggestion(name, self.fields)}"
            else:
                problem = f"{first['msg'].removeprefix('Input ')}, not {first['input']!r:.80}"
            raise UsageError(f"{name}: {problem}") from None
        if "epochs" in values and "steps" in values:
            raise UsageError("give epochs or steps, not both")
        listed = [text for text in values.get("overrides", ()) if text.strip()]
        check_overrides(listed, self.loaded.recipe.trigger)
        settings = [
            _Override(
                f"the field {name}", f"{field.key}={json.dumps(values[name])}", field.replaces
            )
            for name, field in self.fields.items()
            if field.key and name in values
        ]
        settings += [
            _Override(f"override {text.partition('=')[0].strip()}", text) for text in listed
        ]
        if values.get("promote") is False:
            settings.append(_Override("the field promote", "promote=null"))
        _refuse_ignored(self.loaded, settings)
        if values.get("promote") and any(each.key == "promote" for each in settings):
            raise RecipeError("the field promote contradicts override promote; give only one")
        return values, [each.text for each in settings]


def run_form(loaded: LoadedRecipe) -> Form:
    recipe = loaded.recipe
    fields = _training_fields(loaded) if recipe.trains and not recipe.train.function else {}
    seed = _field("Seed", f"Decides all that is random. Leave it empty for {recipe.seed}.")
    fields |= {
        "seed": _FormField(int, seed, "seed"),
        "formats": _formats_field(recipe.export.formats),
    }
    if recipe.promote:
        text = f"Register the result, and make it the {recipe.promote.alias} if it is better."
        fields["promote"] = _FormField(bool, Field(True, title="Promote", description=text))
    return Form(loaded, fields | {"overrides": _overrides_field(loaded, "data.batch_size=128")})


def export_form(loaded: LoadedRecipe) -> Form:
    text = "An MLflow run id, or an --id. Leave it empty for the newest finished run."
    fields = {
        "run": _FormField(str, _field("Run", text, max_length=200)),
        "formats": _formats_field("that run's formats"),
        "overrides": _overrides_field(loaded, "export.checkpoints=latest"),
    }
    return Form(loaded, fields)


def promote_form(loaded: LoadedRecipe) -> Form:
    text = "The challenger. Leave it empty for the version that has the alias candidate."
    about = "It may take rows where the champion takes tensors, or the reverse. It must still win."
    accept = Field(False, title="Accept a new interface", description=about)
    fields = {
        "version": _FormField(int, _field("Version", text, ge=1)),
        "accept_new_interface": _FormField(bool, accept),
    }
    return Form(loaded, fields)


def _training_fields(loaded: LoadedRecipe) -> dict[str, _FormField]:
    train, last = loaded.recipe.train, loaded.stages[-1]
    staged = "stages" in loaded.written
    at = f"stages.{last.index}.train" if staged else "train"
    of = f" of the last stage, {last.name}" if staged else ""
    length = f"{train.steps} steps" if train.steps else f"{train.last_epoch} epochs"
    # A cyclic scheduler sets the rate itself, and ignores the optimizer's.
    peak = train.scheduler.args.get("max_lr") if train.scheduler else None
    rate = peak or train.optimizer.args.get("lr")
    optimizers = f"{at}.optimizer.args.lr"
    rate_key = f"{at}.scheduler.args.max_lr" if peak else optimizers
    what = "The scheduler's peak rate" if peak else "The optimizer's rate"
    shown = rate if isinstance(rate, int | float) else "the recipe's"
    epochs = _field("Epochs", f"Passes over the data{of}. Leave it empty for {length}.", ge=1)
    steps = _field("Steps", f"Optimizer updates{of}, in place of epochs.", ge=1)
    learning_rate = _field("Learning rate", f"{what}{of}. Leave it empty for {shown}.", gt=0)
    return {
        "epochs": _FormField(int, epochs, f"{at}.epochs"),
        "steps": _FormField(int, steps, f"{at}.steps"),
        "learning_rate": _FormField(float, learning_rate, rate_key, optimizers if peak else None),
    }


def _formats_field(usual: Any) -> _FormField:
    shown = usual if isinstance(usual, str) else " and ".join(usual) or "none"
    text = f"What to export. Leave it empty for {shown}."
    return _FormField(list[Format], _field("Formats", text), "export.formats")


def _overrides_field(loaded: LoadedRecipe, example: str) -> _FormField:
    allowed = "".join(f", {key}" for key in loaded.recipe.trigger.allow)
    text = f"Each is key.path=value, such as {example}. Only numbers and choices may be set"
    text += f", and these keys: {allowed[2:]}." if allowed else "."
    override = Annotated[str, Field(json_schema_extra={"not": _credential_schema(loaded)})]
    return _FormField(list[override], _field("Overrides", text, max_length=100))


def _credential_schema(loaded: LoadedRecipe) -> dict[str, Any]:
    """Prefect stores a flow run's parameters in the clear, unless its schema refuses them first."""
    plain = [key for key in loaded.recipe.trigger.allow if not is_secret_name(key.split(".")[-1])]
    # JSON Schema's patterns have no flag for ignoring case.
    words = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", CREDENTIAL_WORDS)
    exempt = "|".join(key.replace(".", r"\.") for key in plain)
    unless = rf"^(?!\s*(stages\.\d+\.)?({exempt})\s*=[^=]*$)" if plain else "^"
    return {
        "description": "a credential, which Prefect would store: use a variable in the recipe",
        "pattern": rf"{unless}[\s\S]*({words})(_\w{{1,40}})?\s*=\s*[^$\s]|://[^/\s:]*:[^$/\s][^/\s]*@",
    }


def _field(title: str, description: str, **bounds: Any) -> Any:
    return Field(None, title=title, description=description, **bounds)


def _refuse_ignored(loaded: LoadedRecipe, settings: Sequence[_Override]) -> None:
    """Refuse a value of a form that another of its values, or every stage, would override."""
    stages = _stages(loaded, settings)
    for setting in settings:
        others = [each for each in settings if each is not setting]
        rivals = [e for e in others if e.replaces == setting.key and e.value != setting.value]
        if not _holds(setting, stages):
            if not _holds(setting, _stages(loaded, [setting])):
                last = f"stages.{len(loaded.stages) - 1}.{setting.key}"
                problem = f"every stage has its own; set one, such as {last}"
                raise RecipeError(f"{setting.label}: {problem}")
            rivals = [
                other for other in others if not _holds(setting, _stages(loaded, [setting, other]))
            ] or others
        if rivals:
            raise RecipeError(
                f"{setting.label} contradicts {rivals[0].label}, which would win; give only one"
            )


def _stages(loaded: LoadedRecipe, settings: Sequence[_Override]) -> list[dict[str, Any]]:
    """The recipe as each stage would see it. Each keeps the list `stages` too."""
    texts = [each.text for each in settings]
    data = reduce(override, texts, Document(loaded.written, {})).data
    return [merge(data, stage) for stage in data.get("stages") or [{}]]


def _holds(setting: _Override, stages: Sequence[dict[str, Any]]) -> bool:
    wanted = setting.value
    found: Sequence[Any] = stages
    for key in setting.path:
        found = [children(each).get(key) for each in found]
    # One value may stand for a list of one.
    return any(each in (wanted, [wanted]) or [each] == wanted for each in found)
