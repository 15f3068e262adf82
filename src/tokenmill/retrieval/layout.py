"""The arrays that the query kernels take. It is apart from them, since they import numba."""

from typing import NamedTuple

from tokenmill.core.arrays import Ints

# A piece's row: where its tokens and its three arrays start, then fields of its header.
TOKENS, SUFFIXES, STARTS, ENDS, SIZE, LEAST, SHIFT, BUCKETS = range(8)
# An occurrence's row: its first token, the one after its last, the byte of the first at which a
# text begins (negative: from that token's end), and whether it ends with a token.
FIRST, STOP, SKIPPED, IS_WHOLE = range(4)
WHOLE_END, INNER_END = -1, -2  # The text ends with a token's last byte, or before it.


class Lattice(NamedTuple):
    """All the ways to spell a text in tokens. Node n stands after its first n bytes.

    A spelling begins with a token that holds the whole text, or with a *head*: a token that ends
    with the text's first n bytes, and leads to node n. These are the edges of node 0, except that
    where a node has many heads, the search starts at the node and then looks back.
    """

    firsts: Ints  # Each node's first edge, then their number.
    edges: Ints  # A token, the next node or the kind of end, and at node 0 the text's first byte.
    heads: Ints  # For each node, a range of `ending_ranks`.
    ending_ranks: Ints  # For each id, its rank when read backwards. Then -1, for any other id.
