"""Clouds' price lists, as they are read and as `plan` uses them."""

import json
import random

import pytest

from raise_cli.app import app
from service.core.errors import InvalidInputError
from simulator_client.files import price_lists
from simulator_client.files.price_lists import read_price_list
from support.plan_checks import check_answer, check_matches, list_schedule_points

GIB = 2**30
QUICK = ("--max-evaluations", 100, "--time-limit", 60)
EXPORT = """\
"Name","API Name","Instance Memory","vCPUs","On Demand","Spot"
"Tiny","t.nano","0.5 GiB","2 vCPUs   for a   1h 12m   burst","$0.0050 hourly","$0.0010 hourly"
"Wide","w.big","32.0 GiB","16 vCPUs","$0.6800 hourly","unavailable"
"Bare","w.bare","256.0 GiB","128 vCPUs","unavailable","unavailable"
"""


@pytest.fixture
def file(tmp_path):
    def write(text, name="prices.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


@pytest.fixture
def plan_with_remarks(capsys):
    def run(*arguments):
        app(["plan", *map(str, (*arguments, *QUICK)), "--json"], standalone_mode=False)
        printed = capsys.readouterr()
        return json.loads(printed.out), printed.err

    return run


def pipeline(file):
    """Return a WfFormat file whose tasks record cores and memory, and those tasks for `/plan`."""
    rng, tasks = random.Random(0), []
    for sample in range(6):
        for stage, (cores, gib) in enumerate([(2, 1), (8, 24), (1, 12)]):
            name, parents = f"s{stage}_{sample}", [f"s{stage - 1}_{sample}"] * (stage > 0)
            needs = {"slots": cores, "resources": {"memory": gib * GIB}}
            workload = 16 * rng.randint(30, 300)
            tasks.append({"id": name, "parents": parents, "workload": workload, **needs})
    recorded = [
        {
            "name": task["id"],
            "parents": task["parents"],
            "runtimeInSeconds": task["workload"] / 16,
            "cores": task["slots"],
            "memoryInBytes": task["resources"]["memory"],
        }
        for task in tasks
    ]
    document = {"schemaVersion": "1.4", "workflow": {"tasks": recorded}}
    return file(json.dumps(document), "pipeline.json"), tasks


def test_an_export_is_planned_as_it_was_downloaded(file, plan_with_remarks):
    answer, remarks = plan_with_remarks("montage:12", "--machines", file(EXPORT), "--instances", 1)
    same = {"speed": 16, "bandwidth": None}
    assert answer["machines"] == [
        {"id": name, "price_per_hour": price, "slots": slots, "resources": {"memory": size}, **same}
        for name, price, slots, size in [
            ("t.nano", 0.005, 2, GIB / 2),
            ("w.big", 0.68, 16, 32 * GIB),
        ]
    ]
    for words in (
        "no price: 'w.bare'",
        "every core is taken to be as fast as the recorded one",
        "burstable or shared: 't.nano'",
        "--billing span",
    ):
        assert words in remarks


@pytest.mark.parametrize(
    "text",
    [
        "Name,API Name,Instance Memory,vCPUs,GPUs,Windows On Demand cost,Linux On Demand cost\n"
        'Big,g,"1,024 GiB",8 vCPUs,2X V100 (NVlink),$9 hourly,$2.0000 hourly\n',
        'API Name,Memory,vCPUs,GPUs,On Demand\ng,1 TiB,8,2,"$1,460.00 monthly"\n',
        "InstanceType,AcceleratorCount,vCPUs,MemoryGiB,Price,Region\n"
        "g,2.0,8.0,1024,2.5,north\ng,2.0,8.0,1024,2,south\n,1,,,32,north\n",
        "Prices\n\nMACHINE TYPE;VIRTUAL CPUS;RAM (MiB);GPU count;Price (USD/hour)\r\n"
        "g;8;1048576;2;2 USD\r\nfree;8;1024;0;0\r\nTotal;16;1049600;2;2\r\n",
        "VM Size\tvCPU(s)\tMemory (GiB)\tGPU\tPay as you go\ng\t8\t1024\t2x T4\t€2/hour\n",
        "Machine type,vCPUs,Memory,GPUs,Price (EUR)\ng,8,1 TiB,2,€2.00 / 1 hour\n",
        "Name,vCPUs,RAM,GPUs,$/hr,$/mo,Notes\n"
        "g,8,1 TiB,2,$2,$1460,clock speed: 3 GHz\nh,64,2 TiB,8,Contact sales,,\n",
    ],
    ids=["ec2", "monthly", "regions", "titled", "tabs", "euros", "web page"],
)
def test_each_kind_of_list_gives_the_same_type(file, text):
    [only] = read_price_list(file(text), 1.0, lambda _: None).types
    amounts = {"slots": 8, "resources": {"gpu": 2, "memory": 1024 * GIB}}
    assert only.as_json() == {
        "id": "g",
        "speed": 1,
        "price_per_hour": 2,
        "bandwidth": None,
        **amounts,
    }


@pytest.mark.parametrize(("cell", "rate"), [("8 Gb/s", 1e9), ("8 GB/s", None), ("12500", None)])
def test_a_network_column_is_read_or_remarked_on(file, cell, rate):
    remarks = []
    path = file(f"Name,vCPUs,Network,Price\na,2,{cell},1")
    [only] = read_price_list(path, 1.0, remarks.append).types
    assert only.machine.bandwidth == rate
    assert any("transfers take no time" in remark for remark in remarks) == (rate is None)


def test_the_cheapest_row_of_a_type_gives_its_count(file):
    path = file("Name,vCPUs,Price,count\na,2,5,1\na,2,3,")
    prices = read_price_list(path, 1.0, lambda _: None)
    assert [each.price_per_hour for each in prices.rentals(prices.types, 2)] == [3, 3]


def test_what_a_list_leaves_open_is_assumed_with_a_remark(file):
    text = (
        "name,numberOfCores,memoryInMB,GPUs,Network Performance,linuxPrice,count\n"
        "a,0.25,1,1/2X A10,Up to 8 Gigabit,0.01,\n"
        "b,4,16,N/A,2x 100 Gigabit,0.2,1\nc,8,32,,Low,0.4,2"
    )
    remarks = []
    prices = read_price_list(file(text), 1.0, remarks.append)
    machines = [each.machine for each in prices.rentals(prices.types, 3)]
    assert [(m.id, m.slots, m.resources, m.bandwidth) for m in machines] == [
        *((f"a-{n}", 1, (("memory", GIB),), 1e9) for n in (1, 2, 3)),
        ("b", 4, (("memory", 16 * GIB),), 25e9),
        *((f"c-{n}", 8, (("memory", 32 * GIB),), 1e9) for n in (1, 2)),
    ]
    for words in ("taken to be in GiB", "shared: 'a'", "lowest bandwidth, for lack of one: 'c'"):
        assert any(words in remark for remark in remarks)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("API Name,On Demand\na,1", "no column is headed 'vCPUs'"),
        ("API Name,vCPUs,Spot\na,2,1", "no column gives each type's price"),
        ("API Name,vCPUs,On Demand\na,2,unavailable", "no row has a name, cores and a price"),
        ("API Name,vCPUs,On Demand\na,many,1", "line 2: the cores of 'a' are 'many'"),
        ("API Name,vCPUs,On Demand\na,5000,1", "line 2: .* give 1 to 4096"),
        ("API Name,vCPUs,On Demand\na,2,$1 weekdays", "line 2: the price_per_hour is"),
        ("API Name,vCPUs,On Demand\na,2,-1", "line 2: .* from 0"),
        ("API Name,vCPUs,On Demand\na,2,$1\nb,2,1 EUR", "line 3: .* one currency"),
        ("API Name;vCPUs;On Demand\na;2;1,500 €", "decimal comma"),
        ("API Name,vCPUs,GPUs,On Demand\na,2,T4,1", "the GPUs of 'a' are 'T4'"),
        ("API Name,vCPUs,On Demand\na,2,1\nb,2,1\nc,2,1", "over 2 types"),
        pytest.param("API Name,vCPUs,On Demand" + "\n" * 100_001, "100,000 lines", id="long"),
    ],
)
def test_a_bad_list_is_refused_with_its_place(file, monkeypatch, text, words):
    monkeypatch.setattr(price_lists, "MAX_TYPES", 2)
    with pytest.raises(InvalidInputError, match=f"prices.csv: .*{words}"):
        read_price_list(file(text), 1.0, lambda _: None)


