// The chart of flowtimes, and timelines. Both scale with the window.

import { h, svg } from "./dom.js";
import { duration, moment, relative } from "./format.js";

// `series` has each line's values under its class.
export function lineChart(series, label) {
  const highest = Math.max(...Object.values(series).flat()) || 1;
  const lines = Object.entries(series).map(([name, values]) => {
    const drawn = values.length > 1 ? values : [values[0], values[0]];
    const points = drawn.map((value, place) => `${place / (drawn.length - 1)},${1 - value / highest}`);
    return svg("polyline", { class: name, points: points.join(" ") });
  });
  const box = { viewBox: "0 -0.02 1 1.04", preserveAspectRatio: "none" };
  return h("div", { class: "chart" },
    h("div", { class: "quiet" }, [1, 0.5, 0].map((share) => h("span", duration(share * highest)))),
    svg("svg", { ...box, role: "img", "aria-label": label }, lines));
}

// Each row is { key, label, start, finish, tone }. The part of a bar after `now` is drawn pale.
export function timeline(rows, now, label) {
  const first = Math.min(...rows.map((row) => row.start));
  const last = Math.max(...rows.map((row) => row.finish));
  const at = (time) => (100 * (time - first)) / (last - first || 1);
  const bar = (start, finish, kind) =>
    h("span", { class: `bar ${kind}`, style: `left: ${at(start)}%; width: ${at(finish) - at(start)}%` });
  const hasNow = first <= now && now <= last;
  const track = ({ start, finish, tone }) => {
    const text = `${moment(start, now)} to ${moment(finish, now)}, ${duration(finish - start)}`;
    return h("div", { class: "track", role: "img", title: text, "aria-label": text },
      (start < now || finish <= now) && bar(start, Math.min(finish, now), tone),
      finish > now && bar(Math.max(start, now), finish, `${tone} expected`),
      hasNow && h("span", { class: "now", style: `left: ${at(now)}%` }));
  };
  const ticks = [first, last].map((time) => h("span", relative(time, now)));
  return h("div", { class: "timeline", role: "group", tabindex: 0, "aria-label": label },
    h("div", { class: "axis quiet" }, h("span"), h("div", ticks)),
    rows.map((row) => h("div", { "data-key": row.key }, h("div", row.label), track(row))));
}

// `entries` has each key's text under its classes.
export const legend = (entries) =>
  h("p", { class: "legend quiet" },
    Object.entries(entries).map(([kind, text]) => h("span", h("span", { class: `key ${kind}` }), text)));
