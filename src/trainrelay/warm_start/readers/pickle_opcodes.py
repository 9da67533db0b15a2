"""A look at a pickle's instructions before they are carried out.

An unpickler hashes each dict key as it goes. Hashing a tuple visits all of it, with no regard for
shared parts or for the stack, so a check of the finished value would come too late.
"""

import pickle
import pickletools
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

from trainrelay.warm_start.readers import limits


class _StackItem(NamedTuple):
    """What is known of an object on the unpickler's stack."""

    values: int = 1
    """How many a tuple or a text counts for."""
    tuple_depth: int = 0
    first: Any = None
    """The number or name that it is, or that a tuple begins with."""


_OPCODES = {opcode.code.encode("latin1"): opcode for opcode in pickletools.opcodes}
_TUPLES = {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"}
_GETS = {"GET", "BINGET", "LONG_BINGET", "DUP"}
_PUTS = {"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"}
_IN_PLACE = {"APPENDS", "SETITEMS", "ADDITEMS", "BUILD"}
_BYTEARRAY = ("builtins bytearray", "__builtin__ bytearray")
_BYTES_PER_VALUE = 100


def check(file: IO[bytes], size: int, path: Path) -> None:
    """Read one pickle from `file`, which has `size` bytes, and refuse it if it passes a limit."""
    stack: list[_StackItem] = []
    marks: list[int] = []
    memo: dict[int, _StackItem] = {}
    repeated = allocated = 0
    for opcode, argument in _instructions(file, size):
        if opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name in _PUTS:
            # The unpickler allocates a table up to this index, and honest ones count up from 0.
            if (index := len(memo) if argument is None else argument) > size:
                raise pickle.UnpicklingError("it numbers more objects than it can hold")
            memo[index] = stack[-1]
        elif opcode.name in _GETS:
            stack.append(stack[-1] if argument is None else memo[argument])
            limits.check_repeats(path, repeated := repeated + stack[-1].values - 1)
        else:
            taken = _pop(stack, marks, opcode.stack_before)
            if opcode.name == "REDUCE" and taken[0].first in _BYTEARRAY:
                # torch's reader allows this call, which given a number fills that much memory.
                allocated += count if isinstance(count := taken[1].first, int) else 0
                limits.check_unpacked(path, allocated)
            if opcode.stack_after:
                stack.append(_result(opcode.name, argument, taken))
                limits.check_depth(path, stack[-1].tuple_depth)


def _instructions(file: IO[bytes], size: int) -> Iterator[tuple[pickletools.OpcodeInfo, Any]]:
    """`pickletools.genops` fails on Python 2's text, and allocates whatever length a file names."""
    bounded: Any = SimpleNamespace(read=lambda n: file.read(min(n, size)), readline=file.readline)
    while (code := file.read(1)) != pickle.STOP:
        if (opcode := _OPCODES.get(code)) is None:
            raise pickle.UnpicklingError("its pickle breaks off")
        if opcode.name == "STRING":
            yield opcode, file.readline()
        else:
            yield opcode, opcode.arg.reader(bounded) if opcode.arg else None


def _pop(stack: list[_StackItem], marks: list[int], operands: list[Any]) -> list[_StackItem]:
    if pickletools.markobject in operands:
        start = marks.pop() - operands.index(pickletools.markobject)
    else:
        start = len(stack) - len(operands)
    taken = stack[start:]
    del stack[start:]
    return taken


def _result(name: str, argument: Any, taken: list[_StackItem]) -> _StackItem:
    if name in _IN_PLACE:
        return taken[0]
    if name in _TUPLES and taken:
        values, depth = sum(each.values for each in taken), max(each.tuple_depth for each in taken)
        return _StackItem(values + 1, depth + 1, taken[0].first)
    if name != "GLOBAL" and isinstance(argument, str | bytes | bytearray):
        return _StackItem(1 + len(argument) // _BYTES_PER_VALUE)
    return _StackItem(first=argument)