@pytest.mark.parametrize(
    "text", ["cpu:\n  speed: 16\n  price: 0.1\n", "id,speed,cores,price\ncpu,16,4,0.1\n"]
)
def test_a_machines_file_is_no_price_list(file, text):
    assert read_price_list(file(text), 1.0, pytest.fail) is None


@pytest.mark.parametrize(("billing", "instances"), [("span", 4), ("held", 50)])
def test_a_long_list_is_cut_down_without_losing_to_any_of_its_types(
    file, plan_with_remarks, billing, instances
):
    rng, (path, tasks), types = random.Random(1), pipeline(file), []
    for number in range(240):
        slots, gib = rng.choice([1, 2, 2, 4, 4, 8, 16, 48]), rng.choice([1, 2, 4])
        price = round(slots * (0.03 + 0.005 * gib) * rng.uniform(0.8, 1.3), 4)
        amounts = {"slots": slots, "resources": {"memory": slots * gib * GIB}}
        types.append({"id": f"t{number}", "speed": 16, "price_per_hour": price, **amounts})
    rows = [
        f"{t['id']},{t['slots']},{t['resources']['memory']},{t['price_per_hour']}" for t in types
    ]
    prices = file("\n".join(["API Name,vCPUs,Memory,On Demand", *rows]))
    flags = ["--billing", billing, "--billing-unit", 60, "--instances", instances]
    answer, remarks = plan_with_remarks(path, "--machines", prices, *flags, "--max-plans", 2)
    assert "of its 240 types" in remarks
    assert ("fewer of each type" in remarks) == (instances == 50)
    body = {"tasks": tasks, "billing": billing, "billing_unit": 60}
    check_answer({**body, "machines": answer["machines"]}, answer)
    check_matches(answer, list_schedule_points({**body, "machines": types}))


