"""GitHub's limits, as its documentation states them."""

import time

import pytest

from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError
from fitroom.engines.llama_cpp.releases import fetch_release
from tests.rig.releases import LoopbackReleases


@pytest.fixture
def github(isolated, monkeypatch):
    with LoopbackReleases() as server:
        server.add_build("b12774", "ubuntu-x64", b"")
        server.make_stable("b12774")
        monkeypatch.setenv("FITROOM_RELEASES_URL", server.url)
        yield server


def test_the_stable_build_takes_two_calls_however_many_files_it_has(github):
    for number in range(150):
        github.add("b12774", f"file-{number}", b"")
    assert len(fetch_release("latest", Cancel()).files) == 151
    assert github.calls_left == 58


@pytest.mark.parametrize(
    ("status", "headers", "wait"),
    [
        (403, {"x-ratelimit-remaining": 0, "x-ratelimit-reset": 1200}, "20 min"),
        (429, {"x-ratelimit-remaining": 0, "x-ratelimit-reset": 1200}, "20 min"),
        (403, {"x-ratelimit-remaining": 41, "retry-after": 300}, "5 min"),
        (429, {"x-ratelimit-remaining": 0, "x-ratelimit-reset": 1200, "retry-after": 300}, "5 min"),
        (429, {}, "(1 min|60 s)"),
    ],
)
def test_each_kind_of_limit_says_how_long_to_wait(github, status, headers, wait):
    if "x-ratelimit-reset" in headers:
        headers = headers | {"x-ratelimit-reset": int(time.time()) + headers["x-ratelimit-reset"]}
    github.refusal = (status, headers)
    with pytest.raises(FitroomError, match=f"no more requests for {wait}"):
        fetch_release("latest", Cancel())
    assert len(github.requests) == 1
