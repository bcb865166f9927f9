"""The mark of tests that CI leaves out for their time."""

import os

import pytest

long = pytest.mark.skipif(not os.environ.get("LONG"), reason="set LONG=1 to run it")
