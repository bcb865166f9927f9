import pytest

from service.core.errors import InvalidInputError
from service.core.specs import MachineSpec
from simulator_client.files.catalogue import load_rentals
from simulator_client.files.machines import load_machines
from simulator_client.workloads.arrivals import NamedDag
from simulator_client.workloads.recorded_arrivals import recorded_arrivals
from support.builders import dag

DAGS = [NamedDag("Montage_25", dag(a=1)), NamedDag("été", dag(b=1))]


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "input.txt").write_bytes(text.encode(encoding))
        return tmp_path / "input.txt"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "id,speed,count\nvieux é,1.5,\ngpu,96,2\n",
        "Machines: March, 2026\n\n ID ; Speed ; COUNT\r\nvieux é; 1.5 ;1\r\n;;\r\ngpu;96;2;\r\n",
        'Speed\n\nsep=\t\n"speed"\tName\n1.5\tvieux é\n# retired\t3\n96\tgpu-1\n96\tgpu-2',
        "machines:\n  - {id: vieux é, speed: 1.5}\n  - Name: gpu\n    SPEED: '96'\n    count: 2\n",
        "[Rack A]\nOurs: name, speed, count\nid,speed\nvieux é,1.5\n;;\ngpu-1,96\ngpu-2,96",
        "#machines: id,speed\n- {id: vieux é, speed: 1.5}\n- {id: gpu, speed: 96, count: 2}",
        "vieux é: 1.5\ngpu: {speed: 96, count: 2}\n",
        '{"machines": [{"id": "vieux é", "speed": "1.5"}, {"id": "gpu", "speed": 96, "count": 2}]}',
        '[{"id": " vieux é ", "speed": 1.5}, {"id": "gpu", "speed": 96, "count": 2.0}]',
    ],
)
def test_machines_however_written(file, text, encoding):
    machines = load_machines(str(file(text, encoding)), pytest.fail)
    assert [(m.id, m.speed) for m in machines] == [("vieux é", 1.5), ("gpu-1", 96), ("gpu-2", 96)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["é", "Müller", "œuvre €"])
def test_a_two_line_file_is_decoded(file, name, encoding):
    [machine] = load_machines(str(file(f"id,speed\n{name},1", encoding)), pytest.fail)
    assert machine.id == name


@pytest.mark.parametrize(
    "text",
    [
        'id,speed,cores,memory,gpu,labels,kind\nn,2,16,1.5 GiB,2,"ssd, eu",new\n',
        "Host;Speed;CPUs;RAM (MiB);GPUs;Labels;Kind\nn;2;16.0;1536;2;ssd|eu;new\n",
        "id,speed,slots,mem_gib,resources,labels,kind\nn,2,16,1.5,gpu=2,['ssd'; 'eu'],new\n",
        "nodes:\n  n: {speed: 2, cores: 16, memory: 1536Mi, gpus: 2, labels: [ssd, eu], kind: new}",
        "resources: [{id: n, speed: 2, cores: 16, mem: 1.5gib, gpu: 2, label: ssd;eu, kind: new}]",
        '{"id": "n", "speed": 2, "slots": 16, "resources": {"memory": 1610612736, "gpu": 2},'
        '"labels": ["ssd", "eu"], "kind": "new"}',
    ],
)
def test_a_machine_keeps_its_equipment_however_written(file, text):
    resources = (("gpu", 2), ("memory", 1.5 * 2**30))
    expected = MachineSpec("n", 2, 16, ("ssd", "eu"), resources=resources, kind="new")
    assert load_machines(str(file(text)), pytest.fail) == [expected]


@pytest.mark.parametrize(
    ("size", "expected"),
    [("24 GB", 24e9), ("2TiB", 2**41), ("6.4e10", 64e9), ("512 bytes", 512), ("0", 0), ("", 0)],
)
def test_a_size_of_memory(file, size, expected):
    [machine] = load_machines(str(file(f"speed,memory\n1,{size}")), pytest.fail)
    assert dict(machine.resources).get("memory", 0) == expected


def test_equipment_that_no_task_needs_is_ignored_with_a_remark_if_it_cannot_be_read(file):
    path, remarks = str(file("id,speed,cores,memory,gpu\na,1,4,64,A100\nb,2,8,32,")), []
    machines = load_machines(path, remarks.append, tasks_have_needs=False)
    assert machines == [MachineSpec("a", 1, 4), MachineSpec("b", 2, 8)]
    assert ["'A100'" in remarks[0], "in no unit" in remarks[1], len(remarks)] == [True, True, 2]


