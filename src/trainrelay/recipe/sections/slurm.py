"""What `train.engine: slurm` asks the cluster for."""

import math
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, field_validator, model_validator

from trainrelay.recipe.sections.base import Section, option
from trainrelay.recipe.sections.values import AS_TEXT, Count, Positive
from trainrelay.secrets import credentials_in, distinctive_secrets

_SAVE_SECONDS = 120
_OWN_KEYS = {"partition": "partition", "nodes": "nodes", "gpus-per-node": "gpus_per_node"}
_OWN_KEYS |= {"gpus": "gpus_per_node", "time": "minutes", "signal": "save_seconds"}
# With one of these the flow could not find its job, hear from it, or be the only one to retry it.
_RESERVED = re.compile(
    r"job-name|output|error|open-mode|export(-file)?|ntasks.*|gpus-per-task|array|(no-)?requeue"
    r"|no-kill|clusters?|wrap|wait|parsable|quiet|test-only|help|usage|version"
)


def _fit_for_script(text: str) -> str:
    if not text.isprintable():  # A line break would end the comment that holds the option.
        raise ValueError("should be one line of text")
    if credentials_in(text) or any(each in text for each in distinctive_secrets()):
        raise ValueError("holds a credential, and other users of the cluster can read it there")
    return text


def _flag_or_text(value: Any) -> Any:
    if isinstance(value, dict | list):
        raise ValueError("should be text, a number, or true for an option without a value")
    return value if value is None or isinstance(value, bool) else _fit_for_script(str(value))


_Text = Annotated[str, AS_TEXT, AfterValidator(_fit_for_script)]


class SlurmConfig(Section):
    partition: _Text | None = None
    nodes: Positive | None = option(None, "By default, as many as the processes need GPUs.")
    gpus_per_node: Count = 0
    gpu_type: _Text | None = option(None, "Such as a100.")
    cpus_per_process: Positive | None = option(None, "By default, 1 and data.workers.")
    minutes: Positive | None = option(None, "Each job's time limit; by default the partition's.")
    save_seconds: Positive | None = option(
        None,
        "Saving begins this long before the limit: 120, or a quarter of a short limit.",
        le=65535,
    )
    folder: str | None = option(None, "For the jobs' files; the nodes must share it.")
    options: dict[str, Annotated[Any, BeforeValidator(_flag_or_text)]] = option(
        {}, "More of sbatch's long options: {account: vision, mem: 64G, exclusive: true}."
    )

    @field_validator("options")
    @classmethod
    def _long_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        given = {name.replace("_", "-"): value for name, value in options.items()}
        for name in given:
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise ValueError(f"has {name!r}; write sbatch's long option without its dashes")
            if name in _OWN_KEYS:
                raise ValueError(f"has {name}; use train.slurm.{_OWN_KEYS[name]}")
            if _RESERVED.fullmatch(name):
                raise ValueError(f"has {name}, which is trainrelay's to decide; remove it")
        return {name: value for name, value in given.items() if value not in (None, False)}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.minutes and self.seconds_to_save >= 60 * self.minutes:
            raise ValueError("leaves no time to train: save_seconds takes all of minutes")
        if self.gpu_type and not self.gpus_per_node:
            raise ValueError("has gpu_type, which needs gpus_per_node")
        return self

    @property
    def seconds_to_save(self) -> int:
        return self.save_seconds or min(_SAVE_SECONDS, 15 * (self.minutes or _SAVE_SECONDS))

    def nodes_for(self, processes: int) -> int:
        return self.nodes or math.ceil(processes / (self.gpus_per_node or processes))
