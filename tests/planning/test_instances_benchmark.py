from simulator_client.bench.planning import instances


def test_the_benchmarks_plans_cost_less_than_its_list_schedule_at_the_same_speed(monkeypatch):
    for name, value in {"_SAMPLES": 4, "_EVALUATIONS": 200, "METHOD_NAMES": ("moheft",)}.items():
        monkeypatch.setattr(instances, name, value)
    result = instances._fronts("lab", 0)
    (seconds, cost), (list_seconds, list_cost) = result["default"][0], result["one instance"][0]
    assert seconds <= list_seconds
    assert cost < list_cost
    [row] = instances._against_list_schedules({"lab": result}).rows
    assert row[4] == f"{seconds:,.0f} s, {cost:.2f}"
    shares = instances._shares([result]).rows[0]
    assert 0 < float(shares[-1]) < float(shares[1]) <= 1