def test_recorded_cores_count_only_where_a_machine_has_several(file, plan_with_remarks):
    path, tasks = pipeline(file)
    shared = file("id,speed,price,cores,memory\nbig,16,1,16,64 GiB\n")
    answer, _ = plan_with_remarks(path, "--machines", shared)
    check_answer({"tasks": tasks, "machines": answer["machines"]}, answer)
    seconds = sum(task["workload"] for task in tasks) / 16
    assert answer["plans"][0]["makespan"] < seconds / 2

    answer, remarks = plan_with_remarks(path, "--machines", file("id,speed,price\nbig,16,1\n"))
    assert answer["plans"][0]["makespan"] == seconds
    assert "cores and memory: ignored" in remarks

    with pytest.raises(InvalidInputError, match="'s1_0' needs 8 slots, and no machine has over 4"):
        plan_with_remarks(path, "--machines", file("API Name,vCPUs,On Demand\na,4,1"))


def test_unreadable_memory_is_refused_only_if_a_task_has_needs(file, plan_with_remarks):
    machines = file("id,speed,price,memory\nbig,16,1,64G\n")
    assert "so it is ignored" in plan_with_remarks("montage:9", "--machines", machines)[1]
    with pytest.raises(InvalidInputError, match="write 64 GB or 64 GiB"):
        plan_with_remarks(pipeline(file)[0], "--machines", machines)
