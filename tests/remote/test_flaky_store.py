"""A real S3 server behind a proxy that is slow and fails."""

import pytest
from flaky_proxy import FlakyProxy
from s3_server import s3, s3_server  # noqa: F401

from tokenmill.core import remote

# ruff: noqa: F811 - fixtures are imported, then named as arguments.


@pytest.fixture
def proxy(s3, s3_server):
    with FlakyProxy(s3_server.environment["AWS_ENDPOINT_URL"], delay=0).running() as running:
        yield running


def test_the_proxy_fails_some_requests_and_counts_bytes(s3, proxy):
    proxy.failure_rate = 0.3
    for number in range(5):
        remote.write(f"{s3}/{number}", bytes(1000))
        assert remote.read(f"{s3}/{number}", 100, 200) == bytes(100)
    assert proxy.failures > 0 and proxy.sent_bytes() >= 5000
    assert sum(each.fetched for each in proxy.exchanges if each.status == 206) == 500
