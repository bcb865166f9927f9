"""The flags that users' scripts rely on. A new one is added here, and none is ever taken out."""

import typer

from raise_cli.main import app

RUNTIMES = "--default-runtime --reference-speed"
SCENARIO = f"""--machines --workflows -n --rate --arrivals --seed --ask --noise --hide --slow
    --failure-rate {RUNTIMES}"""
SERVICE = "--url=RAISE_URL --api-key=RAISE_API_KEY --pool"
LEARNING = """--data-dir=RAISE_DATA_DIR --redis-url=RAISE_REDIS_URL --policy=RAISE_POLICY
    --model=RAISE_MODEL --learner-cpu=RAISE_LEARNER_CPU --window=RAISE_WINDOW --set=RAISE_SET
    --log-format=RAISE_LOG_FORMAT"""

# After `=` comes the variable that stands for the flag.
FLAGS = {
    "": "--version",
    "demo": "--workflows -n --port --keep --json",
    "serve": f"""{LEARNING} --host=RAISE_HOST --port=RAISE_PORT --learner=RAISE_LEARNER
        --abandon-after=RAISE_ABANDON_AFTER --learner-timeout=RAISE_LEARNER_TIMEOUT
        --snapshot-every=RAISE_SNAPSHOT_EVERY --advertise-url=RAISE_ADVERTISE_URL
        --max-unfinished-tasks=RAISE_MAX_UNFINISHED_TASKS
        --api-key=RAISE_API_KEY --read-key=RAISE_READ_KEY --allow-no-key=RAISE_ALLOW_NO_KEY""",
    "replay": f"{SCENARIO} {SERVICE} --speedup --compare --flowtimes --json",
    "simulate": f"""{SCENARIO} --policy=RAISE_POLICY --model=RAISE_MODEL --set --compare
        --flowtimes --json""",
    "inspect": "--draw --json",
    "submit": f"{SERVICE} {RUNTIMES} --id --json",
    "generate": "--seed",
    "plan": f"""{RUNTIMES} --machines --instances --billing-unit --deadline --budget --method
        --time-limit --max-evaluations --max-plans --model --draw --seed --json""",
    "train": f"""{RUNTIMES} --out --work-dir --profile --set --machines --seed --workers --dask
        --json""",
    "bench": f"""{SCENARIO} --suite --files --only --policy --model=RAISE_MODEL --learning-budget
        --out --workers --dask --json""",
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
