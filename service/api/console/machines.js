// The list of machines, and one machine.

import { address, get, pathOf, query } from "./api.js";
import { legend, timeline } from "./charts.js";
import { h } from "./dom.js";
import { NONE, amount, count, counted, needs, number, relative, sentence } from "./format.js";
import {
  PAGE_SIZE, action, badge, below, choice, chosen, figures, filters, heading, id, machineLink, meter,
  offset, pager, quiet, section, table, taskLink, textField, when, workflowLink,
} from "./widgets.js";

const STATES = {
  "": "any", problem: "has a problem", active: "takes work", cordoned: "cordoned", draining: "draining", lost: "lost",
};
const ORDERS = { problems: "problems first", id: "id", busy: "busiest", speed: "fastest" };
const BARS_OF_A_KIND = 30;

const cordonButton = ({ id: machine, cordoned }, access) =>
  access.owner == null && action(cordoned ? "uncordon" : "cordon", cordoned ? "Uncordon…" : "Cordon…", { machine });

const state = ({ problems }) =>
  problems.length ? problems.map((each) => h("div", badge(each.kind), below(each.detail))) : badge("active");

function use({ slots, busy_slots, resources, free_resources }) {
  const rows = Object.entries(resources).map(([name, all]) => [name, all - free_resources[name], all]);
  return [["slots", busy_slots, slots], ...rows].map(([name, used, all]) => {
    const text = `${amount(name, used)} of ${amount(name, all)} ${name}`;
    return h("div", { class: "share" }, meter({ busy: used / all }, text), quiet(id(text)));
  });
}

const speed = (machine) => [
  number(machine.estimated_speed),
  below(machine.speed == null ? "" : `${number(machine.speed)} declared, `, `${counted(machine.observations, "task")} seen`),
];

const taskName = ({ workflow_id, task_id }) =>
  task_id == null ? quiet("another owner's task") : [taskLink(workflow_id, task_id), quiet(" of "), workflowLink(workflow_id)];
const keyOf = (task, place) => (task.task_id == null ? place : JSON.stringify([task.workflow_id, task.task_id]));
const lines = (tasks, more) => tasks.map((task, place) => h("div", { "data-key": keyOf(task, place) }, taskName(task), more?.(task)));

export async function machines(access) {
  const filter = { q: query.q, state: chosen("state", STATES), sort: chosen("sort", ORDERS) };
  const { machines: rows, total, now } = await get("machines", { ...filter, offset, limit: PAGE_SIZE });
  const rest = (row) => h("a", { href: address({ view: "machine", id: row.id }) }, `and ${count(row.running_count - row.running.length)} more`);
  const columns = {
    machine: (row) => [machineLink(row.id), row.kind && below(id(row.kind))],
    state,
    "in use": use,
    running: (row) => (row.running_count ? [lines(row.running), row.running_count > row.running.length && rest(row)] : NONE),
    queued: (row) => count(row.queued_count),
    "reserved for": (row) => row.reserved.length
      ? lines(row.reserved.slice(0, 3), (task) => quiet(`, ${relative(task.start, now)}`))
      : NONE,
    "learned speed": speed,
    action: (row) => cordonButton(row, access) || NONE,
  };
  return [
    h("div", { class: "heading" }, h("h1", "Machines")),
    h("section", { id: "machines" },
      filters({ view: "machines" },
        textField("q", "Id, kind or label contains"),
        choice("state", "State", STATES),
        choice("sort", "Sort by", ORDERS)),
      table(rows, (row) => row.id, columns, "No machine matches."),
      pager(total, "machines")),
  ];
}

const taskTable = (tasks, now, ifEmpty) =>
  table(tasks, keyOf, {
    task: (task) => [taskName(task), task.overdue && [" ", badge("overdue")]],
    needs: (task) => id(needs(task)),
    start: (task) => relative(task.start, now),
    "expected finish": (task) => when(task.finish, now),
  }, ifEmpty);

function chart({ finished, running, queue, reserved, now }) {
  const kinds = { running, queue, reserved, finished: [...finished].reverse() };
  const rows = Object.entries(kinds).flatMap(([kind, tasks]) =>
    tasks.slice(0, BARS_OF_A_KIND).map((task, place) => ({
      ...task, key: kind + keyOf(task, place), label: taskName(task), tone: task.overdue ? "overdue" : "",
    })));
  if (!rows.length) return h("p", { class: "quiet" }, "It has run nothing lately.");
  return [
    legend({ bar: "past", "bar expected": "expected", "bar overdue": "overdue", present: "now" }),
    timeline(rows, now, "The machine's tasks in time"),
  ];
}

export async function machine(access) {
  const view = await get(pathOf("machines", query.id ?? ""), { offset, limit: PAGE_SIZE });
  const { now, running_count, queued_count, problems } = view;
  const problem = ({ kind, detail }) => h("li", { "data-key": kind }, badge(kind), h("div", sentence(detail)));
  return [
    heading("Machine", view.id, !problems.length && badge("active"), h("div", { class: "buttons" }, cordonButton(view, access))),
    section("state", "State",
      problems.length > 0 && h("ul", { class: "problems" }, problems.map(problem)),
      figures({
        "in use": use(view),
        "learned speed": speed(view),
        kind: view.kind ? id(view.kind) : NONE,
        labels: view.labels.length ? id(view.labels.join(", ")) : NONE,
        "available until": when(view.available_until, now),
      })),
    section("timeline", "Timeline", chart(view)),
    section("reserved", "Reserved for", taskTable(view.reserved, now, "No room is reserved.")),
    section("queue", `Queued: ${count(queued_count)}`, taskTable(view.queue, now, "No task is queued here.")),
    section("running", `Running: ${count(running_count)}`, taskTable(view.running, now, "No task runs here.")),
    Math.max(running_count, queued_count, offset) >= PAGE_SIZE && pager(Math.max(running_count, queued_count), "rows of the longer list"),
  ];
}
