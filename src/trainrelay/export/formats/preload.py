"""The fork server imports this, so that no export's process repeats an exporter's first use."""

from trainrelay import torch_compat
from trainrelay.export.formats import onnx  # noqa: F401

torch_compat.warm_up_exporters()
