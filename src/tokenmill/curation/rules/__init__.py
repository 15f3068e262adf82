"""The quality rules of Gopher, C4 and FineWeb. `quality` is the way in."""
