import json

import pytest

from raise_cli.app import app

pytest.register_assert_rewrite("support.plan_checks")


@pytest.fixture
def run_in_process(capsys):
    """A command's output, parsed if it is JSON. A refusal raises."""

    def run(*arguments):
        app([str(each) for each in arguments], standalone_mode=False)
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return run
