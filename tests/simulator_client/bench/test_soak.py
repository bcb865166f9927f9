from simulator_client.bench.operations.soak import ROWS, soak


def test_a_short_soak_trims_its_journal_as_it_goes(redis_url):
    rows = soak(1500, redis_url, "--snapshot-every", "16", "--window", "128")
    assert len(rows) == ROWS
    assert rows[-1]["assignments"] >= 1500
    assert rows[-1]["oldest entry"] > 1
    assert any(row["learner"] for row in rows)