def test_slots_count_before_cores_with_a_remark(file):
    remarks = []
    [machine] = load_machines(str(file("- {speed: 1, cores: 8, slots: 2}")), remarks.append)
    assert (machine.slots, "its slots count" in remarks[0]) == (2, True)


def test_a_machine_without_memory_among_others_is_remarked_on(file):
    remarks = []
    load_machines(str(file("id,speed,count,memory\na,1,1,8 GB\nb,1,3,")), remarks.append)
    assert "no memory is given for 'b-1' and 2 more" in remarks[0]


def test_the_papers_pools_are_slowest_first():
    assert [m.speed for m in load_machines("3X2", pytest.fail)] == [8, 8, 16, 16, 32, 32]


def test_a_column_that_is_not_read_is_named(file):
    remarks = []
    assert len(load_machines(str(file("speed,cuont\n1,5")), remarks.append)) == 1
    assert "ignored 'cuont'" in remarks[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("id;speed\nm;1,5", "line 2: the speed of 'm' is '1,5'.*decimal comma"),
        ("id,speed\nm,1,5", "line 2 has 3 cells.*decimal comma"),
        ("speed\n1,5", "decimal comma"),
        ("- {id: m, speed: 1,5}", "decimal comma"),
        ("id,speed\nm,0", "line 2: machine 'm' needs a speed above 0"),
        ("id,speed\nm,", "needs a speed"),
        ("id,speed\nm,nan", "finite"),
        ("id,speed\nm,1\nm,2", "duplicate machine id 'm'"),
        ("id,speed,count\nm,1,2.5", "whole number"),
        ("id,speed,count\nm,1,10001", "line 2: .* at most 10,000 more"),
        ("id,speed,Speed\nm,1,2", "both give the speed"),
        ("id,speed\nm,1\nTotal,1", "line 3: 'Total' looks like a row of totals"),
        ('[{"speed": NaN}]', "finite"),
        ('id,speed,notes\na,8,"big\nb,16,x', "line 2: a quote is never closed"),
        ("id,speed,memory\nm,1,64", "line 2: the memory of 'm' is 64, in no unit"),
        ("speed,memory\n1,64G", "write 64 GB or 64 GiB"),
        ("speed;memory\n1;1,5 GiB", "decimal comma"),
        ("speed,memory\n1,8 Gbit", "a size such as 24 GiB"),
        ("speed,memory\n1,-8 GB", "0 or more"),
        ("speed,memory,mem_gb\n1,8 GB,9", "memory of 'm1' is given twice"),
        ("speed,gpu\n1,A100", "gpu count of 'm1' is 'A100'"),
        ("speed,cores\n1,0.5", "cores of 'm1' is 0.5; give a whole number"),
        ("speed,cores\n1,5000", "line 2: .*5000 slots"),
        ("speed,resources\n1,licence", "licence=2"),
        ("- {speed: 1, resources: {licence: -1}}", "machines\\[0\\]: .*-1.0 of 'licence'"),
        ("id,speed\n", "no machines"),
        ("id,pace\nm,1", "no column is headed 'speed'"),
        ("", "no column is headed 'speed'"),
    ],
)
def test_bad_machines_are_refused_with_the_place(file, text, words):
    with pytest.raises(InvalidInputError, match=f"input.txt: .*{words}"):
        load_machines(str(file(text)), pytest.fail)


@pytest.mark.parametrize(
    "text",
    [
        "id,speed,price_per_hour,count\nold,8,0.06,1\ngpu,96,2,\n",
        "Name;Speed;Price ($/h);Count\r\nold;8;$0.06;1\r\ngpu;96;$ 2;\r\n",
        "old: {speed: 8, price: 0.06 €, count: 1}\ngpu: {speed: 96, price: 2}\n",
    ],
)
def test_prices_however_written(file, text):
    rentals = load_rentals(file(text), 2, pytest.fail)
    prices = [(each.machine.id, each.price_per_hour) for each in rentals]
    assert prices == [("old", 0.06), ("gpu-1", 2), ("gpu-2", 2)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("id,speed,price\n", "no machines"),
        ("id,speed,price\nm,1,1\nm,2,1", "duplicate machine id 'm'"),
        ("id,speed,price,count\na,1,1,150\nb,1,1,51", "line 3: .* at most 50 more machines"),
        ("id,speed,price\na,1,$1\nb,1,1 €", "line 3: .* one currency"),
        ("id;speed;price\na;1;0,06 €", "decimal comma"),
        ("id,speed,price\na,1,$", "line 2: the price_per_hour is '\\$'"),
        ("id,speed,price\na,1,-1", "from 0"),
    ],
)
def test_bad_prices_are_refused_with_the_file(file, text, words):
    with pytest.raises(InvalidInputError, match=f"input.txt: .*{words}"):
        load_rentals(file(text), 1, pytest.fail)


