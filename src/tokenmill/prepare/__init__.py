"""Building a corpus: blocks are read, tokenized on threads, and written in input order."""
