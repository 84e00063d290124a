import gc

import pytest

from fitroom.core.collector import collector_paused


def test_the_collector_resumes_after_nested_pauses_and_a_failure():
    with pytest.raises(OSError), collector_paused():
        with collector_paused():
            assert not gc.isenabled()
        assert not gc.isenabled()
        raise OSError
    assert gc.isenabled()
