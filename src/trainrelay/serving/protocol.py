"""Reads the body of a request in MLflow's scoring protocol."""

import codecs
import io
from http import HTTPStatus
from pathlib import Path
from typing import Any

import pydantic_core

from trainrelay.artifact.processor_runtime import Arrays, RowError
from trainrelay.artifact.schema import BATCH
from trainrelay.errors import DataError
from trainrelay.serving.inputs import decode_json_cells
from trainrelay.serving.predictor import VERSION_FAULT, VersionPredictor
from trainrelay.serving.tensors import read_tensor
from trainrelay.tables.csv_file import read_csv

MAX_ROWS = 100_000
MAX_DEPTH = 200
"""It is the limit of pydantic's parser."""

_FORMS = ("dataframe_records", "dataframe_split", "instances", "inputs")
_FILE_TYPES = ("image/", "audio/", "video/", "application/octet-stream", "application/pdf")


class RequestError(Exception):
    def __init__(
        self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST, **details: Any
    ) -> None:
        super().__init__(message)
        self.status, self.details = status, {"kind": "request", "message": message, **details}

    @classmethod
    def of_row(cls, error: RowError, index: int | None = None) -> "RequestError":
        is_ours = error.kind == VERSION_FAULT
        status = HTTPStatus.INTERNAL_SERVER_ERROR if is_ours else HTTPStatus.BAD_REQUEST
        message = error.message if index is None else f"row {index}: {error}"
        return cls(message, status, kind=error.kind, field=error.field, row=index)

    def as_json(self) -> dict[str, Any]:
        """The first two keys are MLflow's, and `error` is as in `predict`."""
        return {"error_code": self.status.name, "message": str(self), "error": self.details}


def read_rows(body: bytes, content_type: str, predictor: VersionPredictor) -> list[Any]:
    """The rows as they were sent, for a version with a processor."""
    given = _decode(body, content_type, predictor)
    if isinstance(given, dict):
        are_columns = given and all(isinstance(each, list) for each in given.values())
        given = _transpose(given) if are_columns else [given]
    _check_count(len(given))
    return given


def read_tensors(body: bytes, content_type: str, predictor: VersionPredictor) -> Arrays:
    """The inputs in the signature's order, for a version without a processor."""
    given, specs = _decode(body, content_type, predictor), predictor.signature["inputs"]
    names = [spec["name"] for spec in specs]
    if isinstance(given, list) and given and all(isinstance(row, dict) for row in given):
        given = {n: [row[n] for row in given] for n in names if all(n in row for row in given)}
    elif isinstance(given, list):
        given = {names[0]: given} if len(names) == 1 else {}
    try:
        for name in names:
            if name not in given:
                problem = f"the input {name} is missing. This version has no processor, and takes"
                raise RowError("missing", name, f"{problem} the tensors {', '.join(names)}")
        tensors = [read_tensor(given[spec["name"]], spec) for spec in specs]
    except RowError as error:
        raise RequestError.of_row(error) from None
    for spec, tensor in zip(specs, tensors, strict=True):
        _check_count(dict(zip(spec["shape"], tensor.shape, strict=True)).get(BATCH, 1))
    return tensors


def _decode(
    body: bytes, content_type: str, predictor: VersionPredictor
) -> list[Any] | dict[str, Any]:
    media_type, field = content_type.partition(";")[0].strip().lower(), predictor.bytes_field
    if media_type == "application/json":
        return _from_json(body)
    if media_type == "text/csv":
        return _from_csv(body, predictor)
    if field and media_type.startswith(_FILE_TYPES):
        return [{field: body}]
    known = "application/json or text/csv" + (", or a file's, as image/jpeg" if field else "")
    raise RequestError(f"the Content-Type should be {known}", HTTPStatus.UNSUPPORTED_MEDIA_TYPE)


def _from_json(body: bytes) -> list[Any] | dict[str, Any]:
    try:
        sent = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8), cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise RequestError(f"the body is nested deeper than {MAX_DEPTH} levels") from None
        raise RequestError(f"the body is not JSON in UTF-8: {error}") from None
    forms = [form for form in _FORMS if form in sent] if isinstance(sent, dict) else []
    if len(forms) != 1:
        raise RequestError(f"the body should be an object with one of {', '.join(_FORMS)}")
    match forms[0], sent[forms[0]]:
        case "dataframe_split", {"columns": list(columns), "data": list(data)} if all(
            isinstance(row, list) and len(row) == len(columns) for row in data
        ):
            return [dict(zip(map(str, columns), row, strict=True)) for row in data]
        case "dataframe_split", _:
            raise RequestError("dataframe_split needs columns, and data with a value for each")
        case _, list(rows):
            return rows
        case "inputs", dict(columns):
            return columns
    raise RequestError(f"{forms[0]} should be a list")


def _from_csv(body: bytes, predictor: VersionPredictor) -> list[Any]:
    text = io.TextIOWrapper(io.BytesIO(body), "utf-8-sig", "surrogateescape")
    try:
        _, rows = read_csv(Path("the body"), text, list(predictor.fields))
    except DataError as error:
        raise RequestError(str(error)) from None
    found = []
    for line, cells, problem in decode_json_cells(rows, predictor.fields):
        if problem:
            raise RequestError(f"line {line}: {problem}")
        found.append(cells)
        _check_count(len(found))
    return found


def _transpose(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    if len({len(values) for values in columns.values()}) > 1:
        raise RequestError("the columns of inputs should be of equal length")
    _check_count(max(map(len, columns.values())))
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _check_count(rows: int) -> None:
    if rows > MAX_ROWS:
        limit = f"a request may hold at most {MAX_ROWS:,} rows"
        raise RequestError(limit, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
