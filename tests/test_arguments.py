from datetime import timedelta

import pytest

from langcode.models import OpenAIModel


def test_a_timeout_that_looks_like_seconds_warns_at_the_callers_line():
    with pytest.warns(UserWarning, match="30 milliseconds, not seconds") as caught:
        OpenAIModel(timeout=30)
        OpenAIModel(timeout=timedelta(milliseconds=30))
    assert [warning.filename for warning in caught] == [__file__]
