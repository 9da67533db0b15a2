"""Pickles, read without importing or calling anything that they name.

Trainers put more than tensors in their files: NumPy values, arguments, configuration objects. Each
such name has a stand-in here that only keeps data. Any other name makes the file refused.
"""

import io
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from trainrelay import torch_compat
from trainrelay.errors import DataError
from trainrelay.warm_start.readers import limits, pickle_opcodes
from trainrelay.warm_start.readers.base import ZIP_MAGIC, to_tensor

# The older format pickles a magic number, a version, facts of the machine, the value and its keys.
_PICKLES_IN_OLD_FORMAT = 5


def load_torch(path: Path) -> Any:
    """What `torch.save` wrote."""
    # An open file, because torch.load goes by the name where that ends in .safetensors.
    with path.open("rb") as file:
        loaded = _torch_load(file, path, "torch.load(FILE, 'cpu', weights_only=False)")
    return _to_plain(loaded, path)


def load_plain(path: Path) -> Any:
    """What `pickle.dump` wrote, in Python 2 or 3."""
    load = "pickle.load(open(FILE, 'rb'))"
    stand_ins = {
        **_STAND_INS,
        **_PLAIN_STAND_INS,
        # torch's own function would unpickle these bytes with no restriction.
        "torch.storage._load_from_bytes": lambda data: _torch_load(io.BytesIO(data), path, load),
    }

    class RestrictedUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            module = "builtins" if module == "__builtin__" else module
            if stand_in := stand_ins.get(f"{module}.{name}"):
                return stand_in
            raise _refusal(path, f"it calls for {module}.{name}", load)

    with path.open("rb") as file:
        pickle_opcodes.check(file, path.stat().st_size, path)
        file.seek(0)
        return _to_plain(RestrictedUnpickler(file, encoding="latin1").load(), path)


def _torch_load(file: IO[bytes], path: Path, load: str) -> Any:
    _check_torch_file(file, path)
    file.seek(0)
    allowed: list[Any] = [(stand_in, name) for name, stand_in in _STAND_INS.items()]
    with torch.serialization.safe_globals(allowed), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            cause = f"it calls for {named[1]}" if named else "it is not a pickle of plain data"
            raise _refusal(path, cause, load) from None


def _check_torch_file(file: IO[bytes], path: Path) -> None:
    size = path.stat().st_size
    if file.read(len(ZIP_MAGIC)) != ZIP_MAGIC:
        file.seek(0)
        for _ in range(_PICKLES_IN_OLD_FORMAT):
            pickle_opcodes.check(file, size, path)
        return
    with zipfile.ZipFile(file) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise _refusal(path, "it is a TorchScript program", "torch.jit.load(FILE)")
        for member in archive.infolist():
            if member.filename.lower().endswith("/data.pkl"):
                if member.file_size > limits.MAX_EXPANSION * size:
                    limit = f"the limit of {limits.MAX_EXPANSION} times the file's size"
                    raise limits.exceeded(path, f"its pickle unpacks to more than {limit}")
                del member.CRC  # or it is checked, and torch.save can be told to write none
                pickle_opcodes.check(io.BytesIO(archive.read(member)), member.file_size, path)


def _refusal(path: Path, cause: str, load: str) -> DataError:
    return DataError(
        f"refused {path}: {cause}, so loading it could run code. If you trust it, convert it "
        "where its own code is installed, and start from the new file:\n"
        f"  loaded = {load.replace('FILE', repr(str(path)))}\n"
        "  # Take the model's tensors: loaded.state_dict(), or an entry such as loaded['model'].\n"
        "  torch.save(dict(tensors), 'weights.pt')"
    )


class _Converted(NamedTuple):
    plain: Any
    values: int
    depth: int


