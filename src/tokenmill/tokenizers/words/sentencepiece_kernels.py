"""SentencePiece's normalizer on whole texts, and its BPE and Unigram on one piece."""

from __future__ import annotations

from typing import Any

import numpy as np

from tokenmill.core.native_compiler import inlined, load_word, routine, store_word
from tokenmill.core.native_text import decode
from tokenmill.core.utf8 import PADDING
from tokenmill.tokenizers.words.cache_kernels import added_at, lacks_room, with_cache
from tokenmill.tokenizers.words.character_kernels import child
from tokenmill.tokenizers.words.sentencepiece import Normalizer, PieceTables, UnigramTables
from tokenmill.tokenizers.words.shared_kernels import U, fall_back, merge
from tokenmill.tokenizers.words.tables import VOCABULARY, Array, KernelCall, Scratch

_MARKER = U(0x8196E2)  # Its three bytes.
_SPACE = 32
_RECENTRED = np.float32(100_000)  # Past this, the library moves its sums back to zero.
_ROUNDING = 2.0**-8  # The most that single precision loses in a sum below that.


@inlined
def _follow(units: Array, node: Any, byte: Any) -> Any:
    """The unit that a byte leads to from the unit `node`, or -1."""
    unit = np.int64(units[U(node)])
    node ^= (unit >> 10 << ((unit & 0x200) >> 6)) ^ byte
    return node if node < len(units) and units[U(node)] & 0x800000FF == byte else -1


@inlined
def _replacement(rules: Normalizer, node: Any) -> Any:
    """Where that of the rule that ends at `node` begins, or -1."""
    unit = np.int64(rules.units[U(node)])
    leaf = node ^ (unit >> 10 << ((unit & 0x200) >> 6))
    if not unit & 0x100 or leaf >= len(rules.units):
        return -1
    return min(np.int64(rules.units[U(leaf)] & 0x7FFFFFFF), len(rules.replacements) - 1)


@routine
def fill_simple(rules: Normalizer) -> int:
    for first in range(1, 128):
        node = _follow(rules.units, 0, first)
        place, result = _replacement(rules, node) if node >= 0 else -1, first
        if place >= 0:
            alone = 0 < rules.replacements[place] < 128 and not rules.replacements[place + 1]
            result = rules.replacements[place] if alone else 0
        for second in range(256):
            goes_on = node >= 0 and _follow(rules.units, node, second) >= 0
            if not goes_on and not rules.protected.starts[second << 8 | first]:
                rules.simple[second << 8 | first] = result
    return 0


@inlined
def _next_rule(rules: Normalizer, data: Array, at: Any, stop: Any) -> tuple[Any, Any]:
    """Where the longest rule at `at` ends, and its replacement, or -1 if those bytes stay."""
    end, token = added_at(rules.protected, data, at, stop)
    if token:
        return end, -1
    node, end, place = 0, decode(data, at)[1], -1
    for ahead in range(at, stop):
        node = _follow(rules.units, node, np.int64(data[U(ahead)]))
        if node < 0:
            break
        found = _replacement(rules, node)
        if found >= 0:
            end, place = ahead + 1, found
    return end, place


@inlined
def _put(out: Array, size: Any, byte: Any) -> Any:
    store_word(out, size, _MARKER if byte == _SPACE else U(byte))
    return size + 1 + 2 * (byte == _SPACE)


@routine
def normalize(
    rules: Normalizer, data: Array, starts: Array, stops: Array, out: Array, ends: Array
) -> int:
    """Writes the texts end to end. Zero if `out` is too small; -1 if a rule parts a character."""
    size = 0
    for text in range(len(starts)):
        at, stop, begin = starts[text], stops[text], size
        if size + PADDING > len(out):
            return 0
        if at < stop and rules.adds_marker:
            size = _put(out, size, _SPACE)
        after_space = rules.collapses
        while at < stop:
            if size + PADDING > len(out):
                return 0
            byte = rules.simple[load_word(data, at) & U(0xFFFF)]
            if byte:
                is_space, longer = byte == _SPACE, _put(out, size, byte)
                size = size if is_space & after_space else longer
                at, after_space = at + 1, is_space & rules.collapses
                continue
            end, place = _next_rule(rules, data, at, stop)
            source, first, last = data, at, end
            if place >= 0:
                source, first, last = rules.replacements, place, place
                while source[U(last)]:
                    last += 1
            if source[U(first)] & 0xC0 == 0x80 or (end < stop and data[U(end)] & 0xC0 == 0x80):
                return -1
            while after_space and first < last and source[U(first)] == _SPACE:
                first += 1
            if size + 3 * (last - first) + PADDING > len(out):
                return 0
            for each in range(first, last):
                size = _put(out, size, source[U(each)])
                after_space = rules.collapses and source[U(each)] == _SPACE
            at = end
        while rules.collapses and size - begin >= 3:
            if load_word(out, size - 3) & U(0xFFFFFF) != _MARKER:
                break
            size -= 3
        ends[text] = size
    return 1


