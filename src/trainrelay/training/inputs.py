"""Records on the run what goes into its model: the data sets, and the libraries."""

import json
import re
from typing import Any

from trainrelay.recipe.code.builder import Builder
from trainrelay.runs import provenance
from trainrelay.runs.context import PREPARED, RunContext
from trainrelay.store.base import DataInput, key_of
from trainrelay.training.preflight.probe import SampleSummary


def record_inputs(
    context: RunContext, builder: Builder, described: dict[str, dict[str, Any]]
) -> None:
    """Call it once all is built. `described` has what `same_data.describe` says of each set."""
    prepared = context.stored(PREPARED) if builder.recipe.data.prepare else None
    files = prepared.get("digest") if isinstance(prepared, dict) else None
    inputs = []
    for key, facts in described.items():
        if facts:
            code, rows = getattr(builder.recipe.data, key), re.match(r"\d+", facts["fingerprint"])
            digest = key_of(json.dumps([facts["fingerprint"], files or _sketch(facts["samples"])]))
            count = int(rows[0]) if rows else None
            inputs.append(DataInput(key, code.target or code.ref, digest[:16], count))
    context.run.set_inputs(inputs)
    context.run.set_tags(provenance.imported_library_tags(context.loaded))


def _sketch(samples: dict[str, SampleSummary]) -> list[str]:
    """Few digits count, since another processor may round a transform's result differently."""
    return [f"{each.exact} {each.projections[0]:.3g}" for each in samples.values()]
