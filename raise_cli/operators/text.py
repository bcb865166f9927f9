"""Ids and times, as the operators' commands print them."""

from datetime import datetime

from raise_client import bodies
from service.core.durations import duration_in_words

# A virtual clock usually counts from 0, and has no dates.
_DATES = (1e9, 1e11)
# An older forecast is shown with its age.
_RECENT_SECONDS = 30.0


def name(text: str | None) -> str:
    """Return an id as it is, or quoted if it has characters that a terminal would act on."""
    if text is None:
        return "-"
    return text if text.isprintable() else repr(text)


def moment(time: float) -> str:
    if not _DATES[0] < time < _DATES[1]:
        return f"t = {time:,.1f} s"
    return datetime.fromtimestamp(time).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def relative(time: float, now: float) -> str:
    length = duration_in_words(abs(time - now))
    return "now" if time == now else f"in {length}" if time > now else f"{length} ago"


def finish(workflow: bodies.ListedWorkflow, now: float) -> str:
    """Say when the workflow should finish, or how long it took."""
    expected, times, basis = (
        workflow["expected_finish"],
        workflow["finish_range"],
        workflow["forecast"],
    )
    if workflow["flowtime"] is not None:
        return f"took {duration_in_words(workflow['flowtime'])}"
    if basis is None:
        return "-"
    if expected is None or times is None:
        return "never: a task has no machine"
    if basis["method"] != "simulation":
        return f"{relative(expected, now)} (a rough estimate)"
    earliest, latest = (duration_in_words(time - now) for time in times)
    notes = [f"{earliest} to {latest}"]
    if basis["outdated"]:
        notes.append("from before the latest change")
    elif now - basis["as_of"] > _RECENT_SECONDS:
        notes.append(f"as of {relative(basis['as_of'], now)}")
    return f"{relative(expected, now)} ({', '.join(notes)})"


def deadline(workflow: bodies.ListedWorkflow, now: float) -> str:
    if workflow["deadline"] is None:
        return "-"
    status = workflow["deadline_status"]
    return relative(workflow["deadline"], now) + (f", {status.replace('_', ' ')}" if status else "")
