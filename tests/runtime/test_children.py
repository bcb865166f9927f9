import json

import pytest

from service.runtime.children import Child
from service.settings import Settings


def last_words(module, settings, capfd):
    child = Child(module, settings)
    assert child.process.wait() == 1
    child.stop()
    [record] = map(json.loads, capfd.readouterr().err.splitlines())
    return record


@pytest.mark.parametrize("name", ["learner_process", "forecast_process"])
def test_a_child_that_starts_in_an_outage_only_warns(name, redis_server, tmp_path, capfd):
    redis_server.kill()
    settings = Settings(data_dir=tmp_path, redis_url=redis_server.url, log_format="json")
    record = last_words(f"service.runtime.{name}", settings, capfd)
    assert (record["level"], "exception" in record) == ("warning", False)
    assert name in record["message"]


def test_a_childs_crash_is_one_record_of_the_log(tmp_path, monkeypatch, capfd):
    program = "from service.runtime.children import Parent\nParent(0)\n1 / 0\n"
    (tmp_path / "crashing.py").write_text(program)
    monkeypatch.syspath_prepend(tmp_path)
    record = last_words("crashing", Settings(data_dir=tmp_path, log_format="json"), capfd)
    assert record["level"] == "error"
    assert "ZeroDivisionError" in record["exception"]
