"""Text to token ids: reference tokenizers, and fast engines that give the same ids."""
