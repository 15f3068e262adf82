"""Small data sets: tables in memory, bundles of them, and vocabularies."""
