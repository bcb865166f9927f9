// One workflow: when it will finish, why it waits, its timeline and its tasks.

import { address, get, pathOf, query } from "./api.js";
import { legend, timeline } from "./charts.js";
import { h } from "./dom.js";
import { NONE, count, counted, duration, moment, needs, number, relative, sentence, words } from "./format.js";
import {
  PAGE_SIZE, action, badge, below, choice, chosen, figures, filters, heading, id, machineLink, meter,
  offset, ownerLink, pager, quiet, section, table, taskLink, textField, when,
} from "./widgets.js";
import { range } from "./workflows.js";

const STATUSES = {
  "": "any",
  not_started: "not started",
  waiting: "waiting for a parent",
  ready: "ready",
  assigned: "placed, with no start reported",
  running: "reported running",
  finished: "finished",
  cancelled: "cancelled",
};
const REASONS_SHOWN = 3;

function buttons({ id: workflow, status, priority, deadline, submitted_at, engine, progress }) {
  const cancel = (label) => action("cancel", label, { workflow, hasEngine: engine != null }, { class: "danger" });
  if (status === "abandoned") return cancel("Cancel…");
  if (status !== "running") return progress.stopping > 0 && action("free", "Free its room…", { workflow }, { class: "danger" });
  return [
    action("priority", "Change priority…", { workflow, priority }),
    action("deadline", "Change deadline…", { workflow, deadline, submitted: submitted_at }),
    cancel("Cancel…"),
  ];
}

function finishFigure(view) {
  if (view.flowtime != null) return { flowtime: duration(view.flowtime) };
  if (view.status !== "running") return {};
  if (view.expected_finish == null) {
    return { "expected finish": [badge("unplaceable"), below("no machine can have one of its tasks")] };
  }
  return { "expected finish": [when(view.expected_finish, view.now), below(range(view, view.now))] };
}

function summary(view) {
  const { now, progress, task_count: total, forecast } = view;
  const parts = Object.entries(progress).filter(([, tasks]) => tasks > 0);
  const text = `${parts.map(([name, tasks]) => `${count(tasks)} ${words(name)}`).join(", ")}, of ${counted(total, "task")}`;
  const shares = { good: progress.finished / total, busy: progress.running / total, off: progress.cancelled / total };
  return [
    figures({
      ...finishFigure(view),
      deadline: view.deadline == null
        ? NONE
        : [view.deadline_status && [badge(view.deadline_status), " "], when(view.deadline, now)],
      submitted: when(view.submitted_at, now),
      owner: ownerLink(view.owner),
      priority: number(view.priority),
      engine: view.engine ? id(view.engine) : NONE,
    }),
    meter(shares, text),
    h("p", text),
    view.open && view.status === "running" && below("It is open, so more tasks may come. The forecast has only these."),
    forecast?.unknown_run_times > 0 && below(`The run time of ${counted(forecast.unknown_run_times, "task")} is only a guess.`),
    forecast && now - forecast.as_of > 30 && below(`The forecast is from ${relative(forecast.as_of, now)}.`),
  ];
}

const reason = ({ reason, detail }) => [badge(reason), " ", sentence(detail)];

function whyItWaits({ id: workflow, tasks, matching_tasks }) {
  const rest = matching_tasks - tasks.length;
  const href = address({ view: "workflow", id: workflow, status: "not_started" });
  return [
    table(tasks.filter((task) => task.waiting_for), (task) => task.id, {
      task: (task) => taskLink(workflow, task.id),
      "waits for": (task) => reason(task.waiting_for),
    }, "No task waits."),
    rest > 0 && h("p", h("a", { href: `${href}#tasks` }, `and ${count(rest)} more`)),
  ];
}