def _to_plain(loaded: Any, path: Path) -> Any:
    """Dicts, lists and tensors, safe to walk as a tree. A shared part counts at each use."""
    done: dict[int, _Converted] = {}
    tensor_bytes: dict[int, int] = {}
    repeated = 0

    def visit(value: Any, level: int) -> _Converted:
        nonlocal repeated
        if isinstance(value, _ArrayStandIn):
            value = value.tensor
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
            tensor_bytes[id(value)] = value.numel() * value.element_size()
        if not isinstance(value, dict | list | tuple):
            return _Converted(value, 1, 0)
        if part := done.get(id(value)):
            limits.check_repeats(path, repeated := repeated + part.values - 1)
            limits.check_depth(path, level + part.depth)
            return part
        limits.check_depth(path, level + 1)  # which also ends a list that holds itself
        items, values, depth = [], 1, 0
        for item in value.values() if isinstance(value, dict) else value:
            inner = visit(item, level + 1)
            items.append(inner.plain)
            values, depth = values + inner.values, max(depth, inner.depth)
        plain = dict(zip(value, items, strict=True)) if isinstance(value, dict) else items
        done[id(value)] = _Converted(plain, values, depth + 1)
        return done[id(value)]

    plain = visit(loaded, 0).plain
    limits.check_unpacked(path, sum(tensor_bytes.values()))
    return plain


class _DictStandIn:
    """Any object that only describes the training: it becomes a dict."""

    def __new__(cls, *_: Any) -> Any:
        # The one type that torch's reader lets a file give both items and attributes.
        return OrderedDict()


class _DtypeStandIn:
    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


class _ArrayStandIn:
    """NumPy's own unpickling would let a file make an array of raw object pointers."""

    tensor: torch.Tensor | None = None  # A pickle fills it in after making references to it.

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.tensor = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(
    data: Any, dtype: _DtypeStandIn, shape: Any, order: Any, axes: Any = None
) -> torch.Tensor | None:
    if np.dtype(dtype.code).kind not in "biufc":
        return None
    flat = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype.code)
    if axes is not None:
        return to_tensor(flat.reshape(shape).transpose(axes))
    return to_tensor(flat.reshape(shape, order=order))


_AS_DICTS = {
    "argparse": "Namespace",
    "builtins": "bool dict float frozenset getattr int list object range slice str tuple",
    "collections": "defaultdict",
    "datetime": "date datetime timedelta",
    "easydict": "EasyDict",
    "fvcore.common.config": "CfgNode",
    "lightning.fabric.utilities.data": "AttributeDict",
    "lightning.pytorch.utilities.parsing": "AttributeDict",
    "lightning_fabric.utilities.data": "AttributeDict",
    "mmcv.utils.config": "ConfigDict",
    "mmengine.config.config": "ConfigDict",
    "mmengine.logging.history_buffer": "HistoryBuffer",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode PathNode StringNode",
    "pathlib": "Path PosixPath WindowsPath",
    "pathlib._local": "PosixPath WindowsPath",
    "pytorch_lightning.callbacks.early_stopping": "EarlyStopping",
    "pytorch_lightning.callbacks.model_checkpoint": "ModelCheckpoint",
    "pytorch_lightning.utilities.parsing": "AttributeDict",
    "torch.torch_version": "TorchVersion",
    "types": "SimpleNamespace",
    "typing": "Any",
    "yacs.config": "CfgNode",
}
_NUMPY: dict[str, Callable[..., Any]] = {
    "multiarray._reconstruct": _ArrayStandIn,
    "multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C"),
    "numeric._frombuffer": _from_buffer,
}
_STAND_INS: dict[str, Any] = {
    **{f"{path}.{name}": _DictStandIn for path in _AS_DICTS for name in _AS_DICTS[path].split()},
    **{f"numpy.{core}.{name}": _NUMPY[name] for core in ("core", "_core") for name in _NUMPY},
    "numpy.ndarray": _ArrayStandIn,
    "numpy.dtype": _DtypeStandIn,
    "builtins.bytes": lambda: b"",
}
# What torch's reader knows by itself. Functions are wrapped, as a pickle can set their attributes.
_PLAIN_STAND_INS: dict[str, Callable[..., Any]] = {
    "builtins.set": _DictStandIn,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor_v2": lambda storage, offset, size, stride, *_: (
        torch_compat.rebuild_tensor(storage, offset, size, stride)
    ),
}
