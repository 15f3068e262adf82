"""Named data sets and vocabularies that are prepared together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, TypeVar

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.tables.cells import Columns, require_known, require_name
from tokenmill.tables.dataset import DataSet, Function, require_dataset
from tokenmill.tables.display import Grid, Tabular, counted
from tokenmill.tables.settings import column_name
from tokenmill.tables.vocabulary import Vocabulary

T = TypeVar("T")


class DataBundle(Tabular):
    """Named data sets and vocabularies. It has `DataSet`'s methods, for all members at once.

    A change goes to every data set that has the field, and after an error to none. A field that no
    data set has is an error; with `ignore_miss_dataset=False`, so is one that any of them lacks.
    A member may also be another library's data set, such as torch's, for `prepare_dataloader`.
    """

    def __init__(
        self,
        vocabs: Mapping[str, Vocabulary] | None = None,
        datasets: Mapping[str, Any] | None = None,
    ) -> None:
        self.vocabs: dict[str, Vocabulary] = {}
        self.datasets: dict[str, Any] = {}
        for what, given in (("vocabs", vocabs), ("datasets", datasets)):
            if not isinstance(given, Mapping | None):
                raise ConfigError(f"{what} is of type {type(given).__name__}. Give {{name: ...}}.")
        for name, vocab in (vocabs or {}).items():
            self.set_vocab(vocab, name)
        for name, dataset in (datasets or {}).items():
            self.set_dataset(dataset, name)

    @classmethod
    def from_datasets(cls, splits: Mapping[str, Any]) -> DataBundle:
        """A copy of every split of a Hugging Face data set."""
        if not isinstance(splits, Mapping):
            raise ConfigError("Give {name: split}, or call DataSet.from_datasets for one split.")
        return cls(datasets={str(name): DataSet.from_datasets(splits[name]) for name in splits})

    def set_dataset(self, dataset: Any, name: str) -> DataBundle:
        if not _has_rows(dataset):
            require_dataset(dataset)
        require_name(name, "data set")
        self.datasets[name] = dataset
        return self

    def get_dataset(self, name: str) -> Any:
        require_known(name, self.datasets, "data set")
        return self.datasets[name]

    def delete_dataset(self, name: str) -> DataBundle:
        require_known(name, self.datasets, "data set")
        del self.datasets[name]
        return self

    def iter_datasets(self) -> Iterator[tuple[str, Any]]:
        """Pairs of a name and its data set."""
        return iter(list(self.datasets.items()))

    def get_dataset_names(self) -> list[str]:
        return list(self.datasets)

    def set_vocab(self, vocab: Vocabulary, field_name: str) -> DataBundle:
        if not isinstance(vocab, Vocabulary):
            raise ConfigError(
                f"The vocabulary {field_name!r} is of type {type(vocab).__name__}. Give a "
                "Vocabulary; data sets go in DataBundle(datasets=...)."
            )
        require_name(field_name, "vocabulary")
        self.vocabs[field_name] = vocab
        return self

    def get_vocab(self, field_name: str) -> Vocabulary:
        require_known(field_name, self.vocabs, "vocabulary")
        return self.vocabs[field_name]

    def delete_vocab(self, field_name: str) -> DataBundle:
        require_known(field_name, self.vocabs, "vocabulary")
        del self.vocabs[field_name]
        return self

    def iter_vocabs(self) -> Iterator[tuple[str, Vocabulary]]:
        """Pairs of a name and its vocabulary."""
        return iter(list(self.vocabs.items()))

    def get_vocab_names(self) -> list[str]:
        return list(self.vocabs)

    def apply(
        self, func: Function, new_field_name: str | None = None, num_proc: int = 0, **bar: Any
    ) -> dict[str, list[Any]]:
        """The results by data set. In this family `bar` is `progress_bar` and `progress_desc`."""
        return self._apply("apply", None, func, new_field_name, num_proc, **bar)

    def apply_field(
        self,
        func: Function,
        field_name: str,
        new_field_name: str | None = None,
        num_proc: int = 0,
        ignore_miss_dataset: bool = True,
        **bar: Any,
    ) -> dict[str, list[Any]]:
        names = self._having(field_name, ignore_miss_dataset)
        return self._apply("apply_field", names, func, field_name, new_field_name, num_proc, **bar)

    def apply_more(
        self, func: Function, modify_fields: bool = True, num_proc: int = 0, **bar: Any
    ) -> dict[str, Columns]:
        return self._apply("apply_more", None, func, modify_fields, num_proc, **bar)

    def apply_field_more(
        self,
        func: Function,
        field_name: str,
        modify_fields: bool = True,
        num_proc: int = 0,
        ignore_miss_dataset: bool = True,
        **bar: Any,
    ) -> dict[str, Columns]:
        names = self._having(field_name, ignore_miss_dataset)
        how = (func, field_name, modify_fields, num_proc)
        return self._apply("apply_field_more", names, *how, **bar)

    def drop(self, func: Function, inplace: bool = True) -> DataBundle:
        self._require_tables()
        bundle = self
        if not inplace:
            bundle = DataBundle(self.vocabs, {name: d[:] for name, d in self.datasets.items()})
        bundle._each(lambda d, _: d.drop(func))
        return bundle

    def add_seq_len(
        self, field_name: str, new_field_name: str = "seq_len", ignore_miss_dataset: bool = True
    ) -> DataBundle:
        names = self._having(field_name, ignore_miss_dataset)
        self._each(lambda d, _: d.add_seq_len(field_name, new_field_name), names)
        return self

    def copy_field(
        self, field_name: str, new_field_name: str, ignore_miss_dataset: bool = True
    ) -> DataBundle:
        names = self._having(field_name, ignore_miss_dataset)
        self._each(lambda d, _: d.copy_field(field_name, new_field_name), names)
        return self

    def rename_field(
        self,
        field_name: str,
        new_field_name: str,
        ignore_miss_dataset: bool = True,
        rename_vocab: bool = True,
    ) -> DataBundle:
        """Rename a field, and the vocabulary of that name."""
        names = self._having(field_name, ignore_miss_dataset)
        moves = rename_vocab and field_name in self.vocabs and new_field_name != field_name
        if moves and new_field_name in self.vocabs:
            raise ConfigError(f"The vocabulary {new_field_name!r} exists. Delete it first.")
        self._each(lambda d, _: d.rename_field(field_name, new_field_name), names)
        if moves:
            self.vocabs[new_field_name] = self.vocabs.pop(field_name)
        return self

    def delete_field(
        self, field_name: str, ignore_miss_dataset: bool = True, delete_vocab: bool = True
    ) -> DataBundle:
        """Delete a field, and the vocabulary of that name."""
        names = self._having(field_name, ignore_miss_dataset)
        self._each(lambda d, _: d.delete_field(field_name), names)
        if delete_vocab:
            self.vocabs.pop(field_name, None)
        return self

    def set_pad(self, field_name: str | tuple[str, ...], *args: Any, **settings: Any) -> DataBundle:
        names = self._having(column_name(field_name))
        self._each(lambda d, _: d.set_pad(field_name, *args, **settings), names)
        return self

    def set_ignore(self, *field_names: str | tuple[str, ...]) -> DataBundle:
        having = {field: self._having(column_name(field)) for field in field_names}
        self._each(lambda d, name: d.set_ignore(*(f for f in having if name in having[f])))
        return self

    def _require_tables(self) -> None:
        for name, dataset in self.datasets.items():
            if not isinstance(dataset, DataSet):
                raise ConfigError(
                    f"The data set {name!r} is a {type(dataset).__name__}, whose fields a bundle "
                    "cannot change. Make it a DataSet first, with DataSet(rows) or "
                    "DataSet.from_datasets, or call set_pad and set_ignore on its loader."
                )

    def _having(self, field: str, ignore_missing: bool = True) -> list[str]:
        self._require_tables()
        require_known(field, {name for d in self.datasets.values() for name in d.get_field_names()})
        if not ignore_missing:
            for name, dataset in self.datasets.items():
                require_known(field, dataset.get_field_names(), where=f" in the data set {name!r}")
        return [name for name, dataset in self.datasets.items() if field in dataset]

    def _apply(
        self, method: str, names: list[str] | None, *arguments: Any, **bar: Any
    ) -> dict[str, Any]:
        title = bar.pop("progress_desc", None) or "Applying"
        return self._each(
            lambda d, name: getattr(d, method)(*arguments, progress_desc=f"{title}: {name}", **bar),
            names,
        )

    def _each(
        self, change: Callable[[DataSet, str], T], names: list[str] | None = None
    ) -> dict[str, T]:
        """A data set that goes by two names is changed once."""
        self._require_tables()
        members = {
            name: self.datasets[name] for name in (self.datasets if names is None else names)
        }
        before = [(dataset, dataset[:]) for dataset in members.values()]
        results: dict[int, T] = {}
        try:
            for name, dataset in members.items():
                try:
                    if id(dataset) not in results:
                        results[id(dataset)] = change(dataset, name)
                except (ConfigError, DataError) as error:
                    error.args = (f"Data set {name!r}: {error}",)
                    raise
        except BaseException:
            for dataset, earlier in before:
                vars(dataset).update(vars(earlier))
            raise
        return {name: results[id(dataset)] for name, dataset in members.items()}

    def _grid(self) -> Grid:
        rows = [
            *(
                ["data set", name, len(dataset), _fields(dataset)]
                for name, dataset in self.datasets.items()
            ),
            *(["vocabulary", name, vocab._grid().size, ""] for name, vocab in self.vocabs.items()),
        ]
        sets = counted(len(self.datasets), "data set")
        caption = f"DataBundle: {sets}, {counted(len(self.vocabs), 'vocabulary', 'vocabularies')}"
        return Grid(caption, ["kind", "name", "size", "fields"], len(rows), rows.__getitem__)


def _has_rows(dataset: Any) -> bool:
    """Whether an index gives a row. With pandas and mappings it gives a column."""
    if isinstance(dataset, str | bytes | Mapping) or hasattr(dataset, "iloc"):
        return False
    return isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")


def _fields(dataset: Any) -> str:
    if isinstance(dataset, DataSet):
        return ", ".join(dataset.get_field_names())
    return f"({type(dataset).__name__})"
