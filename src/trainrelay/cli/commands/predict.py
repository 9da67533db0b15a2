"""`trainrelay predict`, which imports neither torch nor Prefect."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

from cyclopts import Parameter, validators

from trainrelay.cli.console import console_display
from trainrelay.cli.options import Json
from trainrelay.cli.result import CommandResult, as_trainrelay_error
from trainrelay.cli.row_progress import with_progress
from trainrelay.errors import DataError, TrainrelayError, UsageError
from trainrelay.process.gc_freeze import gc_frozen
from trainrelay.tables.values import as_json_text
from trainrelay.tables.write import check_writable, write_table

if TYPE_CHECKING:
    from trainrelay.serving.reference import ModelReference

ModelAddress = Annotated[str, Parameter(help="NAME (its champion), NAME@ALIAS or NAME/VERSION.")]
BatchSize = Annotated[
    int | None,
    Parameter(
        help="Rows in one call of the model; by default up to 32.",
        validator=validators.Number(gte=1),
    ),
]


def predict(
    model: ModelAddress,
    input: Annotated[
        Path, Parameter(help="A CSV, JSON Lines or Parquet table, a file or a folder.")
    ],
    /,
    *inputs: Annotated[Path, Parameter(help="More inputs.")],
    output: Annotated[
        Path | None,
        Parameter(
            alias="-o",
            help="A .csv, .tsv, .jsonl, .json or .parquet file. By default JSON Lines are printed.",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        Parameter(help="A column to copy beside each prediction. Repeat it for several."),
    ] = None,
    batch_size: BatchSize = None,
    json: Json = False,
) -> CommandResult:
    paths = [input, *inputs]
    for path in paths:
        if not path.exists():
            raise UsageError(f"there is no file or folder {path}")
    if output:
        check_writable(output)
    assert sys.__stdout__ is not None
    # What a processor prints must not get among the predictions.
    with console_display(), redirect_stdout(sys.stderr):
        reference = parse_reference(model)
        from trainrelay.serving.inputs import SampleReader
        from trainrelay.serving.results import Results

        predictor = reference.load(reference.resolve(), spin=True)
        samples, results = (
            SampleReader(paths, predictor, keep or []),
            Results(predictor, batch_size),
        )
        if output and samples.holds(output):
            raise UsageError(f"{output} is one of the inputs; write to another file")
        has_bar = bool(output) or not sys.__stdout__.isatty()
        batches = with_progress(results.batches(samples), lambda: samples.share_read, has_bar)
        error = None
        if output:
            write_table(output, chain.from_iterable(batches), last="error")
        else:
            error = _print_rows(batches, sys.__stdout__, json)
    name, version, count = reference.model.name, predictor.version, results.count
    data = {"model": name, "version": version, "rows": count, "failed": results.failed}
    if results.failed and not error:
        error = DataError(f"{results.failed:,} of {count:,} rows got an error and no prediction")
    if not output:
        return CommandResult(data, error=error, is_continued=json)
    text = f"wrote {count:,} rows to {output}, from version {version} of {name}"
    return CommandResult(data | {"output": str(output.absolute())}, text, error)


def parse_reference(text: str) -> "ModelReference":
    """Most of the start goes to importing MLflow, and a third of that would go to the collector."""
    with gc_frozen():
        from trainrelay.serving.reference import ModelReference

        reference = ModelReference.parse(text)
        reference.resolve()
    return reference


def _print_rows(
    batches: Iterator[list[dict[str, Any]]], stdout: TextIO, as_json: bool
) -> TrainrelayError | None:
    """An error is returned and not raised, so that the JSON object is finished all the same."""
    out, separator = stdout.buffer, ""  # JSON is UTF-8, whatever the locale
    try:
        out.write(b'{"predictions": [' if as_json else b"")
        for batch in batches:
            lines = map(as_json_text, batch)
            text = separator + ", ".join(lines) if as_json else "\n".join(lines) + "\n"
            out.write(text.encode())
            separator = ", "
            out.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        return None
    except BaseException as error:
        return as_trainrelay_error(error)
    finally:
        with suppress(OSError):
            out.write(b"], " if as_json else b"")
    return None
