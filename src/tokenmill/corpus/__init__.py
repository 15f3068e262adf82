"""The corpus on disk: Megatron pairs, with a manifest, origins and a tokenizer beside them."""
