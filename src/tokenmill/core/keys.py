"""Hashes of plain values: fingerprints of content, and keys for random numbers."""

import json

import xxhash


def _canonical(parts: tuple[object, ...]) -> bytes:
    return json.dumps(parts, sort_keys=True, separators=(",", ":"), default=_plain).encode()


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):  # NumPy's integers hash as Python's do.
        return value.tolist()
    raise TypeError(f"cannot hash a {type(value).__name__}")


def digest(*parts: object) -> str:
    """A 128-bit fingerprint of JSON-like `parts`. It detects accidents, not forgeries."""
    return xxhash.xxh3_128_hexdigest(_canonical(parts))


def derive_key(*parts: object) -> int:
    """A 63-bit random key from a seed, a purpose and a position, the same on every machine."""
    return xxhash.xxh3_64_intdigest(_canonical(parts)) >> 1
