"""What MLflow loads for a version that has a processor, or that was validated on CUDA.

A version holds a copy of this file and of the two that it imports, so it imports no trainrelay.
"""

import json
from pathlib import Path
from typing import Any

import mlflow.onnx
import onnxruntime
import pandas as pd  # type: ignore[import-untyped, unused-ignore]
from mlflow.exceptions import MlflowException

from .processor_runtime import PROCESSOR_FOLDER, Arrays, Prediction, Processor, RawRow, RowError
from .providers import CPU, CUDA, fall_back_to_cpu

_LARGEST_BATCH = 32


class RowModel:
    def __init__(self, folder: Path, providers: list[Any]) -> None:
        metadata = json.loads((folder / "metadata.json").read_bytes())
        self.signature = metadata["signature"]
        # A batch larger than any that the gate has run may not fit in memory.
        self.batch_size = min(metadata["checked_sizes"].get("batch", [1])[-1], _LARGEST_BATCH)
        if metadata.get("batch_dependent"):
            self.batch_size = 1
        self.processor = Processor.load(folder / PROCESSOR_FOLDER)
        chosen = [each if isinstance(each, str) else tuple(each) for each in providers]
        self.session = onnxruntime.InferenceSession(folder / metadata["file"], providers=chosen)

    def predict(self, table: pd.DataFrame) -> list[Prediction]:
        """MLflow has made a table of the rows, and has dropped the columns that are no fields."""
        if table.columns.empty:
            problem = f"the rows have none of the fields {', '.join(self.processor.fields)}"
            raise MlflowException.invalid_parameter_value(problem)
        cells = table.astype(object).where(table.notna(), None).to_dict("records")
        rows = [self._read(row, number) for number, row in enumerate(cells)]
        size = self.batch_size
        starts = range(0, len(rows), size)
        return [each for n in starts for each in self._predict(rows[n : n + size], n)]

    def _predict(self, rows: list[RawRow], first: int) -> list[Prediction]:
        """A processor's own `predict` may refuse a row, which is then found by halving."""
        try:
            return self.processor.predict(self._run, rows, self.signature)
        except RowError as error:
            if not (half := len(rows) // 2):
                raise MlflowException.invalid_parameter_value(f"row {first}: {error}") from None
        return self._predict(rows[:half], first) + self._predict(rows[half:], first + half)

    def _read(self, row: Any, number: int) -> RawRow:
        try:
            return self.processor.read(row)
        except RowError as error:
            raise MlflowException.invalid_parameter_value(f"row {number}: {error}") from None

    def _run(self, inputs: Arrays) -> Arrays:
        names = [spec["name"] for spec in self.signature["inputs"]]
        return list(self.session.run(None, dict(zip(names, inputs, strict=True))))


def _load_pyfunc(folder: str, model_config: dict[str, Any]) -> Any:
    metadata = json.loads(Path(folder, "metadata.json").read_bytes())
    if on_cuda := model_config["providers"] != [CPU]:
        # MLflow never does this, and only torch would otherwise load the libraries that pip brings.
        onnxruntime.preload_dlls()
    model: Any
    if "processor" in metadata:
        model = RowModel(Path(folder), model_config["providers"])
        session = model.session
    else:
        model = mlflow.onnx._load_pyfunc(str(Path(folder, metadata["file"])))
        session = model.get_raw_model()
    if on_cuda and CUDA not in session.get_providers():
        fall_back_to_cpu(metadata, "ONNX Runtime could not start its CUDA provider")
    session.disable_fallback()  # or an error on the GPU would move it to the CPU for good
    return model