@inlined
def _unknown(model: Any, point: Any, follows_one: bool, ids: Array, count: Any) -> Any:
    if len(model.byte_ids):
        return fall_back(model.byte_ids, point, ids, count)
    ids[U(count)] = model.unknown
    return count + (not follows_one)


@routine
def _bpe_piece(tables: Any, work: Scratch, call: KernelCall, at: Any, stop: Any, count: Any) -> Any:
    model: PieceTables = tables[0]
    need = lacks_room(work, call, stop - at, count + stop - at)
    if need:
        return need
    ids, first, after_unknown = call.ids, count, False
    while at < stop:
        point, at = decode(call.data, at)
        token = model.char_ids[U(point)]
        if token >= 0:
            ids[U(count)] = token
            count += 1
        else:
            count = merge(model.merges, work, ids, first, count)
            first = count = _unknown(model, point, after_unknown, ids, count)
        after_unknown = token < 0
    return merge(model.merges, work, ids, first, count)


@inlined
def _sum_before(call: KernelCall, at: Any) -> Any:
    return np.float32(0.0 if at == call.starts[U(call.progress[0])] else call.carried[0])


@inlined
def _stays_centred(model: UnigramTables, so_far: Any, size: Any) -> Any:
    return abs(so_far) + size * (model.largest_score + _ROUNDING) < _RECENTRED


@inlined
def _accepts(tables: Any, call: KernelCall, at: Any, size: Any, count: Any, total: Any) -> bool:
    """Adds the scores of a cached path, unless the sum may be moved back along the way."""
    so_far = _sum_before(call, at)
    if not _stays_centred(tables[0], so_far, size):
        return False
    for place in range(count, total):
        so_far += tables[0].scores[U(call.ids[U(place)])]
    call.carried[0] = so_far
    return True


@inlined
def _keeps(tables: Any, call: KernelCall, at: Any, size: Any, count: Any, total: Any) -> bool:
    """Only a path that wins by more than any rounding is cached."""
    return call.carried[1] != 0


@routine
def _unigram_piece(
    tables: Any, work: Scratch, call: KernelCall, at: Any, stop: Any, count: Any
) -> Any:
    """Viterbi in single precision, from the sum of all the text before, which breaks its ties."""
    model: UnigramTables = tables[0]
    need = lacks_room(work, call, 2 * (stop - at + 1), count + stop - at)
    if need:
        return need
    trie, chars, best, sizes, tokens = model.trie, work.chars, work.best, work.links, work.tokens
    best[0] = _sum_before(call, at)
    holds_anywhere, second, length = _stays_centred(model, best[0], stop - at), stop - at + 1, 0
    while at < stop:
        chars[U(length)], at = decode(call.data, at)
        length += 1
        best[U(length)] = best[U(second + length)] = -np.inf  # The runners-up lie behind.
    for begin in range(length):
        so_far = np.float32(best[U(begin)])
        if abs(so_far) > _RECENTRED:
            for ahead in range(begin, min(begin + model.longest, length) + 1):
                if best[U(ahead)] > -np.inf:
                    best[U(ahead)] = np.float32(best[U(ahead)]) - so_far
            so_far = np.float32(0)
        node, end = child(trie, VOCABULARY, chars[U(begin)]), begin + 1
        known = node >= 0 and trie.scores[U(node), 1] > -np.inf
        while node >= 0:  # Choices, not branches: the CPU cannot guess them.
            score, place = np.float64(np.float32(trie.scores[U(node), 1]) + so_far), U(end)
            keep = np.int64(score > best[place]) - 1
            best[U(second + end)] = max(best[U(second + end)], min(best[place], score))
            best[place] = max(best[place], score)
            sizes[place] = sizes[place] & keep | (end - begin) & ~keep
            tokens[place] = tokens[place] & keep | node & ~keep
            if end == length:
                break
            node, end = child(trie, node, chars[place]), end + 1
        score = np.float64(np.float32(model.unknown_score) + so_far)
        if not known:
            holds_anywhere = False
            if score > best[U(begin + 1)]:
                best[U(begin + 1)], sizes[U(begin + 1)], tokens[U(begin + 1)] = score, 1, -1
    call.carried[0] = best[U(length)]
    path, steps, after_unknown = work.heap, 0, False
    while length:
        # Two paths' sums may each be off by `length` roundings, both here and elsewhere.
        holds_anywhere &= best[U(length)] - best[U(second + length)] > 4 * length * _ROUNDING
        path[U(steps)], steps, length = length, steps + 1, length - sizes[U(length)]
    call.carried[1] = holds_anywhere
    for step in range(steps - 1, -1, -1):
        node = tokens[U(path[U(step)])]
        if node >= 0:
            call.ids[U(count)] = trie.ids[U(node)]
            count += 1
        else:
            count = _unknown(model, chars[U(path[U(step)] - 1)], after_unknown, call.ids, count)
        after_unknown = node < 0
    return count


bpe, unigram = with_cache(_bpe_piece), with_cache(_unigram_piece, _accepts, _keeps)
