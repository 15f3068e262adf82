"""Ids for words or labels, by falling count. An id that was given never changes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from types import MappingProxyType
from typing import Any

from tokenmill.core.errors import ConfigError, DataError, did_you_mean, require_whole
from tokenmill.core.files import StrPath
from tokenmill.core.text import printable
from tokenmill.tables import storage
from tokenmill.tables.cells import UnknownIndex, require_name
from tokenmill.tables.dataset import DataSet, require_dataset
from tokenmill.tables.display import Grid, Tabular, counted

Fields = str | Sequence[str]


class Vocabulary(Tabular):
    """Ids for words or labels, by falling count, after those of `padding` and `unknown`.

    Either may be None. `max_size` does not count those two, and `min_freq` is inclusive. Words get
    their ids at the first lookup after they were added.
    """

    def __init__(
        self,
        max_size: int | None = None,
        min_freq: int | None = None,
        padding: Hashable = "<pad>",
        unknown: Hashable = "<unk>",
    ) -> None:
        limits = {"max_size": max_size, "min_freq": min_freq}
        require_whole(0, **{name: limit for name, limit in limits.items() if limit is not None})
        self.max_size, self.min_freq = max_size, min_freq
        self.padding, self.unknown = padding, unknown
        self.word_count: Counter[Any] = Counter()
        self._trained: set[Any] = set()  # Seen at least once without `no_create_entry`.
        self._words = dict(enumerate(self._specials))
        self._ids = {word: index for index, word in self._words.items()}
        self._stale = False

    def update(self, word_lst: Iterable[Any], no_create_entry: bool = False) -> Vocabulary:
        """Count words. A string is one word."""
        words: list[Any] = []
        _mapped(words.append, list(word_lst) if _is_many(word_lst) else word_lst)
        self.word_count.update(words)
        if not no_create_entry:
            self._trained.update(words)
        self._stale = True
        return self

    def add(self, word: Hashable, no_create_entry: bool = False) -> Vocabulary:
        """Count one word."""
        return self.update([word], no_create_entry)

    add_word, add_word_lst = add, update

    def from_dataset(
        self,
        *datasets: DataSet,
        field_name: Fields,
        no_create_entry_dataset: DataSet | Iterable[DataSet] | None = None,
    ) -> Vocabulary:
        """Count the words of fields that hold a word, or lists of words of any depth."""
        others = () if no_create_entry_dataset is None else no_create_entry_dataset
        others = [others] if isinstance(others, DataSet) else list(others)
        trained: list[Any] = []
        untrained: list[Any] = []
        _map_fields(trained.append, datasets, _names(field_name))
        _map_fields(untrained.append, others, _names(field_name))
        return self.update(trained).update(untrained, no_create_entry=True)

    def index_dataset(
        self, *datasets: DataSet, field_name: Fields, new_field_name: Fields | None = None
    ) -> Vocabulary:
        """Replace words by ids in the same shape. After an error, no data set has changed."""
        fields = _names(field_name)
        targets = fields if new_field_name is None else _names(new_field_name)
        if len(targets) != len(fields):
            raise ConfigError(f"new_field_name is {targets}. Give one name for each of {fields}.")
        ids = self.word2idx
        textual = all(isinstance(word, str) for word in ids)

        def index(word: Any) -> int:
            if (found := ids.get(word)) is not None:
                return found
            if textual and isinstance(word, int):
                raise DataError(
                    f"{word} is a number, and the vocabulary holds only text. If the field holds "
                    "ids already, do not index it again."
                )
            return self.to_index(word)

        for dataset, columns in zip(datasets, _map_fields(index, datasets, fields), strict=True):
            dataset._store(dict(zip(targets, columns, strict=True)))
        return self

    def build_vocab(self) -> Vocabulary:
        """Give ids to the words counted so far. Every lookup does this by itself."""
        if self._stale:
            for word in self._waiting():
                index = self._ids[word] = len(self._words)
                self._words[index] = word
            self._stale = False
        return self

    def to_index(self, w: Hashable) -> int:
        """A word's id. An unseen word gets that of `unknown`, or raises if there is none."""
        if not isinstance(w, Hashable):
            raise ConfigError(f"The word is of type {type(w).__name__}. Look up one at a time.")
        ids = self.build_vocab()._ids
        if w in ids:
            return ids[w]
        if self.unknown is None:
            known = did_you_mean(repr(w), map(repr, ids))
            raise DataError(printable(f"{w!r} is not in the vocabulary. {known}"))
        return ids[self.unknown]

    def to_word(self, idx: Any) -> Any:
        """The word with this id."""
        index = idx.item() if getattr(idx, "ndim", None) == 0 else idx
        if not isinstance(index, Integral) or not 0 <= int(index) < len(self):
            raise UnknownIndex(f"There is no id {idx!r}. Ids run from 0 to {len(self) - 1}.")
        return self._words[int(index)]

    def has_word(self, w: Hashable) -> bool:
        return w in self

    def is_no_create_entry(self, word: Hashable) -> bool:
        """Whether `word` was seen, but never in training data."""
        return word in self.word_count and word not in self._trained and word not in self._specials

    @property
    def word2idx(self) -> Mapping[Any, int]:
        """A read-only mapping from words to ids."""
        return MappingProxyType(self.build_vocab()._ids)

    @property
    def idx2word(self) -> Mapping[int, Any]:
        """A read-only mapping from ids to words."""
        return MappingProxyType(self.build_vocab()._words)

    @property
    def padding_idx(self) -> int | None:
        """The id of `padding`, or None."""
        return self._ids.get(self.padding)

    @property
    def unknown_idx(self) -> int | None:
        """The id of `unknown`, or None."""
        return self._ids.get(self.unknown)

    def __getitem__(self, word: Hashable) -> int:
        return self.to_index(word)

    def __len__(self) -> int:
        return len(self.build_vocab()._words)

    def __contains__(self, word: object) -> bool:
        return word in self.build_vocab()._ids

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        return iter(list(self.word2idx.items()))

    def save(self, filepath: StrPath) -> None:
        """Write the ids, counts and settings, as data only."""
        ids, counts = self.word2idx, self.word_count
        words = dict.fromkeys([*counts, *ids])  # By first appearance, which breaks later ties.
        columns = {
            "word": list(words),
            "id": [ids.get(word) for word in words],
            "count": [counts[word] for word in words],
            "trained": [word in self._trained for word in words],
        }
        names = ("max_size", "min_freq", "padding", "unknown")
        storage.save(filepath, "vocabulary", columns, {name: getattr(self, name) for name in names})

    @classmethod
    def load(cls, filepath: StrPath) -> Vocabulary:
        """What `save` wrote."""
        columns, settings = storage.load(filepath, "vocabulary")
        with storage.damage_at(filepath):
            made = cls(**settings)
            rows = list(zip(*(columns[n] for n in ("word", "id", "count", "trained")), strict=True))
            words = {index: word for word, index, _, _ in rows if index is not None}
            made._words = {index: words[index] for index in range(len(words))}
            made._ids = {word: index for index, word in made._words.items()}
            made.word_count = Counter({word: count for word, _, count, _ in rows if count})
            made._trained = {word for word, _, _, trained in rows if trained}
        return made

    @property
    def _specials(self) -> list[Any]:
        return [word for word in dict.fromkeys([self.padding, self.unknown]) if word is not None]

    def _waiting(self) -> list[Any]:
        """The words that the next lookup appends."""
        counts, least = self.word_count.most_common(), self.min_freq or 0
        words = [word for word, count in counts if count >= least and word not in self._ids]
        if self.max_size is None:
            return words
        return words[: max(self.max_size + len(self._specials) - len(self._words), 0)]

    def _grid(self) -> Grid:
        words = [*self._words.values(), *self._waiting()]  # Printing fixes no ids.
        return Grid(
            f"Vocabulary: {counted(len(words), 'word')}",
            ["id", "word", "count"],
            len(words),
            lambda index: [index, words[index], self.word_count[words[index]]],
        )


