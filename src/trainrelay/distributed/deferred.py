"""Weights that take no memory until FSDP shards them.

A tensor on the meta device has no values, and a model cannot be asked for them afterwards: its
constructor may draw them in any way. A `DeferredTensor` has none either, but it notes each
operation that wrote to it, with the state of the random generator. The operations run as they
come, so the constructor sees the numbers that it always did, and their results are then dropped.
Running them again gives one tensor at a time, equal to what a plain build would have made.
"""

import copy
import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from trainrelay import torch_compat, tree
from trainrelay.distributed.dtensor import RowShare

LEAST_BYTES = 1 << 16
"""Smaller tensors are made as usual."""

ReadRows = Callable[[slice], Tensor]

_aten = torch.ops.aten
_set_data: Any = Tensor.data.__set__  # type: ignore[attr-defined]
# `Module.to` assigns the result to a weight's `data`, so it is deferred only if that weight is.
_CONVERT = _aten._to_copy.default
_OVERWRITES = (_aten.uniform_, _aten.normal_, _aten.fill_, _aten.zero_, _aten.copy_)
# An initialiser works on a few tensors at a time, and these need not be made again for each step.
_KEPT = 3
_BLANK = torch.empty(0, device="cpu")
_LIBC = ctypes.CDLL(None)
_numbers = itertools.count()


class NeedsValues(RuntimeError):
    """Something was done to a deferred tensor that cannot be noted."""


@dataclass(eq=False)
class _Memory:
    """Stands for a storage."""

    nbytes: int
    calls: dict[int, "_Call"] = field(default_factory=dict)
    """All that its content depends on, by their numbers in time."""


class _Place(NamedTuple):
    memory: _Memory
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]

    def on(self, storage: UntypedStorage) -> Tensor:
        blank = torch.empty(0, dtype=self.dtype, device=storage.device)
        return blank.set_(storage, self.offset, self.shape, self.stride)

    @property
    def is_whole(self) -> bool:
        return self.shape.numel() * self.dtype.itemsize == self.memory.nbytes and all(self.stride)


def _place(tensor: Tensor, memory: _Memory) -> _Place:
    if tensor.is_conj() or tensor.is_neg():
        raise NeedsValues("it takes a lazy conjugate")
    return _Place(memory, tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())


class _Call:
    def __init__(self, func: Any, arguments: Any, read: ReadRows | None = None) -> None:
        self.func, self.read, self.default_dtype = func, read, torch.get_default_dtype()
        self.template = tree.map_tensors(lambda _: _BLANK, arguments)
        self.inputs = [
            each.place if isinstance(each, DeferredTensor) else each.detach().clone()
            for each in tree.tensors(arguments)
        ]
        self.memories = [each.memory for each in self.inputs if isinstance(each, _Place)]
        self.made: dict[int, _Memory] = {}
        """The new memory of each of its outputs that has one."""
        self.random: tuple[torch.Generator, Tensor] | None = None
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            given = (each for _, each in tree.leaves(arguments) if type(each) is torch.Generator)
            generator = next(given, torch.default_generator)
            self.random = generator, generator.get_state()

    def repeat(self, storages: dict[_Memory, UntypedStorage]) -> None:
        for memory in self.memories:
            if memory not in storages:
                storages[memory] = UntypedStorage(memory.nbytes)
        inputs = (
            e.on(storages[e.memory]) if isinstance(e, _Place) else e.clone() for e in self.inputs
        )
        args, kwargs = tree.with_tensors(self.template, inputs)
        with self._as_it_was():
            outputs = tree.tensors(self.func(*args, **kwargs))
        storages.update({each: outputs[at].untyped_storage() for at, each in self.made.items()})

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        generator, then = self.random or (torch.default_generator, None)
        now, dtype = generator.get_state(), torch.get_default_dtype()
        generator.set_state(now if then is None else then)
        torch.set_default_dtype(self.default_dtype)
        try:
            yield
        finally:
            generator.set_state(now)
            torch.set_default_dtype(dtype)


@torch.no_grad()
def _replay(memory: _Memory) -> UntypedStorage:
    calls = [memory.calls[number] for number in sorted(memory.calls)]
    last_use = {each: call for call in calls for each in (*call.memories, *call.made.values())}
    storages: dict[_Memory, UntypedStorage] = {}
    for call in calls:
        call.repeat(storages)
        storages = {k: v for k, v in storages.items() if k is memory or last_use[k] is not call}
    return storages[memory] if calls else UntypedStorage(memory.nbytes)


