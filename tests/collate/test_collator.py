import copy
import pickle
import subprocess
import sys
from collections import UserDict, defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write_corpus

import tokenmill as tm
from tokenmill.collate.flat import Flat
from tokenmill.core.arrays import offsets_of

quick = settings(max_examples=60, deadline=None, derandomize=True)


def pad(cells, backend="numpy", **setting):
    collator = tm.Collator(backend)
    if setting:
        collator.set_pad("x", **setting)
    return collator([{"x": cell} for cell in cells])["x"]


def nested_lists(depth):
    return st.lists(nested_lists(depth - 1), max_size=3) if depth else st.integers(0, 2**63 - 1)


def leaves(value, place=()):
    if not isinstance(value, list):
        return {place: value}
    return {k: v for i, item in enumerate(value) for k, v in leaves(item, (*place, i)).items()}


@quick
@given(st.integers(0, 5).flatmap(lambda n: st.lists(nested_lists(n), min_size=1, max_size=3)))
def test_at_any_depth_each_number_keeps_its_place_and_the_rest_is_padding(cells):
    array = pad(cells, pad_val=-1)
    assert array.dtype == np.int64
    assert {place: value for place, value in np.ndenumerate(array) if value != -1} == leaves(cells)


@settings(quick, max_examples=200)
@given(
    lengths=st.lists(st.integers(0, 3), min_size=1, max_size=5),
    stored=st.sampled_from(["int64", "float64", "bool", "uint8", "float32"]),
    scalars=st.booleans(),
    backend=st.sampled_from(["numpy", "torch", "raw", None]),
    setting=st.sampled_from(
        [{}, {"pad_val": -1}, {"pad_val": None}, {"dtype": "int8"}, {"pad_fn": repr}]
    ),
    seed=st.integers(0, 99),
)
def test_flat_columns_give_what_rows_give(lengths, stored, scalars, backend, setting, seed):
    generator = np.random.default_rng(seed)
    values = (generator.integers(0, 300, len(lengths) if scalars else sum(lengths)) / 2).astype(
        stored
    )
    values.flags.writeable = False
    column = Flat(values, None if scalars else offsets_of(np.array(lengths)))
    indices = generator.integers(0, len(lengths), 3)
    collator = tm.Collator(backend).set_pad("x", **setting)

    def outcome(make):
        try:
            result = make()["x"]
        except tm.TokenmillError as error:
            return str(error)
        return repr(result), getattr(result, "dtype", None)

    rows = [{"x": cell} for cell in column.cells(indices)]
    flat = outcome(lambda: collator.stage_columns({"x": column}, indices).finish())
    assert flat == outcome(lambda: collator.stage(rows, indices).finish())


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        ([True, 2], "int64"),
        ([2, True], "int64"),
        ([[True], [0.5]], "float64"),
        ([np.int16(1), np.int16(2)], "int16"),
        ([np.float32(1), np.float32(2)], "float32"),
        ([np.uint64(2**63 - 1), -1], "int64"),
        ([np.array([1], np.int32), np.array([])], "int32"),
        ([np.array([1], np.int32), []], "int32"),
        ([np.array([1]), np.array([0.5])], "float64"),
        ([np.array([1, 2]), (3,)], "int64"),
        ([np.array(1.5), 2], "float64"),
        ([torch.tensor(1), torch.tensor(2)], "int64"),
        ([torch.ones(2, requires_grad=True), torch.ones(1)], "float32"),
        ([np.array([1], ">i4"), np.array([1, 2], ">i4")], "int32"),
    ],
)
def test_types_are_kept_or_promoted(cells, dtype):
    array = pad(cells)
    assert array.dtype == dtype
    for row, cell in zip(array, cells, strict=True):
        wanted = np.ravel(cell.tolist() if hasattr(cell, "tolist") else cell).tolist()
        assert np.ravel(row)[: len(wanted)].tolist() == wanted


def test_torch_gets_float32_unless_a_tensor_or_a_setting_says_otherwise():
    assert pad([np.ones(2)], "torch").dtype == torch.float32
    assert pad([[0.1]], "torch", dtype=float).tolist() == [[0.1]]
    for dtype in torch.float64, torch.bfloat16, torch.float16:
        assert pad([torch.ones(2, dtype=dtype), torch.ones(1, dtype=dtype)], "torch").dtype == dtype
        assert pad([[1], [2, 3]], "torch", dtype=dtype).dtype == dtype


