"""When a job's mark frees its node. These need no Snakemake."""

import subprocess
from types import SimpleNamespace

import pytest

from raise_client._engines import snakemake_markers


@pytest.mark.parametrize(("status_cmd", "waits_for_the_poll"), [("sacct", False), (None, True)])
def test_a_node_waits_only_for_a_poll_that_comes_at_once(
    tmp_path, monkeypatch, status_cmd, waits_for_the_poll
):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(snakemake_markers, "time", clock)
    executor = SimpleNamespace(
        get_job_exec_prefix=lambda job: "",
        get_job_exec_suffix=lambda job: "",
        executor_settings=SimpleNamespace(status_cmd=status_cmd),
        sleep=None,
    )
    workflow, job = SimpleNamespace(local_exec=False), object()
    loop = SimpleNamespace(workflow=workflow, executor=executor, wake=lambda: None)
    with snakemake_markers.Markers(tmp_path / "marks", loop) as markers:
        markers.watch(job)
        assert markers.done() == []
        subprocess.run(["sh", "-c", executor.get_job_exec_suffix(job)], check=True)
        assert markers.done() == ([] if waits_for_the_poll else [job])
        clock.now = 0.5
        assert markers.done() == [job]