class DeferredTensor(Tensor):
    """It says that it is on the CPU, because initialisers skip a tensor that says `is_meta`."""

    place: _Place
    recorder: "Recorder"

    def __new__(cls, place: _Place, recorder: "Recorder") -> "DeferredTensor":
        tensor: DeferredTensor = torch_compat.make_wrapper_subclass(
            cls, place.shape, place.stride, place.offset, dtype=place.dtype, device="cpu"
        )
        tensor.place, tensor.recorder = place, recorder
        if recorder.made is not None:
            recorder.made.append(weakref.ref(tensor))
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = next(each for each in tree.tensors((args, kwargs)) if isinstance(each, cls))
        return first.recorder.run(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, DeferredTensor):
            self.recorder.refuse("it assigns values to a weight's data")
        _set_data(self, value)
        self.place = value.place

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        place = self.place._replace(memory=_Memory(self.place.memory.nbytes))
        twin = DeferredTensor(place, self.recorder).copy_(self.detach())
        vars(twin).update(copy.deepcopy(_attributes(self), memo))
        return twin.requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredTensor({tree.describe(self)})"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.recorder.refuse("it reads a weight's memory directly, as numpy() and data_ptr() do")

    numpy = tolist = data_ptr = untyped_storage = __dlpack__ = __reduce_ex__ = _refuse

    @property
    def reader(self) -> ReadRows | None:
        """What gives any of its rows, if it is a plain copy of stored weights."""
        match list(self.place.memory.calls.values()):
            case [only] if only.read and only.inputs == [self.place]:
                return only.read
        return None


class _DataGuard(TorchFunctionMode):
    """torch lets a plain tensor take a deferred one as its `data`, which leaves it no memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _set_data:
            target, value = args
            if isinstance(value, DeferredTensor) and not isinstance(target, DeferredTensor):
                value.recorder.refuse("it gives a small or lazy weight larger data")
        return func(*args, **(kwargs or {}))


class Recorder(torch_compat.TorchDispatchMode):
    """While it is `recording`, each large new tensor is deferred. `share` is this rank's rows."""

    def __init__(self, share: RowShare) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.share = share
        self.made: list[weakref.ref[DeferredTensor]] | None = []
        """None once the model is built."""
        self.problem: str | None = None
        """Kept, since the user's code may catch the error."""
        self._recent: dict[_Memory, UntypedStorage] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, args, kwargs or {})

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self, _DataGuard():
            yield

    def refuse(self, problem: str) -> NoReturn:
        self.problem = self.problem or problem
        raise NeedsValues(problem)

    def finish(self, model: nn.Module) -> None:
        """Give their values to all tensors but the model's parameters, wherever they are held."""
        if self.problem:
            raise NeedsValues(self.problem)
        alive = [each for ref in self.made or () if (each := ref()) is not None]
        self.made, self._recent = None, {}
        parameters, storages = set(model.parameters()), {}
        while alive:  # The newest first, since a view holds on to its base.
            if (tensor := alive.pop()) not in parameters:
                if (memory := tensor.place.memory) not in storages:
                    storages[memory] = _replay(memory)
                torch.utils.swap_tensors(tensor, _like(tensor, tensor.place.on(storages[memory])))

    def stored(self, shape: Sequence[int], dtype: torch.dtype, read: ReadRows) -> Tensor:
        """A tensor whose rows are read when they are needed."""
        meta = torch.empty(shape, dtype=dtype, device="meta")
        tensor = DeferredTensor(_place(meta, _Memory(meta.nbytes)), self)
        self._note_reader(tensor, read)
        return tensor

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = tree.tensors((args, kwargs))
        deferred = [each for each in tensors if isinstance(each, DeferredTensor)]
        written = torch_compat.written_tensors(func, args, kwargs)
        keeps_kind = written or func.is_view or func is _CONVERT
        if not deferred and (keeps_kind or not all(map(_is_small, tensors))):
            return func(*args, **kwargs)
        is_set = func is _aten.set_.source_Tensor and len(deferred) == 2  # as parametrizations do
        if is_set and args[0].place[1:] == args[1].place[1:]:
            args[0].place = args[1].place
            return args[0]
        if deferred and (func.namespace != "aten" or torch.Tag.inplace_view in func.tags):
            self.refuse(f"it calls {func} on a weight")
        if func.is_view:
            return self._view(func, args, kwargs)
        if func is _aten.copy_.default and self._copies_later(args[0], args[1]):
            return args[0]
        return self._execute(func, (args, kwargs), deferred, written)

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        memory = args[0].place.memory
        storage = UntypedStorage(memory.nbytes, device="meta")
        views = func(args[0].place.on(storage), *args[1:], **kwargs)
        if any(each.untyped_storage() is not storage for each in tree.tensors(views)):
            self.refuse(f"it calls {func} on a weight")
        return tree.map_tensors(lambda each: DeferredTensor(_place(each, memory), self), views)

    def _copies_later(self, target: Tensor, source: Any) -> bool:
        if not (isinstance(target, DeferredTensor) and isinstance(source, Tensor)):
            return False
        if isinstance(source, DeferredTensor):
            if source.place == target.place:
                return True
            read = source.reader
        else:
            # A constructor might go on to change the source, and a warm start does not.
            read = source.detach().__getitem__ if self.made is None else None
        if not (read and target.place.is_whole and target.shape == source.shape):
            return False
        self._note_reader(target, read)
        return True

    def _note_reader(self, tensor: DeferredTensor, read: ReadRows) -> None:
        call = _Call(lambda whole: whole.copy_(read(slice(None))), ((tensor,), {}), read)
        tensor.place.memory.calls = {next(_numbers): call}
        self._recent.pop(tensor.place.memory, None)

    def _execute(
        self, func: Any, arguments: Any, deferred: list[DeferredTensor], written: list[Tensor]
    ) -> Any:
        call = _Call(func, arguments)
        if deferred:
            _return_freed_memory()
        changed = [each.place for each in written if isinstance(each, DeferredTensor)]
        for place in changed if func.overloadpacket in _OVERWRITES else ():
            if place.is_whole and call.memories.count(place.memory) == 1:
                place.memory.calls = {}
        storages = {each: self._storage(each) for each in dict.fromkeys(call.memories)}
        given = tree.tensors(arguments)
        real = [
            e.place.on(storages[e.place.memory]) if isinstance(e, DeferredTensor) else e
            for e in given
        ]
        args, kwargs = tree.with_tensors(arguments, real)
        result = func(*args, **kwargs)
        if any(own.shape != each.shape for own, each in zip(given, real, strict=True)):
            self.refuse(f"{func} resizes a weight")

        outputs = tree.tensors(result)
        for at, output in enumerate(outputs):
            if same := [own for own, each in zip(given, real, strict=True) if each is output]:
                outputs[at] = same[0]
            elif _is_plain(output):
                storage = output.untyped_storage()
                memory = next((m for m, each in storages.items() if each is storage), None)
                is_new = not any(_is_plain(e) and e.untyped_storage() is storage for e in real)
                if is_new and (storage.nbytes() >= LEAST_BYTES or func is _CONVERT):
                    call.made[at] = memory = _Memory(storage.nbytes())
                    storages[memory] = storage
                if memory:
                    outputs[at] = DeferredTensor(_place(output, memory), self)

        number = next(_numbers)
        for memory in (*(each.memory for each in changed), *call.made.values()):
            for other in call.memories:
                memory.calls.update(() if other is memory else other.calls)
            memory.calls[number] = call
        if self.made is not None:
            older = [each for each in self._recent.items() if each[0] not in storages]
            self._recent = dict([*older, *storages.items()][-_KEPT:])
        return tree.with_tensors(result, outputs)

    def _storage(self, memory: _Memory) -> UntypedStorage:
        return self._recent[memory] if memory in self._recent else _replay(memory)