def test_only_empty_lists_give_an_array_without_columns():
    assert (pad([[], []]).shape, pad([[], []]).dtype) == ((2, 0), np.int64)
    assert pad([[], []], "torch", dtype="float32", pad_val=0.5).dtype == torch.float32


@pytest.mark.parametrize(
    ("cells", "setting", "message"),
    [
        ([[1], [2, 300]], {"dtype": "int8"}, "int8 cannot hold 300"),
        ([[1.0], [2.5]], {"dtype": int}, "int64 cannot hold 2.5"),
        ([[1.0], [np.nan]], {"dtype": int}, "cannot hold nan"),
        ([1.0, 2.0**63], {"dtype": int}, "int64 cannot hold"),
        ([[1], [2]], {"dtype": bool}, "bool cannot hold 2"),
        ([[[1], [2]], [[3], [2**63]]], {}, f"int64 cannot hold {2**63}"),
        ([0.5, 10**400], {}, "float64 cannot hold"),
        ([[0.5], [2**53 + 1]], {}, "would be rounded"),
        ([np.array([0.5]), np.array([2**53 + 1])], {}, "would be rounded"),
        ([[0.5], [2**24 + 1]], {"backend": "torch"}, "would be rounded"),
        ([[0.5], [1e300]], {"backend": "torch"}, "float32 cannot hold"),
        ([np.ones((2, 2)), np.full((1, 2), -1)], {"dtype": "uint8"}, "cannot hold -1"),
        ([[1, 2], 3], {"pad_val": 0}, "different depths"),
        ([[1, 2], [3, [4]]], {"pad_val": 0}, "different depths"),
        ([[1, 2], [3, None]], {"pad_val": 0}, "NoneType"),
        ([[1], b"ab"], {"pad_val": 0}, "bytes"),
        ([np.ones(2), np.ones((2, 2))], {"pad_val": 0}, "rank 2"),
        ([np.ones(2), np.ma.masked_equal([1, 2], 2)], {"pad_val": 0}, "masked"),
    ],
)
def test_a_value_that_would_change_raises_with_its_field_and_row(cells, setting, message):
    with pytest.raises(tm.TokenmillError, match=f"Field 'x', row 1.*{message}"):
        pad(cells, **setting)


@pytest.mark.parametrize(
    ("cell", "value"), [([1], 0.5), ([1], np.nan), ([True], -100), (np.ones(1, np.uint16), -100)]
)
def test_a_pad_value_must_fit(cell, value):
    with pytest.raises(tm.TokenmillError, match=f"'x'.*pad value {value}"):
        pad([cell, cell], pad_val=value)


def test_floats_pad_with_infinity_and_large_ids_take_a_dtype():
    assert pad([[0.5], []], "torch", pad_val=-np.inf).tolist() == [[0.5], [-np.inf]]
    assert pad([1, 2**64 - 1], dtype="uint64").tolist() == [1, 2**64 - 1]


def test_what_is_not_numbers_passes_through():
    endless = []
    endless.append(endless)
    for cells in [b"a", b"bc"], [[{"a": 1}], []], [{"a": 1}, None], [np.array(["a"])], [endless]:
        assert list(map(id, pad(cells))) == list(map(id, cells))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"a": 1}, {"a": 1, "b": 2}], "'b' is missing from row 70"),
        ([{"a": {"b": 1}}, {"a": {"c": 1}}], r"\('a', 'b'\) is missing from row 80"),
        ([{"a": 1}, defaultdict(int)], "'a' is missing from row 80"),
        ([(1, 2), (1,)], "'_1' is missing from row 80"),
        ([{"a": 1}, [1]], "Row 80 is a list"),
        ([], "empty"),
    ],
)
def test_samples_must_have_the_same_fields(samples, message):
    with pytest.raises(tm.TokenmillError, match=message):
        tm.Collator().stage(samples, [70, 80][: len(samples)])


def test_any_mapping_is_descended_and_a_dot_means_nothing():
    collator = tm.Collator("raw").set_pad(("a", "b", "c"), 7).set_pad("a.b", 8)
    collator.set_ignore(("a", "note"), "absent")
    samples = [
        UserDict({"a": {"b": {"c": [1]}, "note": {"n": 1}}, "a.b": []}),
        {"a.b": [2], "a": {"b": {"c": []}}},
    ]
    assert collator(samples) == {"a": {"b": {"c": [[1], [7]]}}, "a.b": [[8], [2]]}
    with pytest.raises(tm.TokenmillError, match=r"'idz'.*Did you mean ids"):
        tm.Collator().set_pad(("a", "idz"))([{"a": {"ids": [1]}}])


