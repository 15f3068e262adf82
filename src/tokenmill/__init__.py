"""From raw text to a trained language model: text, token corpus, batches, training.

The names in `__init__.pyi` are the public interface; the subpackages are private. Each name is
imported on first use, so `import tokenmill` loads nothing heavy.
"""

from importlib import import_module

__version__ = "0.1.0"


def _read_homes() -> dict[str, str]:
    with open(f"{__path__[0]}/__init__.pyi", encoding="utf-8") as stub:
        imports = [each.split() for each in stub.read().split("\nfrom ")[1:]]
    return {words[words.index("as") - 1]: words[0] for words in imports}


_HOMES = _read_homes()
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
    try:
        home = import_module(_HOMES[name])
    except ModuleNotFoundError as error:
        if error.name in ("torch", "safetensors", "transformers"):
            extra = "tune" if error.name == "transformers" else "train"
            import_module("tokenmill.core.errors").import_extra(error.name, extra)
        raise
    value = globals()[name] = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
