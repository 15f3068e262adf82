"""Compiles the kernels of `core.native`, and gives them the instructions that numba lacks.

Importing this module imports numba. An index that is not unsigned costs a test for its sign.
"""

from __future__ import annotations

import importlib
import pickle
import select
import sys
import traceback
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.extending import intrinsic

from tokenmill.core.native import ENTRY, target_machine

_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_IDLE_SECONDS = 5
_FROM_LIBC = ("mem", "strlen", "wcslen", "bcmp", "pread")  # LLVM puts most in place of loops.
_BYTE, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

routine = numba.njit(no_cpython_wrapper=True, **_OPTIONS)  # A kernel, or a large part of one.
inlined = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)


def serve() -> None:
    """Answers the process that started this one, until that ends or is silent for a while."""
    requests, answers, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    while select.select([requests], [], [], _IDLE_SECONDS)[0] and requests.peek(1):  # type: ignore
        try:
            module, name, arguments = pickle.load(requests)
            answer = machine_code(getattr(importlib.import_module(module), name), arguments), ""
        except Exception:
            answer = b"", traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


def machine_code(function: Any, arguments: tuple[Any, ...]) -> bytes:
    """An object file in which `ENTRY` calls `function` with the flattened arguments."""
    kind, machine = _type_of(arguments), target_machine()

    @intrinsic
    def unflatten(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            start = builder.inttoptr(values[0], _INT64.as_pointer())
            words = (builder.load(builder.gep(start, [_INT64(n)]), align=1) for n in count())
            return _value(context, builder, kind, words)

        return kind(address), generate

    @numba.cfunc("int64(int64)", _nrt=False, error_model="numpy")
    def call(address: int) -> int:
        return function(*unflatten(address))

    module = binding.parse_assembly(call.inspect_llvm())
    module.get_function(call.native_name).name = ENTRY
    for each in (*module.functions, *module.global_variables):
        if not each.is_declaration and each.name != ENTRY and not each.name.startswith("llvm."):
            each.linkage = "internal"
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(module, passes)
    outside = [each.name for each in module.functions if each.is_declaration]
    outside = [name for name in outside if not name.startswith(("llvm.", *_FROM_LIBC))]
    assert not outside, f"{function.__name__} can raise or allocate: it needs {outside}"
    return machine.emit_object(module)


def _type_of(value: Any) -> Any:
    if isinstance(value, np.ndarray):  # Whether it is writable is no part of a kernel's signature.
        return numba.types.Array(numba.from_dtype(value.dtype), value.ndim, "C")
    if isinstance(value, tuple):
        return numba.types.BaseTuple.from_types(list(map(_type_of, value)), type(value))
    return {bool: numba.boolean, float: numba.float64}.get(type(value), numba.int64)


def _value(context: Any, builder: Any, kind: Any, words: Iterator[Any]) -> Any:
    if isinstance(kind, numba.types.BaseTuple):
        parts = [_value(context, builder, each, words) for each in kind]
        return context.make_tuple(builder, kind, parts)
    if kind == numba.float64:
        return builder.bitcast(next(words), ir.DoubleType())
    if not isinstance(kind, numba.types.Array):
        return context.cast(builder, next(words), numba.int64, kind)
    array = context.make_array(kind)(context, builder)

    def word_at(address: Any, offset: int) -> Any:
        place = builder.add(address, _INT64(offset))
        return builder.load(builder.inttoptr(place, _INT64.as_pointer()))

    # What `PyArray_DATA` and `PyArray_DIMS` of NumPy's C interface read.
    fields = builder.add(next(words), _INT64(object.__basicsize__))
    data = builder.inttoptr(word_at(fields, 0), array.data.type)
    shape = [word_at(word_at(fields, 16), 8 * axis) for axis in range(kind.ndim)]
    strides = [_INT64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(size, strides[0]))
    layout = {"shape": shape, "strides": strides, "itemsize": strides[-1]}
    context.populate_array(array, data=data, meminfo=None, **layout)
    return array._getvalue()


def _instruction(result: Any, *more: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `f(array, index, *more)` from a function of the builder, a pointer and those values."""

    def make(build: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            data = context.make_array(signature.args[0])(context, builder, values[0]).data
            return build(builder, builder.gep(data, [values[1]]), *values[2:])

        def unary(_: Any, array: Any, index: Any) -> Any:
            return result(array, numba.int64), generate

        def binary(_: Any, array: Any, index: Any, value: Any) -> Any:
            return result(array, numba.int64, *more), generate

        def ternary(_: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
            return result(array, numba.int64, *more), generate

        return intrinsic((unary, binary, ternary)[len(more)])

    return make


@_instruction(numba.uint64)
def load_word(builder: Any, place: Any) -> Any:
    """The eight bytes from an index on, the first of them lowest."""
    return builder.load(builder.bitcast(place, _INT64.as_pointer()), align=1)


@_instruction(numba.void, numba.uint64)
def store_word(builder: Any, place: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(place, _INT64.as_pointer()), align=1)


@_instruction(numba.uint64, numba.uint8, numba.uint8)
def match_bytes(builder: Any, place: Any, mask: Any, value: Any) -> Any:
    """A bit for each of the 64 bytes from an index on: whether `byte & mask == value`."""
    vector = ir.VectorType(_BYTE, 64)

    def repeated(byte: Any) -> Any:
        one = builder.insert_element(vector(None), byte, _INT32(0))
        return builder.shuffle_vector(one, one, ir.VectorType(_INT32, 64)(None))

    block = builder.load(builder.bitcast(place, vector.as_pointer()), align=1)
    matches = builder.icmp_unsigned("==", builder.and_(block, repeated(mask)), repeated(value))
    return builder.bitcast(matches, _INT64)


@_instruction(numba.void)
def prefetch(builder: Any, place: Any) -> None:
    pointer = _BYTE.as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [pointer, _INT32, _INT32, _INT32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
    to_read_data = [_INT32(0), _INT32(3), _INT32(1)]
    builder.call(function, [builder.bitcast(place, pointer), *to_read_data])


@_instruction(numba.uint64)
def load_acquire(builder: Any, place: Any) -> Any:
    return builder.load_atomic(place, "acquire", 8)


@_instruction(numba.void, numba.uint64)
def store_release(builder: Any, place: Any, value: Any) -> None:
    builder.store_atomic(value, place, "release", 8)


@_instruction(numba.uint64, numba.uint64)
def fetch_add(builder: Any, place: Any, value: Any) -> Any:
    return builder.atomic_rmw("add", place, value, "monotonic")


@_instruction(numba.boolean, numba.uint64)
def claim(builder: Any, place: Any, value: Any) -> Any:
    """Writes the value over a zero, atomically, and says whether there was one."""
    return builder.extract_value(builder.cmpxchg(place, _INT64(0), value, "monotonic"), 1)


def _line_writer(past_cache: bool) -> Any:
    """Makes `f(to, index, source, start)`, which fills the aligned 64 bytes at `to[index]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        to, _, source, _ = signature.args
        lanes = 512 // to.dtype.bitwidth

        def place(array: Any, value: Any, index: Any) -> Any:
            data = context.make_array(array)(context, builder, value).data
            vector = ir.VectorType(context.get_data_type(array.dtype), lanes)
            return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())

        line, target = builder.load(place(source, *values[2:]), align=1), place(to, *values[:2])
        if source.dtype.bitwidth < to.dtype.bitwidth:
            widen = builder.sext if source.dtype.signed else builder.zext
            line = widen(line, ir.VectorType(ir.IntType(to.dtype.bitwidth), lanes))
        store = builder.store(line, target, align=64)
        if past_cache:
            store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    def typed(_: Any, to: Any, index: Any, source: Any, start: Any) -> Any:
        return numba.void(to, numba.int64, source, numba.int64), generate

    return intrinsic(typed)


write_line = _line_writer(past_cache=False)  # Narrower integers are widened.
stream_line = _line_writer(past_cache=True)  # Other threads see it only after a `fence`.


@intrinsic
def fence(_: Any) -> Any:
    return numba.void(), lambda context, builder, signature, values: builder.fence("seq_cst")


# From a descriptor, to an address, so many bytes, from an offset. It gives the bytes read.
read_at = numba.types.ExternalFunction(
    "pread", numba.int64(numba.int32, numba.uint64, numba.int64, numba.int64)
)


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(0))

    return numba.int64(numba.uint64), generate


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ctpop(values[0])

    return numba.int64(numba.uint64), generate
