"""The flags that users' scripts rely on. A new one is added here, and none is ever taken out."""

import pytest
import typer

from raise_cli.app import app
from raise_cli.setting_flags import with_setting_flags
from service.settings import LearnerSettings, Settings

RUNTIMES = "--default-runtime --reference-speed"
SCENARIO = f"""--machines --workflows -n --rate --arrivals --seed --ask --noise --hide --slow
    --failure-rate --site --load --recorded --need --owner --urgent --deadlines --deadline-factor
    {RUNTIMES}"""
SERVICE = "--url=RAISE_URL --api-key=RAISE_API_KEY --pool"
OPERATOR = f"{SERVICE} --json"
LEARNING = """--data-dir=RAISE_DATA_DIR --redis-url=RAISE_REDIS_URL --policy=RAISE_POLICY
    --model=RAISE_MODEL --learner-cpu=RAISE_LEARNER_CPU --window=RAISE_WINDOW --set=RAISE_SET
    --log-format=RAISE_LOG_FORMAT"""

# After `=` comes the variable that stands for the flag.
FLAGS = {
    "": "--version",
    "demo": "--workflows -n --paper --port --keep --json",
    "gain": """--machines --report --tasks --model=RAISE_MODEL --teach --url=RAISE_URL
        --api-key=RAISE_API_KEY --json --airflow-url --airflow-token=AIRFLOW_TOKEN
        --airflow-user=AIRFLOW_USER --airflow-password=AIRFLOW_PASSWORD --airflow-days""",
    "serve": f"""{LEARNING} --host=RAISE_HOST --port=RAISE_PORT --learner=RAISE_LEARNER
        --abandon-after=RAISE_ABANDON_AFTER --learner-timeout=RAISE_LEARNER_TIMEOUT
        --engine-timeout=RAISE_ENGINE_TIMEOUT --no-forecasts=RAISE_NO_FORECASTS
        --keys-file=RAISE_KEYS_FILE
        --snapshot-every=RAISE_SNAPSHOT_EVERY --advertise-url=RAISE_ADVERTISE_URL
        --max-unfinished-tasks=RAISE_MAX_UNFINISHED_TASKS
        --api-key=RAISE_API_KEY --read-key=RAISE_READ_KEY --allow-no-key=RAISE_ALLOW_NO_KEY""",
    **dict.fromkeys(["cordon", "uncordon"], OPERATOR),
    **dict.fromkeys(["status", "why"], f"{OPERATOR} --wait"),
    "workflows": f"{OPERATOR} --wait --status --owner --deadline --sort --limit",
    "cancel": f"{OPERATOR} --stopped --yes -y",
    "prioritize": f"{OPERATOR} --deadline",
    "shares": f"{OPERATOR} --replace",
    "replay": f"{SCENARIO} {SERVICE} --speedup --compare --flowtimes --json",
    "simulate": f"""{SCENARIO} --policy=RAISE_POLICY --model=RAISE_MODEL --set --compare
        --flowtimes --json""",
    "inspect": "--draw --json",
    "submit": f"{SERVICE} {RUNTIMES} --id --json",
    "generate": "--seed",
    "plan": f"""{RUNTIMES} --machines --instances --billing-unit --deadline --budget --method
        --time-limit --max-evaluations --max-plans --model --draw --seed --json --billing""",
    "train": f"""{RUNTIMES} --out --work-dir --profile --set --machines --seed --workers --dask
        --recorded        --json""",
    "bench": f"""{SCENARIO} --suite --files --only --policy --model=RAISE_MODEL --learning-budget
        --against --minutes --out --workers --dask --json""",
    "learn": LEARNING,
    "models": f"{SERVICE} --json",
    "backup": "--data-dir=RAISE_DATA_DIR --redis-url=RAISE_REDIS_URL --overwrite --json",
    "restore": "--data-dir=RAISE_DATA_DIR --redis-url=RAISE_REDIS_URL --json",
}


def test_every_command_keeps_its_flags_and_variables():
    root = typer.main.get_command(app)
    found = {
        name: {
            f"{flag}={option.envvar}" if option.envvar else flag
            for option in command.params
            if option.param_type_name == "option" and not option.hidden
            for flag in option.opts
        }
        for name, command in {"": root, **root.commands}.items()
    }
    assert found == {name: {*flags.split()} for name, flags in FLAGS.items()}


def settings_of(*flags):
    """Return the settings that a command with `serve`'s flags is given."""
    given, one_command = [], typer.Typer()

    def command(settings: Settings):
        given.append(settings)

    one_command.command()(with_setting_flags(command))
    one_command(list(flags), standalone_mode=False)
    return given[0]


def test_the_released_defaults_stay(monkeypatch):
    monkeypatch.delenv("RAISE_NO_FORECASTS")
    assert settings_of().model_dump(mode="json") == {
        **dict.fromkeys(["redis_url", "model", "window", "advertise_url", "keys_file"]),
        **{name: [] for name in ("changes", "api_key", "read_key")},
        "host": "127.0.0.1",
        "port": 8000,
        "data_dir": "raise-data",
        "policy": "raise",
        "learner": "process",
        "learner_cpu": 0.5,
        "learner_timeout": 1800,
        "abandon_after": 86_400,
        "engine_timeout": 30,
        "snapshot_every": 4096,
        "max_unfinished_tasks": 1_000_000,
        "no_forecasts": False,
        "allow_no_key": False,
        "log_format": "text",
    }


def test_a_flag_wins_over_its_variable_and_python_reads_variables_alike(monkeypatch):
    variables = {"SET": "a.b=1 c.d=2", "API_KEY": "s3cret other", "PORT": "81", "WINDOW": ""}
    for name, value in variables.items():
        monkeypatch.setenv(f"RAISE_{name}", value)
    settings = settings_of()
    assert settings == Settings()
    assert (settings.changes, settings.api_key) == (["a.b=1", "c.d=2"], ["s3cret", "other"])
    assert (settings.port, settings.window) == (81, None)
    assert "s3cret" not in repr(settings)

    monkeypatch.setenv("RAISE_PORT", "not a number")
    settings = settings_of("--set", "e.f=x y", "--api-key", "k", "--port", "82")
    assert (settings.changes, settings.api_key, settings.port) == (["e.f=x y"], ["k"], 82)


def test_the_learner_ignores_the_variables_of_the_server(monkeypatch):
    monkeypatch.setenv("RAISE_PORT", "not a number")
    assert LearnerSettings().policy == "raise"


@pytest.mark.parametrize(
    "line", ["--learner-cpu nan", "--learner-cpu 2", "--window 1", "--port 65536", "--policy x"]
)
def test_a_bad_value_names_its_flag(line):
    with pytest.raises(typer.BadParameter) as refusal:
        settings_of(*line.split())
    assert f"Invalid value for '{line.split()[0]}'" in refusal.value.format_message()
