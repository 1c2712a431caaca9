"""The test server answers as S3 is documented to, judged by plain boto3."""

import datetime
import random
import statistics

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError, FlexibleChecksumError

from testbed import slow_s3
from tests.support.buckets import content, fill

PAST, FUTURE = datetime.datetime(2000, 1, 1), datetime.datetime(2200, 1, 1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    fill(root := tmp_path_factory.mktemp("s3"), 1, 3_000_000)
    with slow_s3.running(root, cloud=True) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def get(server):
    return getter(server)


def getter(server):
    config = Config(retries={"total_max_attempts": 1})
    s3 = boto3.Session().client("s3", endpoint_url=server.url, config=config)
    return lambda key="data/0000", **options: s3.get_object(Bucket="bucket", Key=key, **options)


def refusal(get, *key, **options):
    with pytest.raises(ClientError) as caught:
        get(*key, **options)
    return caught.value.response["ResponseMetadata"]


def test_errors_are_chunked_and_an_outage_ends(get, server):
    assert refusal(get, "gone")["HTTPHeaders"]["transfer-encoding"] == "chunked"
    with server.outage("429"):
        assert refusal(get)["HTTPHeaders"]["retry-after"] == "1"
    assert get()["Body"].read() == content("0000", 3_000_000)


def test_conditions_and_their_precedence(get):
    tag = get(Range="bytes=0-0")["ETag"]
    for options, status in [
        ({"IfMatch": '"other"'}, 412),
        ({"IfUnmodifiedSince": PAST}, 412),
        ({"IfNoneMatch": tag, "IfModifiedSince": PAST}, 304),
        ({"IfModifiedSince": FUTURE}, 304),
    ]:
        assert refusal(get, **options)["HTTPStatusCode"] == status
    for options in [{"IfMatch": tag, "IfUnmodifiedSince": PAST}, {"IfNoneMatch": '"other"'}]:
        assert get(Range="bytes=0-0", **options)["ETag"] == tag


def test_checksum_is_one_that_botocore_verifies(get, server):
    assert "ChecksumCRC32" not in get(Range="bytes=0-0", ChecksumMode="ENABLED")
    server.fail_next("corrupt")
    with pytest.raises(FlexibleChecksumError):
        get(ChecksumMode="ENABLED")["Body"].read()


def test_cloud_delays_have_the_published_median_and_tail():
    draws = random.Random(0)
    percentiles = statistics.quantiles([slow_s3.cloud_delay(draws) for _ in range(20_000)], n=100)
    assert percentiles[49] == pytest.approx(0.026, rel=0.03)
    assert 0.073 < percentiles[98] < 0.1


def test_rate_limit_admits_its_rate_and_one_burst():
    limit = slow_s3.RateLimit(100)
    assert sum(limit.admits(50 + ms / 1000) for ms in range(5000)) == pytest.approx(510, abs=1)
    assert all(limit.admits(60 + step / 99) for step in range(500))


def test_request_above_the_rate_is_slowed_down_and_counted(tmp_path):
    fill(tmp_path, 1, 10)
    with slow_s3.running(tmp_path, rate=0.001) as server:
        get = getter(server)
        assert get()["Body"].read() == content("0000", 10)
        with pytest.raises(ClientError, match="SlowDown"):
            get()
        assert (server.stats()["requests"], server.stats()["throttled"]) == (2, 1)
