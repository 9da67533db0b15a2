"""The kinds of value that a recipe's keys take."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def matching(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"should be {expected}")
        return text

    return AfterValidator(check)


NO_BOOLEAN = BeforeValidator(_no_boolean)
ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
AS_TEXT = BeforeValidator(lambda value: str(value) if type(value) is int else value)
UNIQUE = AfterValidator(lambda values: list(dict.fromkeys(values)))
Count = Annotated[int, NO_BOOLEAN, Field(ge=0)]
Positive = Annotated[int, NO_BOOLEAN, Field(ge=1)]
Amount = Annotated[float, NO_BOOLEAN, Field(gt=0)]
NonNegative = Annotated[float, NO_BOOLEAN, Field(ge=0)]
Share = Annotated[float, NO_BOOLEAN, Field(gt=0, lt=1)]
ImportPath = Annotated[str, matching(r"\w+(\.\w+)*:\w+(\.\w+)*", "written as module:name")]
# MLflow takes the name for a model and puts it in `models:/NAME@ALIAS`.
Name = Annotated[
    str,
    AS_TEXT,
    matching(
        r"\w([^/\\:@%?#\x00-\x1f]{0,126}[^/\\:@%?#\s\x00-\x1f])?",
        "up to 128 characters that start with a letter or digit, without / \\ : @ % ? or #",
    ),
]
Alias = Annotated[
    str,
    matching(
        r"(?i)(?!(latest|v\d+)$)[a-z0-9_-]{1,64}",
        "letters, digits, - and _, and neither latest nor v and a number",
    ),
]