function chart(workflow, { tasks, total, now }) {
  if (!tasks.length) return h("p", { class: "quiet" }, "No task has run, or is expected to.");
  const rows = tasks.map((bar) => ({
    ...bar, key: bar.task_id, label: taskLink(workflow, bar.task_id), tone: bar.critical ? "critical" : "",
  }));
  return [
    legend({ bar: "past", "bar expected": "expected", "bar critical": "on the critical path", present: "now" }),
    timeline(rows, now, "The tasks in time"),
    total > tasks.length && below(`It shows the critical path and an even sample: ${count(tasks.length)} of ${count(total)} tasks.`),
  ];
}

function criticalPath(workflow, { critical_path: path, critical_path_length: length, now }) {
  const rows = path.map((bar, place) => ({ ...bar, wait: place ? bar.start - path[place - 1].finish : null }));
  return [
    length > path.length && below(`The last ${count(path.length)} of ${count(length)} tasks.`),
    table(rows, (row) => row.task_id, {
      task: (row) => taskLink(workflow, row.task_id),
      machine: (row) => machineLink(row.machine_id),
      "wait after its parent": (row) => duration(row.wait && Math.max(0, row.wait)),
      start: (row) => relative(row.start, now),
      "run time": (row) => duration(row.finish - row.start),
    }, "There is none yet."),
  ];
}

function history(task, now) {
  if (!task.history.length) return NONE;
  const failures = task.failures ? `, ${counted(task.failures, "failure")}` : "";
  const entry = ({ time, event, machine_id }) =>
    h("li", event, machine_id && [" on ", machineLink(machine_id)], quiet(` ${moment(time, now)}`));
  return h("details", { open: query.task != null },
    h("summary", counted(task.history.length, "event") + failures),
    h("ol", task.history.map(entry)));
}

// An engine need not report starts, and the service then presumes them.
const statusOf = (task) => (task.status === "assigned" && !task.waiting_for ? "running" : task.status);

function tasks(view) {
  const { id: workflow, now } = view;
  const columns = {
    task: (task) => [taskLink(workflow, task.id), task.type && below(id(task.type))],
    status: (task) => badge(statusOf(task)),
    needs: (task) => id(needs(task)),
    machine: (task) => machineLink(task.machine_id),
    finish: (task) => when(task.finished_at ?? task.expected_finish ?? task.forecast?.finish, now),
    "waits for": (task) => (task.waiting_for ? reason(task.waiting_for) : NONE),
    history: (task) => history(task, now),
  };
  return [
    query.task
      ? h("p", h("a", { href: `${address({ view: "workflow", id: workflow })}#tasks` }, "Show all tasks"))
      : filters({ view: "workflow", id: workflow }, textField("q", "Id or type contains"), choice("status", "Status", STATUSES)),
    table(view.tasks, (task) => task.id, columns, "No task matches."),
    !query.task && pager(view.matching_tasks, "tasks"),
  ];
}

export async function workflow() {
  const name = query.id ?? "", path = pathOf("workflows", name);
  const page = { task: query.task, q: query.q, status: chosen("status", STATUSES), offset, limit: PAGE_SIZE };
  const [view, unstarted, times] = await Promise.all([
    get(path, { ...page, wait: 0 }),
    get(path, { status: "not_started", limit: REASONS_SHOWN, wait: 0 }),
    get("timeline", { workflow_id: name, wait: 0 }),
  ]);
  const list = section("tasks", query.task ? "Task" : "Tasks", tasks(view));
  // Someone who has picked a task or a filter has come for the list.
  const isListFirst = ["task", "q", "status", "offset"].some((each) => each in query);
  return [
    heading("Workflow", name, badge(view.status), h("div", { class: "buttons" }, buttons(view))),
    section("progress", "Progress", summary(view)),
    isListFirst && list,
    view.status === "running" && unstarted.tasks.length > 0 && section("why", "Why it waits", whyItWaits(unstarted)),
    section("timeline", "Timeline", chart(name, times)),
    section("path", "Critical path", criticalPath(name, times)),
    !isListFirst && list,
  ];
}