@pytest.mark.parametrize(
    "text",
    [
        "time,workflow\n0,Montage_25\n90.5,été\n",
        "Arrivals\n\nWORKFLOW;Arrival (s)\r\nÉTÉ.json.gz; 90.5\r\n;\r\nruns\\montage_25.xml;0\r\n",
        "file,timestamp\nMontage_25,2026-01-31 23:59:00\nété,2026-02-01T00:00:30.5\n",
        "name,submitted_at\nMontage_25,2026-01-31T12:00:00Z\nété,2026-01-31T13:01:30.5+01:00\n",
    ],
)
def test_arrivals_however_written(file, text):
    arrivals = recorded_arrivals(file(text), DAGS, None, pytest.fail)
    assert [(a.time, a.dag) for a in arrivals] == [(0, DAGS[0].dag), (90.5, DAGS[1].dag)]


@pytest.mark.parametrize(
    "text",
    [
        "time,owner,priority,deadline\n60,,,\n0,ana,2,90\n",
        "Due;Team;Time;Priority\n;;2026-01-31 10:01;\n2026-01-31 10:01:30;ana;2026-01-31 10:00;2\n",
    ],
)
def test_arrivals_with_owners_priorities_and_deadlines(file, text):
    arrivals = recorded_arrivals(file(text), DAGS, None, pytest.fail, with_terms=True)
    terms = [(a.time, a.owner, a.priority, a.deadline) for a in arrivals]
    assert terms == [(0, "ana", 2, 90), (60, None, 0, None)]
    with pytest.raises(InvalidInputError, match="line 2: the deadline 30 is before the time 60"):
        recorded_arrivals(file("time,deadline\n60,30"), DAGS, None, pytest.fail, with_terms=True)


def test_numbers_that_may_be_a_spreadsheets_dates_are_remarked_on(file):
    remarks = []
    recorded_arrivals(file("time\n46024.5\n46025.25"), DAGS, None, remarks.append)
    assert "spreadsheet" in remarks[0]


@pytest.mark.parametrize("text", ["time\n7\n5\n5\n", "7\n\n5\n5"])
def test_times_alone_take_workflows_at_random(file, text):
    arrivals = recorded_arrivals(file(text), DAGS, 1, pytest.fail)
    assert [arrival.time for arrival in arrivals] == [5, 5, 7]
    assert len({arrival.workflow_id for arrival in arrivals}) == 3


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("time\n01/02/2026 10:00", "line 2: the time '01/02/2026 10:00' is ambiguous"),
        ("time\n2026-01-02\n5", "line 3: .* ambiguous"),
        ("time\n2026-01-02T10:00Z\n2026-01-02T11:00", "line 3: .* time zone"),
        ("time;workflow\n1,5;été", "decimal comma"),
        ("time\n1767225600000", "milliseconds"),
        ("time (ms)\n5", "no column is headed 'time'"),
        ("time\n-1", "from 0 up"),
        ("time,workflow\n,été", "line 2: the time is missing"),
        ("time,workflow\n1,other", "line 2: no workflow is called 'other'"),
        ("time,workflow\n", "no arrivals"),
    ],
)
def test_bad_arrivals_are_refused_with_the_place(file, text, words):
    with pytest.raises(InvalidInputError, match=f"input.txt: .*{words}"):
        recorded_arrivals(file(text), DAGS, None, pytest.fail)


@pytest.mark.parametrize(
    "text",
    [
        "time\n1 Mar 2026 09:00\n1 Mar 2026 09:02:30",
        "28 Feb 2026 23:57:30\n1 Mar 2026",
        "Date;Note\n13/03/2026 09:00;a\n13/03/2026 09:02:30;b",
        "JobID|Submit\n1|2026-03-01T09:00:00\n1.batch|2026-03-01T09:01:00\n2|2026-03-01T09:02:30",
    ],
)
def test_arrivals_may_be_spelled_out_or_come_from_sacct(file, text):
    assert [each.time for each in recorded_arrivals(file(text), DAGS, 0, print)] == [0, 150]


def test_rows_above_a_repeated_header_are_not_lost(file):
    with pytest.raises(InvalidInputError, match=r"line 2: .*'Old ones' needs a speed"):
        load_machines(str(file("id,speed\nOld ones\na,1\nid,speed\nb,2")), print)
