"""XXH3-64 of many pieces in one call, without a seed. It runs through `core.native`."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from tokenmill.core.arrays import Bytes, Ints
from tokenmill.core.native_compiler import inlined, load_word, routine

# The constants of the hash's specification.
_SECRET = np.frombuffer(
    bytes.fromhex(
        "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07d"
        "ccff7221b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e"
        "3819ef46a9deacd8a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac83"
        "34d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce"
        "45cb3a8f95160428afd7fbcabb4b407e"
    ),
    np.uint8,
)
_A32, _B32, _C32 = map(np.uint64, (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D))
_A64, _B64, _C64 = map(np.uint64, (0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9))
_D64, _E64 = map(np.uint64, (0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5))
_MIX_A, _MIX_B = map(np.uint64, (0x165667919E3779F9, 0x9FB21C651E98DF25))
_FIRST_LANES = np.array([_C32, _A64, _B64, _C64, _D64, _B32, _E64, _A32])
_LOW = np.uint64(0xFFFFFFFF)
_LANES = ir.VectorType(ir.IntType(64), 8)


@intrinsic
def _folded_product(_: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(value, wide) for value in values))
        return builder.trunc(builder.xor(product, builder.lshr(product, wide(64))), ir.IntType(64))

    return numba.uint64(numba.uint64, numba.uint64), generate


@intrinsic
def _reversed_bytes(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bswap(values[0])

    return numba.uint64(numba.uint64), generate


@intrinsic
def _add_stripe(_: Any, lanes: Any, data: Any, at: Any, secret: Any, key: Any) -> Any:
    """Mixes 64 bytes of `data` into the eight `lanes` at once."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def address(number: int, index: Any) -> Any:
            array = context.make_array(signature.args[number])(context, builder, values[number])
            return builder.bitcast(builder.gep(array.data, [index]), _LANES.as_pointer())

        place = address(0, ir.IntType(64)(0))
        words = builder.load(address(1, values[2]), align=1)
        keyed = builder.xor(words, builder.load(address(3, values[4]), align=1))
        low, high = builder.and_(keyed, _LANES(0xFFFFFFFF)), builder.lshr(keyed, _LANES(32))
        neighbours = ir.VectorType(ir.IntType(32), 8)([lane ^ 1 for lane in range(8)])
        gain = builder.add(builder.mul(low, high), builder.shuffle_vector(words, words, neighbours))
        builder.store(builder.add(builder.load(place, align=1), gain), place, align=1)

    return numba.void(lanes, data, numba.int64, secret, numba.int64), generate


@inlined
def _key(at: int) -> Any:
    return load_word(_SECRET, at)


@inlined
def _avalanche(word: Any) -> Any:
    word = (word ^ word >> 37) * _MIX_A
    return word ^ word >> 32


@inlined
def _mixed(data: Any, at: int, second: int, key: int) -> Any:
    return _folded_product(load_word(data, at) ^ _key(key), load_word(data, second) ^ _key(key + 8))


@inlined
def _four_bytes(data: Bytes, at: int) -> Any:
    return np.uint64(data[at] | data[at + 1] << 8 | data[at + 2] << 16 | data[at + 3] << 24)


@inlined
def _up_to_16(data: Bytes, at: int, size: int) -> Any:
    if size > 8:
        first = load_word(data, at) ^ _key(24) ^ _key(32)
        last = load_word(data, at + size - 8) ^ _key(40) ^ _key(48)
        total = np.uint64(size) + _reversed_bytes(first) + last + _folded_product(first, last)
        return _avalanche(total)
    if size >= 4:
        word = (_four_bytes(data, at) << 32 | _four_bytes(data, at + size - 4)) ^ _key(8) ^ _key(16)
        word = (word ^ (word << 49 | word >> 15) ^ (word << 24 | word >> 40)) * _MIX_B
        word = (word ^ (word >> 35) + np.uint64(size)) * _MIX_B
        return word ^ word >> 28
    word = _key(56) ^ _key(64)
    if size:
        word = np.uint64(data[at + size - 1] | data[at] << 16 | data[at + size // 2] << 24)
        word = (word | np.uint64(size << 8)) ^ (_key(0) ^ _key(4)) & _LOW
    word = (word ^ word >> 33) * _B64
    word = (word ^ word >> 29) * _C64
    return word ^ word >> 32


@inlined
def _up_to_240(data: Bytes, at: int, size: int) -> Any:
    total, stop = np.uint64(size) * _A64, at + size
    if size <= 128:
        for step in range(0, (size + 1) // 2, 16):
            total += _mixed(data, at + step, at + step + 8, 2 * step)
            total += _mixed(data, stop - step - 16, stop - step - 8, 2 * step + 16)
        return _avalanche(total)
    for step in range(0, 128, 16):
        total += _mixed(data, at + step, at + step + 8, step)
    total = _avalanche(total)
    for step in range(128, size - 15, 16):
        total += _mixed(data, at + step, at + step + 8, step - 125)
    return _avalanche(total + _mixed(data, stop - 16, stop - 8, 119))


@inlined
def _long(data: Bytes, at: int, size: int, lanes: Any) -> Any:
    for lane in range(8):
        lanes[lane] = _FIRST_LANES[lane]
    for stripe in range((size - 1) // 64):
        _add_stripe(lanes, data, at + 64 * stripe, _SECRET, 8 * (stripe & 15))
        if stripe & 15 == 15:
            for lane in range(8):
                lanes[lane] = (lanes[lane] ^ lanes[lane] >> 47 ^ _key(128 + 8 * lane)) * _A32
    _add_stripe(lanes, data, at + size - 64, _SECRET, 121)
    total = np.uint64(size) * _A64
    for lane in range(0, 8, 2):
        total += _mixed(lanes, lane, lane + 1, 11 + 8 * lane)
    return _avalanche(total)


@routine
def hash_pieces(data: Bytes, offsets: Ints, hashes: Any, lanes: Any) -> int:
    """`lanes` is room for eight words. Nothing beyond a piece is read."""
    for number in range(len(hashes)):
        at, size = offsets[number], offsets[number + 1] - offsets[number]
        if size <= 16:
            hashes[number] = _up_to_16(data, at, size)
        elif size <= 240:
            hashes[number] = _up_to_240(data, at, size)
        else:
            hashes[number] = _long(data, at, size, lanes)
    return 0
