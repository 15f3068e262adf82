"""The layout that a recipe asks for."""

from __future__ import annotations

from tokenmill.core.errors import ConfigError
from tokenmill.prepare.layouts.base import Plain, Prompted, RecordLayout
from tokenmill.prepare.layouts.glm import KeyReader, PresetReader
from tokenmill.prepare.layouts.presets import KEY_READER, PRESETS
from tokenmill.prepare.recipe import Recipe
from tokenmill.tokenizers.base import Tokenizer


def layout_of(recipe: Recipe, tokenizer: Tokenizer) -> RecordLayout:
    layout = _chosen(recipe, tokenizer)
    if layout.masked and recipe.by_sentence:
        raise ConfigError(
            "A document with a loss mask is one sequence. Leave out the flag for sentences."
        )
    return layout


def _chosen(recipe: Recipe, tokenizer: Tokenizer) -> RecordLayout:
    if recipe.chat:
        from tokenmill.prepare.layouts.chat import Chat

        return Chat(recipe.json_keys, tokenizer, recipe.chat_template)
    if recipe.prompt_key is not None:
        return Prompted(recipe.prompt_key, recipe.json_keys)
    if recipe.preset == KEY_READER:
        if "eop" not in tokenizer.special_ids:
            raise ConfigError(
                f"--preset {KEY_READER} ends each paragraph with <|endofpiece|>, which the "
                "tokenizer lacks. Use one of GLM's tokenizers."
            )
        return KeyReader(tokenizer.special_ids["eop"])
    return (
        Plain(recipe.json_keys) if recipe.preset is None else PresetReader(PRESETS[recipe.preset])
    )
