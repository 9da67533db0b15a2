"""TensorFlow checkpoints. Only variables are read: no graph is loaded."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from trainrelay.errors import DataError
from trainrelay.extras import require
from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start.readers import keras, limits
from trainrelay.warm_start.readers.base import FileHead, WeightsReader, to_tensor
from trainrelay.warm_start.weights import Weights

_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_BY_POSITION = re.compile(r"(^|/)(layer_with_weights-\d+|(_\w+|\w*variables|layers)/\d+)(/|$)")


class TensorFlowReader(WeightsReader):
    endings = (".index",)

    def recognizes(self, head: FileHead) -> bool:
        start = head.first_bytes
        if head.suffix == ".index" and (len(start) < 6 or start[:2] != b"\0\0" or start[3] != 8):
            raise DataError(f"{head.source} is not the index of a TensorFlow checkpoint")
        return bool(re.fullmatch(r"\.index|\.data-\d{5}-of-\d{5}", head.suffix))

    def shards(self, path: Path) -> list[str]:
        if path.suffix != ".index":
            raise DataError(f"{path} is a shard; name {path.stem}.index in warm_start.from")
        # TensorFlow opens no index without its shards, and a server lists no folder. The index is
        # an uncompressed table whose first record has an empty key, and then the number of shards.
        with path.open("rb") as file:
            low, high = file.read(6)[4:]
        count = low if low < 128 else low - 128 + (high << 7)
        return [f"{path.stem}.data-{shard:05}-of-{count:05}" for shard in range(count)]

    def read(self, path: Path, settings: WarmStartConfig) -> Weights:
        return _read_checkpoint(path, self.shard_paths(path))


def _read_checkpoint(index: Path, shards: list[Path]) -> Weights:
    reader = require("tensorflow", "tensorflow").train.load_checkpoint(str(index.with_suffix("")))
    dtypes, shapes = reader.get_variable_to_dtype_map(), reader.get_variable_to_shape_map()
    keys = sorted(
        key
        for key, dtype in dtypes.items()
        if (dtype.is_floating or dtype.is_integer or dtype.is_bool) and ".OPTIMIZER_SLOT" not in key
    )
    limits.check_unpacked(index, sum(math.prod(shapes[k]) * dtypes[k].size for k in keys), shards)
    own_names = _own_names(reader)
    variables = {}
    for key in keys:
        # Attributes name a variable as PyTorch would. A position in a list of Keras's says nothing.
        name = own_names.get(key) if _BY_POSITION.search(key) else None
        name = name or re.sub(r"(^|/)_(?=\w+$)", r"\1", key.removesuffix(_VALUE))
        variables[name] = to_tensor(reader.get_tensor(key))
    return keras.from_variables(variables)


def _own_names(reader: Any) -> dict[str, str]:
    """The names that variables were created with, where no two share one."""
    if not reader.has_tensor(_GRAPH):
        return {}
    messages = require("tensorflow.core.protobuf.trackable_object_graph_pb2", "tensorflow")
    graph = messages.TrackableObjectGraph.FromString(reader.get_tensor(_GRAPH))
    names = {
        attribute.checkpoint_key: attribute.full_name
        for node in graph.nodes
        for attribute in node.attributes
    }
    uses = Counter(names.values())
    return {key: name for key, name in names.items() if uses[name] == 1}
