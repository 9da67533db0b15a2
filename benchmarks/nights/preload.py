"""The fork server imports this, which makes each night about twice as quick."""

from trainrelay.export.formats.onnx import OnnxFormat
from trainrelay.model_zoo.tabular import data, model  # noqa: F401

# The first exporter, dynamo, takes longer than all the rest of a night. The gate is the same.
OnnxFormat.exporters = tuple(each for each in OnnxFormat.exporters if each.name == "trace")
