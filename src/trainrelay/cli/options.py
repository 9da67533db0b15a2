"""Options that several commands take."""

from typing import Annotated

from cyclopts import Parameter

Json = Annotated[bool, Parameter(help="Print one JSON object and nothing else.")]
"""Every command declares it, so that its help lists it. `run_and_exit` acts on it."""
Overrides = Annotated[str, Parameter(help="Changes to the recipe, as key.path=value.")]
RecipeName = Annotated[
    str, Parameter(help="A recipe's path, or a ready one's name, such as digits.")
]
RunName = Annotated[str, Parameter(help="An MLflow run id, an --id, or the run's name.")]
ModelName = Annotated[str, Parameter(help="The registered model.")]
AcceptNewInterface = Annotated[
    bool, Parameter(help="Let the alias move between a version that takes tensors and one of rows.")
]
