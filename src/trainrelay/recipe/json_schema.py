"""A JSON Schema of recipe files, for editors."""

from typing import Any

from trainrelay.recipe.load import STAGE_KEYS
from trainrelay.recipe.schema import Recipe

# Any value may be removed, or be read from the environment.
_ALWAYS = [{"type": "null"}, {"type": "string", "pattern": r"\$\{"}]
_SHORT_FORMS = {
    "ema": ["boolean", "number"],
    "output": ["string"],
    "optimize": ["boolean", "string"],
}


def json_schema() -> dict[str, Any]:
    """Looser than `Recipe`, since a file may leave keys to its base, a stage or an override."""
    schema = Recipe.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        section.pop("required", None)
        for name, key in section.get("properties", {}).items():
            section["properties"][name] = _loosened(name, key)
    keys = schema["properties"]
    stage = {name: keys[name] for name in STAGE_KEYS}
    keys["extends"] = {"type": "string", "description": "The recipe that this one changes."}
    keys["stages"] = {
        "type": ["array", "null"],
        "description": "Trainings in a row. Each starts from the best of the one before.",
        "items": {"type": "object", "properties": stage, "additionalProperties": False},
    }
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | schema | {"title": "trainrelay recipe", "description": "A recipe's keys."}


def _loosened(name: str, key: dict[str, Any]) -> dict[str, Any]:
    notes = {each: key.pop(each) for each in ("description", "default") if each in key}
    key.pop("title", None)
    choices = [each for each in key.get("anyOf", [key]) if each not in _ALWAYS]
    # One value may stand for a list of one.
    choices += [each["items"] for each in choices if each.get("items")]
    choices += [{"type": kind} for kind in _SHORT_FORMS.get(name, ())]
    return notes | {"anyOf": [*choices, *_ALWAYS]}
