import pytest

from tokenmill.core.errors import DataError
from tokenmill.core.formats import require_format


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "x.json is not a toy file"),
        ({"format": "other", "version": 2}, "x.json is not a toy file"),
        ({"format": "toy", "version": 2}, "x.json has version 2, .* reads 1. Upgrade tokenmill"),
        ({"format": "toy"}, "x.json is damaged: it has version None"),
        ({"format": "toy", "version": "1"}, "damaged: it has version '1'"),
        ({"format": "toy", "version": True}, "damaged: it has version True"),
        ({"format": "toy", "version": 0}, "damaged: it has version 0"),
    ],
)
def test_only_our_format_and_version_pass(data: object, message: str) -> None:
    require_format({"format": "toy", "version": 1}, "x.json", format="toy", version=1)
    with pytest.raises(DataError, match=message):
        require_format(data, "x.json", format="toy", version=1)
