// The first page: what needs attention, and then how the pool is used.

import { address, get } from "./api.js";
import { legend, lineChart } from "./charts.js";
import { h } from "./dom.js";
import { amount, count, counted, duration, moment, number, percent, sentence, words } from "./format.js";
import {
  badge, below, figures, id, machineLink, meter, ownerLink, quiet, section, table, workflowLink,
} from "./widgets.js";

const OWNERS_SHOWN = 20;
// The list that has all the problems of a kind. Any other kind is a machine's.
const LISTS = {
  deadline_missed: { view: "workflows", status: "running", deadline: "missed" },
  deadline_at_risk: { view: "workflows", deadline: "at_risk", sort: "deadline" },
  unplaceable: { view: "workflows", status: "running" },
  silent_engine: { view: "workflows", status: "running" },
  lost: { view: "machines", state: "lost" },
};

function attention({ problems, counts }) {
  if (!problems.length) return h("p", { class: "fine" }, "Nothing needs attention.");
  const item = ({ kind, detail, workflow_id, machine_id }) =>
    h("li", { "data-key": JSON.stringify([kind, workflow_id, machine_id]) },
      badge(kind),
      h("div", workflow_id && [workflowLink(workflow_id), ": "], machine_id && [machineLink(machine_id), ": "], detail));
  return h("ul", { class: "problems" },
    Object.entries(counts).map(([kind, total]) => {
      const shown = problems.filter((problem) => problem.kind === kind);
      const href = address(LISTS[kind] ?? { view: "machines", state: "problem" });
      const more = h("a", { href }, `and ${count(total - shown.length)} more: ${words(kind)}`);
      return [shown.map(item), total > shown.length && h("li", { "data-key": kind }, h("span"), more)];
    }));
}

function resources(view) {
  if (!view.machine_count) return h("p", { class: "quiet" }, "No machines yet. An engine declares them.");
  return table(Object.entries(view.resources), ([name]) => name, {
    resource: ([name]) => id(name),
    "in use": ([name, { used, capacity }]) => `${amount(name, used)} of ${amount(name, capacity)}`,
    share: ([, { used, capacity }]) => share(capacity ? used / capacity : 0),
  });
}

const share = (value) => h("div", { class: "share" }, meter({ busy: value }, percent(value)), percent(value));

const waiting = (view) =>
  figures({
    "running workflows": h("a", { href: address({ view: "workflows", status: "running" }) }, count(view.workflows.running)),
    "running tasks": count(view.tasks_running),
    "in the line": count(view.tasks_waiting),
    "longest wait in the line": duration(view.tasks_waiting ? view.oldest_wait : null),
    "queued on machines": count(view.tasks_queued),
    "unfinished tasks": count(view.tasks_unfinished),
  });

function owners(view, access) {
  const busy = view.owners.filter((owner) => owner.running_workflows);
  const weights = busy.reduce((sum, owner) => sum + owner.weight, 0);
  const columns = {
    owner: (row) => ([null, row.owner].includes(access.owner) ? ownerLink(row.owner) : id(row.owner ?? "no owner")),
    workflows: (row) => count(row.running_workflows),
    weight: (row) => [number(row.weight), row.running_workflows > 0 && quiet(` (${percent(row.weight / weights)})`)],
    "holds now": (row) => share(row.share),
  };
  const rest = view.owners.length - OWNERS_SHOWN;
  return [
    table(view.owners.slice(0, OWNERS_SHOWN), (row) => row.owner ?? "", columns, "No workflow is running."),
    rest > 0 && below(`${counted(rest, "more owner")} hold less.`),
  ];
}

function flowtime({ flowtime: { mean, mean_lower_bound, count: finished }, flowtimes }) {
  if (!flowtimes.length && !finished) return h("p", { class: "quiet" }, "No workflow has finished yet.");
  const series = {
    bound: flowtimes.map((each) => each.lower_bound),
    ours: flowtimes.map((each) => each.flowtime),
  };
  return [
    h("p", `The mean of ${counted(finished, "workflow")} is ${duration(mean)}`,
      mean_lower_bound ? `, ${number(mean / mean_lower_bound)} times their lower bound.` : "."),
    flowtimes.length > 0 && [
      lineChart(series, "The latest flowtimes and their lower bounds"),
      legend({ ours: `flowtime of the latest ${count(flowtimes.length)}`, bound: "lower bound" }),
    ],
  ];
}

function model({ model, learner, policy, latency, verdicts }) {
  const ratio = (value) => value?.toFixed(3) ?? "–";
  const columns = {
    verdict: (row) => [row.outcome, below(new Date(row.time).toLocaleString())],
    part: (row) => row.part,
    "over the version in use": (row) => ratio(row.candidate_over_incumbent),
    "over eft": (row) => ratio(row.candidate_over_eft),
    "over the rule": (row) => ratio(row.candidate_over_rule),
  };
  return [
    h("p", model
      ? `Version ${model.version}${model.pinned ? ", pinned" : ""}. The learner is ${learner.mode === "off" ? "off" : "on"}, ` +
        `and has learned from ${counted(learner.windows, "window")}.`
      : `The policy ${policy} has no versions, and does not learn.`),
    latency && h("p", `This server's latest answers took ${duration(latency.median)}, and the slowest 1% ${duration(latency.p99)}.`),
    model && table([...verdicts].reverse(), (row) => row.time, columns, "The gate has judged no candidate yet."),
  ];
}

const runTimes = (view) =>
  table(view.estimates, (row) => row.type ?? "", {
    "task type": (row) => (row.type == null ? "no type" : id(row.type)),
    workload: (row) => number(row.workload),
    "90th percentile": (row) => number(row.workload_p90),
    "real over hint": (row) => number(row.hint_factor),
    "tasks seen": (row) => count(row.observations),
  }, "No task has finished yet.");

export async function overview(access) {
  const [view, trouble] = await Promise.all([get("overview"), get("attention", { wait: 0 })]);
  const about = [counted(view.machine_count, "machine"), `policy ${view.policy}`, `${view.store} store`];
  return [
    h("div", { class: "heading", "data-key": "heading" },
      h("h1", "Overview"),
      h("span", { class: "quiet", id: "about" }, sentence(about.join(" · ")), ` · now ${moment(view.now, view.now)}`)),
    section("attention", "Needs attention", attention(trouble)),
    h("div", { class: "columns" },
      section("resources", "Use of each resource", resources(view)),
      section("waiting", "Waiting work", waiting(view)),
      section("owners", "Owners' shares", owners(view, access)),
      section("flowtime", "Flowtime", flowtime(view)),
      section("model", "Model", model(view)),
      access.owner == null && section("types", "Latest learned run times", runTimes(view))),
  ];
}
