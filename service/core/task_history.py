"""What has happened to a task, for people who ask. No decision depends on it."""

from service.core.task import HistoryEntry, Task

# Of earlier attempts, a task keeps this many entries.
_ENTRIES_KEPT = 30


def history_of(task: Task, is_running: bool) -> list[HistoryEntry]:
    """Return the task's entries, oldest first. A start may be presumed, if none was reported."""
    entries = list(task.past)
    if task.outcome == "cancelled":
        return entries
    if task.offered_at is not None:
        entries.append(HistoryEntry(task.offered_at, "offered", None))
    machine_id, answer = task.machine_id or task.ran_on, task.assignment
    # An assignment outlasts the loss of its machine, and is then among the earlier entries.
    assigned = HistoryEntry(answer.time, "assigned", answer.machine_id) if answer else None
    if assigned and assigned not in task.past:
        entries.append(assigned)
    if task.machine_id and not (answer and answer.machine_id == machine_id) and not is_running:
        entries.append(HistoryEntry(task.queued_at, "queued", machine_id))
    if is_running or (task.outcome and task.start < task.finish):
        entries.append(HistoryEntry(task.start, "started", machine_id))
    if task.outcome:
        entries.append(HistoryEntry(task.finish, "finished", machine_id))
    return entries


def end_attempt(task: Task, ending: HistoryEntry, is_running: bool) -> None:
    """Keep the present attempt's entries. Call it before the task leaves its machine."""
    if task.outcome != "cancelled" or ending.event == "reset":
        task.past = (*history_of(task, is_running), ending)[-_ENTRIES_KEPT:]
        task.offered_at = None
