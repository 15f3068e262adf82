"""The engine for tokenizers that work on characters: WordPiece, Unigram, BPE and WordLevel."""