def _names(fields: Fields) -> list[str]:
    names: list[Any] = list(fields) if _is_many(fields) else [fields]
    for name in names:
        require_name(name)
    return names


def _is_many(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _mapped(func: Callable[[Any], Any], cell: Any) -> Any:
    """`func` of each word of `cell`, in its shape."""
    if type(cell) is str:
        return func(cell)
    if hasattr(cell, "tolist"):  # NumPy's and torch's values count as Python's.
        cell = cell.tolist()
    if isinstance(cell, list | tuple):
        return [func(item) if type(item) is str else _mapped(func, item) for item in cell]
    if cell is None or type(cell).__name__ in ("NAType", "NaTType") or cell != cell:
        raise _missing(cell)
    if not isinstance(cell, Hashable):
        raise DataError(f"A value of type {type(cell).__name__} is no word. Give text or numbers.")
    return func(cell)


def _missing(cell: object) -> DataError:
    return DataError(f"A value is missing ({cell!r}). Fill it in, or drop its row.")


def _map_fields(
    func: Callable[[Any], Any], datasets: Sequence[DataSet], fields: list[str]
) -> list[list[list[Any]]]:
    """For each data set, a column for each field. Words are visited row by row."""
    results = []
    for number, dataset in enumerate(datasets):
        require_dataset(dataset)
        columns: list[tuple[str, list[Any], list[Any]]]
        columns = [(field, dataset._cells(field), []) for field in fields]
        for row in range(len(dataset)):
            for field, cells, mapped in columns:
                try:
                    if type(cells[row]) is str and not cells[row]:  # An empty cell of a CSV file.
                        raise _missing("")
                    mapped.append(_mapped(func, cells[row]))
                except DataError as error:
                    which = f" of data set {number + 1}" if len(datasets) > 1 else ""
                    raise DataError(f"Field {field!r}, row {row}{which}: {error}") from None
        results.append([mapped for _, _, mapped in columns])
    return results
