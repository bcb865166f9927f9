// The list of workflows.

import { address, get, query } from "./api.js";
import { h } from "./dom.js";
import { NONE, count, duration, number, relative } from "./format.js";
import {
  PAGE_SIZE, badge, below, choice, chosen, filters, meter, ownerLink, table, textField, when, workflowLink,
} from "./widgets.js";

const STATUSES = { "": "any", running: "running", finished: "finished", cancelled: "cancelled", abandoned: "abandoned" };
const DEADLINES = { "": "any", at_risk: "at risk", missed: "missed", on_track: "on track", met: "met" };
const ORDERS = {
  newest: "newest",
  oldest: "oldest",
  finish: "soonest to finish",
  deadline: "earliest deadline",
  priority: "highest priority",
  flowtime: "longest flowtime",
  id: "id",
};

export function range({ finish_range, forecast }, now) {
  if (forecast.method !== "simulation") return "a rough estimate";
  const [earliest, latest] = finish_range.map((time) => duration(Math.max(0, time - now)));
  return `${earliest} to ${latest}${forecast.outdated ? ", from before the latest change" : ""}`;
}

function finish(row, now) {
  if (row.flowtime != null) return `took ${duration(row.flowtime)}`;
  if (row.status !== "running") return NONE;
  if (row.expected_finish == null) return [badge("unplaceable"), below("it cannot finish")];
  return [relative(row.expected_finish, now), below(range(row, now))];
}

function progress({ status, task_count, tasks_left }) {
  if (status !== "running") return count(task_count);
  const text = `${count(task_count - tasks_left)} of ${count(task_count)}`;
  return [text, meter({ good: 1 - tasks_left / task_count }, `${text} tasks have ended`)];
}

export async function workflows() {
  const { workflows: rows, next, now } = await get("workflows", {
    q: query.q,
    owner: query.owner,
    status: chosen("status", STATUSES),
    deadline: chosen("deadline", DEADLINES),
    sort: chosen("sort", ORDERS),
    next: query.next,
    limit: PAGE_SIZE,
    wait: 0,
  });
  const columns = {
    workflow: (row) => workflowLink(row.id),
    owner: (row) => ownerLink(row.owner),
    status: (row) => badge(row.status),
    tasks: progress,
    priority: (row) => number(row.priority),
    submitted: (row) => when(row.submitted_at, now),
    finish: (row) => finish(row, now),
    deadline: (row) => row.deadline == null
      ? NONE
      : [row.deadline_status && badge(row.deadline_status), below(relative(row.deadline, now))],
  };
  return [
    h("div", { class: "heading" }, h("h1", "Workflows")),
    h("section", { id: "workflows" },
      filters({ view: "workflows" },
        textField("q", "Id contains"),
        textField("owner", "Owner is"),
        choice("status", "Status", STATUSES),
        choice("deadline", "Deadline", DEADLINES),
        choice("sort", "Sort by", ORDERS)),
      table(rows, (row) => row.id, columns, "No workflow matches."),
      h("nav", { class: "pager", "aria-label": "Pages of workflows" },
        query.next && h("a", { href: address({ ...query, next: null }) }, "First page"),
        next && h("a", { href: address({ ...query, next }) }, "Next"))),
  ];
}