def test_a_mapping_in_a_tuple_is_descended_only_if_a_setting_reaches_into_it():
    samples = [({"ids": [1]}, 0), ({"ids": []}, 1)]
    assert tm.Collator("raw")(samples) == [[{"ids": [1]}, {"ids": []}], [0, 1]]
    assert tm.Collator("raw").set_pad(("_0", "ids"), 9)(samples) == [{"ids": [[1], [9]]}, [0, 1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.set_pad("a"), "overlaps"),
        (lambda c: c.set_pad(("a", "b", "c")), "overlaps"),
        (lambda c: c.set_ignore("fine", ("a", "b", "c")), "overlaps"),
        (lambda c: c.set_pad("i"), "overlaps"),
        (lambda c: c.set_pad("_0"), "sequences"),
        (lambda c: c.set_pad("_single"), "single values"),
        (lambda c: c.set_pad("x", "<pad>"), "Give a number"),
        (lambda c: c.set_pad("x", dtype="flaot32"), "Did you mean float32"),
        (lambda c: c.set_ignore(["x", "y"]), "names no field"),
        (lambda c: c.set_backend("pytorch"), "Did you mean torch"),
    ],
)
def test_a_wrong_setting_raises_and_changes_nothing(call, message):
    collator = tm.Collator().set_pad(("a", "b")).set_ignore(("i", "j"))
    before = repr(collator)
    with pytest.raises(tm.TokenmillError, match=message):
        call(collator)
    assert repr(collator) == before


def test_the_settings_are_visible_and_a_copy_has_its_own():
    collator = tm.Collator("auto").set_pad(("a", "b"), -1, np.int32)
    twin = copy.copy(collator).set_ignore("a")
    assert (twin.input_fields, twin.ignore_fields) == ({}, {"a"})
    assert collator.backend == "numpy"  # Though torch is imported.
    assert collator.input_fields["a", "b"]["dtype"] == "int32"
    assert collator.padders["a", "b"]([[1], []]).tolist() == [[1], [-1]]


def test_a_pad_function_cannot_change_the_samples():
    cells = [[1], [2, 3]]
    pad(cells, pad_fn=lambda values: values[0].append(0))
    assert cells == [[1], [2, 3]]


def test_auto_means_numpy_though_torch_is_imported():
    assert type(pad([1], "auto")) is type(tm.Collator()([1])) is np.ndarray


def test_a_real_token_that_equals_the_pad_id_stays_a_target():
    rows = [{"ids": ids, "labels": ids, "mask": [1] * len(ids)} for ids in ([5, 6, 7, 2], [5, 2])]
    assert tm.Collator("raw").set_pad("ids", 2).set_pad("labels", -100)(rows) == {
        "ids": [[5, 6, 7, 2], [5, 2, 2, 2]],
        "labels": [[5, 6, 7, 2], [5, 2, -100, -100]],
        "mask": [[1, 1, 1, 1], [1, 1, 0, 0]],
    }


def test_it_pickles_and_serves_torchs_own_loader():
    collator = pickle.loads(pickle.dumps(tm.Collator("torch").set_pad("x", -1)))
    rows = [{"x": [n] * n} for n in (1, 2, 3)]
    loader = torch.utils.data.DataLoader(rows, 2, collate_fn=collator, num_workers=1)
    assert [batch["x"].tolist() for batch in loader] == [[[1, -1], [2, 2]], [[3, 3, 3]]]


def test_the_numpy_stage_imports_no_framework_and_is_finished_elsewhere():
    code = """
import pickle, sys, tokenmill as tm
for name in "paddle", "jittor", "oneflow", "jax", "torch":
    staged = tm.Collator(name).stage([{"a": {"x": [0.5]}}, {"a": {"x": []}}])
    assert name not in sys.modules
sys.stdout.buffer.write(pickle.dumps(staged))
"""
    sent = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert torch.equal(pickle.loads(sent).finish()["a"]["x"], torch.tensor([[0.5], [0.0]]))


def test_the_corpus_loader_gives_plain_lists_too(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", [list(range(1, 40))], vocab_size=40, eod=0)
    raw, plain = (tm.Loader(corpus, tm.Causal(4), batch_size=2, backend=b) for b in ("raw", "auto"))
    assert next(raw).input_ids == next(plain).input_ids.tolist()