def recorder_of(model: nn.Module) -> Recorder | None:
    """None unless some of its weights are deferred."""
    return next((p.recorder for p in model.parameters() if isinstance(p, DeferredTensor)), None)


def held_bytes(model: nn.Module) -> int:
    """The memory that its parameters take already, with what their notes keep."""
    held: list[Any] = []
    for each in model.parameters():
        if isinstance(each, DeferredTensor):
            held += (given for call in each.place.memory.calls.values() for given in call.inputs)
        elif not nn.parameter.is_lazy(each):
            held.append(each)
    return sum({id(each): each.nbytes for each in held if isinstance(each, Tensor)}.values())


def needed_rows(values: Tensor, target: Tensor) -> Tensor:
    """The part of `values` that this rank will read, if they are copied into `target`."""
    if not isinstance(target, DeferredTensor):
        return values
    rows = target.recorder.share.of(len(values))
    return (
        values.reader(rows)
        if isinstance(values, DeferredTensor) and values.reader
        else values[rows]
    )


@torch.no_grad()
def materialize(module: nn.Module) -> None:
    """Call it just before `fully_shard`: of stored weights, only this rank's rows get values."""
    made: dict[Tensor, Tensor] = {}
    _return_freed_memory()
    for owner in module.modules():
        for name, old in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            if isinstance(old, DeferredTensor):
                if old not in made:
                    made[old] = _like(old, _own_values(old))
                setattr(owner, name, made[old])


def _own_values(tensor: DeferredTensor) -> Tensor:
    if (read := tensor.reader) is None:
        return tensor.place.on(_replay(tensor.place.memory))
    # The system gives no memory to the rows that are never written.
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    rows = tensor.recorder.share.of(len(tensor))
    whole[rows] = read(rows)
    return whole


def _return_freed_memory() -> None:
    """glibc keeps what tensors of up to 32 MiB have freed, in pieces too small for the next."""
    with suppress(AttributeError):  # another C library
        _LIBC.malloc_trim(0)


def _like(tensor: DeferredTensor, values: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    elif tensor.is_leaf:
        values.requires_grad_(tensor.requires_grad)
    vars(values).update(_attributes(tensor))
    return values


def _attributes(tensor: DeferredTensor) -> dict[str, Any]:
    """Those that others have set on it."""
    return {k: v for k, v in vars(tensor).items() if k not in ("place", "recorder")}


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and is_dense


def _is_small(tensor: Tensor) -> bool:
    return _is_plain(tensor) and tensor.untyped_storage().nbytes() < LEAST_BYTES
