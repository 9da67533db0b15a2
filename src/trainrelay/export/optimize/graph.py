"""The full-precision graph that candidates are made from, and its layers."""

from contextlib import chdir
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from trainrelay.artifact.runner import CPU

# The input that holds the weights of each kind of layer.
_WEIGHT_INPUT = {"Conv": 1, "Gemm": 1, "MatMul": 1, "LSTM": 1, "Gather": 0}
# A scale for each channel would take up much of what so few weights can save.
_FEWEST_WEIGHTS = 256


@dataclass
class Layer:
    """An operation with constant float32 weights."""

    node: onnx.NodeProto
    weight: onnx.TensorProto
    label: str
    """The module's name where the file still tells it, and otherwise the node's."""

    @property
    def channel_axis(self) -> int:
        """The axis of the weights whose slices each get a scale of their own."""
        if self.node.op_type == "Gemm":
            return 0 if any(a.name == "transB" and a.i for a in self.node.attribute) else 1
        return 0 if self.node.op_type in ("Conv", "Gather") else 1

    def rounded_weights(self, limit: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
        """Whole numbers up to `limit`, and the scales that they are to be multiplied by."""
        weights = onnx.numpy_helper.to_array(self.weight)
        others = tuple(axis for axis in range(weights.ndim) if axis != self.channel_axis)
        scales = np.abs(weights).max(others, keepdims=True) / np.float32(limit)
        scales[scales == 0] = 1
        return np.round(weights / scales).astype(np.int8), scales


class SourceGraph:
    """The file that passed the gate, with its constants and batch norms folded."""

    def __init__(self, file: Path, scratch: Path) -> None:
        self.file, self.scratch = file, scratch
        self.is_large = file.with_name(f"{file.name}.data").exists()
        """Whether its weights lie in a second file."""

    @cached_property
    def folded_file(self) -> Path:
        self.optimize_offline(path := self.scratch / "folded.onnx", "ORT_ENABLE_BASIC", CPU)
        model = onnx.load(path)
        # The quantizers choose nodes by name, and ONNX asks for no name at all.
        for number, node in enumerate(model.graph.node):
            node.name = f"{node.name or node.op_type}_{number}"
        self.save(model, path)
        return path

    @cached_property
    def model(self) -> onnx.ModelProto:
        return onnx.load(self.folded_file)

    def copy(self) -> onnx.ModelProto:
        (model := onnx.ModelProto()).CopyFrom(self.model)
        return model

    @cached_property
    def layers(self) -> list[Layer]:
        graph, layers = self.model.graph, []
        constants = {each.name: each for each in graph.initializer}
        added = {node.input[0]: node.input[1] for node in graph.node if node.op_type == "Add"}
        for node in graph.node:
            if node.domain or node.op_type not in _WEIGHT_INPUT:
                continue
            weight = constants.get(node.input[_WEIGHT_INPUT[node.op_type]])
            if weight is None or weight.data_type != onnx.TensorProto.FLOAT:
                continue
            is_matrix = len(weight.dims) == 2 or node.op_type in ("Conv", "LSTM")
            if is_matrix and np.prod(weight.dims) >= _FEWEST_WEIGHTS:
                names = [weight.name, *node.input[2:3], added.get(node.output[0], "")]
                modules = (n.rpartition(".")[0] for n in names if n.endswith((".weight", ".bias")))
                layers.append(Layer(node, weight, next(modules, node.name)))
        return layers

    def optimize_offline(self, path: Path, level: str, provider: str) -> None:
        """Save the graph as ONNX Runtime rewrites it at this `GraphOptimizationLevel`."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.optimized_model_filepath = str(path)
        options.add_session_config_entry("session.disable_prepacking", "1")
        if self.is_large:
            key = "session.optimized_model_external_initializers_file_name"
            options.add_session_config_entry(key, f"{path.name}.data")
        onnxruntime.InferenceSession(str(self.file), options, list(dict.fromkeys([provider, CPU])))

    def save(self, model: onnx.ModelProto, path: Path) -> None:
        # onnx appends to a file of weights, and refuses a name in the working directory.
        (data := path.with_name(f"{path.name}.data")).unlink(missing_ok=True)
        with chdir(path.parent):
            onnx.save(model, path, save_as_external_data=self.is_large, location=data.name)

    def restore_signature(self, model: onnx.ModelProto) -> None:
        """The tools rename and fix axes as they infer shapes, but callers go by the signature."""
        for side, wanted in zip((model.graph.input, model.graph.output), self._sides, strict=True):
            if list(map(_name_and_type, side)) != list(map(_name_and_type, wanted)):
                raise ValueError("the names or types of its inputs or outputs have changed")
            for value, original in zip(side, wanted, strict=True):
                value.CopyFrom(original)

    @cached_property
    def _sides(self) -> list[list[Any]]:
        graph = onnx.load(self.file, load_external_data=False).graph
        copy = onnx.GraphProto(input=graph.input, output=graph.output)  # which frees the weights
        return [list(copy.input), list(copy.output)]


def _name_and_type(value: onnx.ValueInfoProto) -> tuple[str, int]:
    return value.name, value.type.tensor_type.elem_type
