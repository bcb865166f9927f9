"use strict";
// Ids are users' own text, so everything goes into the page as text nodes, never as markup.

const REFRESH_MS = 1000;
const byId = (id) => document.getElementById(id);
const chosenPool = new URLSearchParams(location.search).get("pool");
const visit = (pool) => `?${new URLSearchParams({ pool })}`;

function html(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const count = (value) => value.toLocaleString("en");
const number = (value) =>
  value == null ? "–" : value.toLocaleString("en", { maximumSignificantDigits: 3 });

function duration(seconds) {
  if (seconds == null) return "–";
  const size = Math.abs(seconds);
  if (size === 0) return "0";
  if (size < 1) return `${number(seconds * 1000)} ms`;
  return size < 7200 ? `${number(seconds)} s` : `${number(seconds / 3600)} h`;
}

function table(id, headings, rows, ifEmpty) {
  const row = (tag, cells) => html("tr", ...cells.map((cell) => html(tag, String(cell))));
  const filled = [row("th", headings), ...rows.map((cells) => row("td", cells))];
  byId(id).replaceChildren(...(rows.length ? filled : [row("th", [ifEmpty])]));
}

// The step of 1, 2 or 5 times a power of ten that cuts a span into at most that many parts.
function stepFor(span, parts) {
  const power = 10 ** Math.floor(Math.log10(span / parts));
  return power * [1, 2, 5, 10].find((factor) => span / (factor * power) <= parts);
}

function canvas(id, height) {
  const chart = byId(id);
  chart.setAttribute("height", height);
  chart.replaceChildren();
  return [chart, chart.clientWidth];
}

function lineChart(id, series, ifEmpty) {
  const height = 140, left = 56, top = 8;
  const [chart, width] = canvas(id, height);
  const values = Object.values(series).flat();
  if (!values.length) return chart.append(svg("text", { y: 20 }, ifEmpty));
  const highest = Math.max(...values) || 1, step = stepFor(highest, 4);
  const steps = Math.ceil(highest / step);
  const y = (value) => height - top - (value / (steps * step)) * (height - 2 * top);
  for (let line = 0; line <= steps; line++) {
    const at = y(line * step);
    chart.append(
      svg("line", { x1: left, x2: width, y1: at, y2: at }),
      svg("text", { x: left - 6, y: at + 4, "text-anchor": "end" }, duration(line * step)),
    );
  }
  for (const [name, each] of Object.entries(series)) {
    const drawn = each.length > 1 ? each : [each[0], each[0]];
    const x = (place) => left + (place / (drawn.length - 1)) * (width - left - 2);
    const points = drawn.map((value, place) => `${x(place)},${y(value)}`).join(" ");
    chart.append(svg("polyline", { class: name, points }));
  }
}

function colourOf(workflow) {
  let hash = 0;
  for (const letter of workflow) hash = (hash * 31 + letter.codePointAt(0)) % 100003;
  return `oklch(0.68 0.13 ${(hash * 137.5) % 360})`;
}

// Tasks that overlap on a machine go in lanes of their own.
function intoLanes(runs, slots) {
  const ends = [];
  for (const run of runs.sort((a, b) => a.start - b.start)) {
    const free = ends.findIndex((end) => end <= run.start);
    run.lane = free >= 0 ? free : ends.length < slots ? ends.length : ends.indexOf(Math.min(...ends));
    ends[run.lane] = run.finish;
  }
  return Math.max(1, ends.length);
}

function gantt({ machines, finished, queued, now }) {
  const left = 120, rowHeight = machines.length > 12 ? 13 : 26, axis = 18;
  const [chart, width] = canvas("gantt", machines.length * rowHeight + axis + 8);
  const runs = [...finished, ...queued];
  if (!runs.length) return chart.append(svg("text", { y: 16 }, "No task has been placed yet."));
  // An idle pool keeps its last work in view.
  const present = queued.length ? now : Math.min(now, Math.max(...runs.map((run) => run.finish)));
  const recent = [...finished.slice(-Math.max(60, 12 * machines.length)), ...queued];
  const past = Math.max(present - Math.min(...recent.map((run) => run.start)), 1e-3);
  // A long queue is cut off, or it would squeeze the present out of sight.
  const ends = queued.map((run) => run.finish - present).sort((a, b) => a - b);
  const future = Math.max(past / 20, ...ends.filter((end, place) => place < 24 || end < past));
  const x = (time) =>
    left + Math.min(1, Math.max(0, (time - present + past) / (past + future))) * (width - left - 20);
  const bottom = machines.length * rowHeight, step = stepFor(past + future, width / 90);
  for (let tick = Math.ceil(-past / step); tick * step <= future; tick++) {
    const at = x(present + tick * step);
    const label = tick ? duration(tick * step) : present < now ? "last end" : "now";
    chart.append(
      svg("line", { class: tick ? "" : "now", x1: at, x2: at, y1: 0, y2: bottom + 4 }),
      svg("text", { x: at, y: bottom + axis, "text-anchor": "middle" }, label),
    );
  }
  machines.forEach((machine, place) => {
    const own = runs.filter((run) => run.machine_id === machine.id && run.finish > present - past);
    const laneHeight = (rowHeight - 3) / intoLanes(own, machine.slots), top = place * rowHeight;
    const name = machine.id.length > 18 ? `…${machine.id.slice(-17)}` : machine.id;
    chart.append(svg("text", { y: top + rowHeight / 2 + 2 }, name));
    for (const run of own.filter((each) => each.start < present + future)) {
      const bar = {
        x: x(run.start), width: Math.max(1, x(run.finish) - x(run.start) - 0.5),
        y: top + run.lane * laneHeight, height: laneHeight,
        fill: colourOf(run.workflow_id), opacity: run.running === false ? 0.35 : 1,
      };
      const title = `${run.task_id} of ${run.workflow_id}: ${duration(run.finish - run.start)}`;
      chart.append(svg("rect", bar, svg("title", {}, title)));
    }
  });
}

function figures({ flowtime, workflows, assignments, latency }) {
  const overBound = flowtime.mean_lower_bound ? flowtime.mean / flowtime.mean_lower_bound : null;
  const all = {
    "mean flowtime": duration(flowtime.mean),
    "over its lower bound": number(overBound),
    "running / finished": `${count(workflows.running)} / ${count(workflows.finished)}`,
    assignments: count(assignments),
    "median answer": duration(latency.median),
    "99th percentile": duration(latency.p99),
  };
  byId("figures").replaceChildren(
    ...Object.entries(all).map(([name, value]) => html("div", html("dt", name), html("dd", value))),
  );
}

function describeModel({ model, learner, policy }) {
  if (!model) return `The policy ${policy} has no versions, and does not learn.`;
  const pin = model.pinned ? ", pinned" : "";
  const fallback = model.falling_back ? " It loses to a rule, which answers in its place." : "";
  const windows = `${count(learner.windows)} windows learned from`;
  return `Version ${model.version}${pin}.${fallback} Learner: ${learner.mode}, ${windows}.`;
}

function tables(view) {
  const machines = view.machines.map((m) => [
    m.id, m.state, `${m.busy_slots} / ${m.slots}`, m.queued,
    number(m.speed), number(m.estimated_speed), count(m.observations),
  ]);
  const unlisted = view.machine_count - machines.length;
  table(
    "machines",
    ["machine", "state", "busy slots", "queue", "declared speed", "learned speed", "tasks seen"],
    unlisted ? [...machines, [`and ${count(unlisted)} more, in /status`]] : machines,
    "None yet. POST /machines adds them.",
  );
  table(
    "verdicts",
    ["verdict", "part", "time", "against version", "over that", "over eft", "over the rule"],
    view.verdicts.slice(-12).reverse().map((v) => [
      v.outcome, v.part, new Date(v.time).toLocaleString(), v.incumbent,
      v.candidate_over_incumbent.toFixed(3), v.candidate_over_eft.toFixed(3),
      v.candidate_over_rule?.toFixed(3) ?? "-",
    ]),
    "The gate has judged no candidate yet.",
  );
  table(
    "types",
    ["task type", "workload", "90th percentile", "real over hint", "tasks seen"],
    view.estimates.map((e) => [
      e.type ?? "(none)", number(e.workload), number(e.workload_p90), number(e.hint_factor),
      count(e.observations),
    ]),
    "No task has finished yet.",
  );
}

function draw(view) {
  const pools = [...new Set([...view.pools, view.pool])], picker = byId("pools");
  // Filling it again would close it under the user's hand.
  if (JSON.stringify(pools) !== JSON.stringify([...picker.options].map((each) => each.value))) {
    picker.replaceChildren(...pools.map((pool) => new Option(pool, pool, false, pool === view.pool)));
  }
  byId("about").textContent = `${view.policy} · ${view.store} · ${view.clock ?? "no"} clock`;
  byId("model").textContent = describeModel(view);
  figures(view);
  const flowtimes = {
    bound: view.flowtimes.map((each) => each.lower_bound),
    ours: view.flowtimes.map((each) => each.flowtime),
  };
  lineChart("flowtimes", flowtimes, "No workflow has finished lately.");
  lineChart("latency", { ours: view.latency.recent ?? [] }, "Nothing has been asked yet.");
  gantt(view);
  tables(view);
}

async function refresh() {
  let problem = "";
  try {
    // Without a password that the page's own address may hold, which fetch refuses.
    const address = new URL(`overview${location.search}`, location.origin + location.pathname);
    const answer = await fetch(address, { redirect: "manual", signal: AbortSignal.timeout(10000) });
    // Another replica has the pool now, and this page's own route leads there.
    if (answer.type === "opaqueredirect") return setTimeout(() => location.reload(), REFRESH_MS);
    const view = await answer.json();
    if (!answer.ok) problem = view.detail;
    else if (!chosenPool && view.pools.length && !view.pools.includes(view.pool)) {
      return location.replace(visit(view.pools[0]));
    } else draw(view);
  } catch (error) {
    problem = `No answer from the service (${error.message}).`;
  }
  byId("problem").textContent = problem;
  byId("problem").hidden = !problem;
  setTimeout(refresh, REFRESH_MS);
}

byId("pools").addEventListener("change", (event) => location.assign(visit(event.target.value)));
refresh();
