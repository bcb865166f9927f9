"""Runs a command in the test's own process, which saves the second or two of a start."""

import io
import json
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from raise_cli.main import main


def run_here(*arguments, cwd="."):
    line, out, err = ["raise-scheduler", *map(str, arguments)], io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", line),
        chdir(cwd),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as end,
    ):
        main()
    return subprocess.CompletedProcess(line, end.value.code, out.getvalue(), err.getvalue())


def json_here(*arguments, cwd="."):
    result = run_here(*arguments, "--json", cwd=cwd)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
