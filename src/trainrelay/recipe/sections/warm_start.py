"""The `warm_start` section of a recipe."""

import os
import re
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import unquote

from pydantic import ConfigDict, Field, field_validator, model_validator

from trainrelay.recipe.sections.base import Section, option
from trainrelay.recipe.sections.values import AS_TEXT

_HUB = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.+))?")
_VERSION = re.compile(r"models:/([^/@]+)(?:@([\w-]+)|/([0-9]+))")


class VersionAddress(NamedTuple):
    model: str
    alias: str | None
    number: str | None


def version_address(source: str) -> VersionAddress | None:
    found = _VERSION.fullmatch(source)
    return VersionAddress(*found.groups()) if found else None


class HubAddress(NamedTuple):
    repository: str
    revision: str | None
    file: str | None


def hub_address(source: str) -> HubAddress | None:
    if not (found := _HUB.fullmatch(source)):
        return None
    return HubAddress(found[1], found[2] and unquote(found[2]), found[3])


class NamedModel(Section):
    """A model as `from_pretrained` takes it, so that one variable can name it for both."""

    model: Annotated[str, AS_TEXT] = Field(min_length=1, description="A Hub name, or a folder.")
    owner: str | None = option(None, "The owner on the Hub, if the name has none.")

    def address(self) -> str:
        name = self.model
        if name.startswith(("/", "./", "../", "~")) or os.path.isdir(name):  # noqa: PTH112
            return name
        if "/" not in name and not self.owner:
            raise ValueError("needs a Hub name such as owner/name, or a folder such as ./name")
        return f"hf://{name if '/' in name else f'{self.owner}/{name}'}"


class WarmStartConfig(Section):
    # `from` is a keyword, so the field has another name; a dumped recipe must still load.
    model_config = ConfigDict(serialize_by_alias=True)

    source: str = Field(
        alias="from",
        min_length=1,
        description="A file or folder, an http(s) URL, hf://owner/name[@revision][/file], "
        "run:RUN[@best|@latest|@STEP] or models:/NAME@alias. {model: NAME} is a Hub name or a "
        "folder.",
    )
    sha256: str | None = option(
        None, "The digest that the weights must have.", pattern=r"^[0-9a-fA-F]{64}$"
    )
    entry: str | None = option(
        None, "The entry of a wrapped file that holds the tensors, such as teacher."
    )
    layout: Literal["nhwc", "hwio"] | None = option(
        None,
        "How the file stores kernels, if not as PyTorch does: nhwc is (out, height, "
        "width, in), and hwio is TensorFlow's (height, width, in, out).",
    )
    into: str = option(
        "", "The sub-module to load. The rest of the model keeps its initial values."
    )
    rename: dict[str, str] = option({}, "Text to replace in the file's keys, rule after rule.")
    modules: dict[str, str | list[str]] = option(
        {},
        "Sub-modules of the file, each with the sub-module or sub-modules of the "
        "model that it fills.",
    )
    allow_missing: list[str] = option(
        [],
        "Sub-modules or tensors of the model that keep their initial values if the "
        "file lacks them or has another shape. * matches any text.",
    )
    state: bool = option(
        False, "Also take over the optimizer's state, the EMA, the step and the best value."
    )
    optional: bool = option(
        False, "Start from the model's initial values if models:/NAME@ALIAS names no version yet."
    )

    @model_validator(mode="after")
    def _fits_the_source(self) -> Self:
        version = version_address(self.source)
        if self.optional and not (version and version.alias):
            raise ValueError("may be optional only with from: models:/NAME@ALIAS")
        if self.state and version:
            raise ValueError("cannot take state from a version, which holds only weights; use run:")
        return self

    @field_validator("source", mode="before", json_schema_input_type=str | NamedModel)
    @classmethod
    def _as_address(cls, source: Any) -> Any:
        return NamedModel.model_validate(source).address() if isinstance(source, dict) else source

    @field_validator("source")
    @classmethod
    def _known_source(cls, source: str) -> str:
        if source.startswith("models:") and not version_address(source):
            raise ValueError("should be models:/NAME@ALIAS or models:/NAME/VERSION")
        scheme, separator, _ = source.partition("://")
        if "${" in source or not separator or scheme in ("http", "https"):
            return source
        if scheme != "hf":
            raise ValueError(f"cannot read {scheme}:// addresses; use a path or an http(s) URL")
        if hub_address(source) is None:
            raise ValueError("write a Hub address as hf://owner/name[@revision][/file]")
        return source

    @field_validator("rename")
    @classmethod
    def _no_empty_rule(cls, rename: dict[str, str]) -> dict[str, str]:
        if "" in rename:
            raise ValueError("a rule needs text to replace; to add a prefix, use warm_start.into")
        return rename
