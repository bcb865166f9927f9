// Numbers, amounts and times as text.

const wholes = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const clockTimes = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });

export const NONE = "–";
export const count = (value) => wholes.format(value);
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const number = (value) =>
  value == null ? NONE : (Math.abs(value) < 1000 ? threeDigits : wholes).format(value);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const words = (name) => name.replaceAll("_", " ");
export const sentence = (text) => text[0].toUpperCase() + text.slice(1);

export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds > 0 && seconds < 1) return `${number(seconds * 1000)} ms`;
  if (seconds < 120) return `${number(Math.round(seconds * 10) / 10)} s`;
  if (seconds < 7200) return `${count(seconds / 60)} min`;
  return seconds < 172800 ? `${number(seconds / 3600)} h` : `${number(seconds / 86400)} days`;
}

export const amount = (name, value) =>
  name === "memory" && value >= 2 ** 20 ? `${number(value / 2 ** 30)} GiB` : number(value);

export const needs = ({ slots, resources }) =>
  [
    counted(slots, "slot"),
    ...Object.entries(resources).map(([name, value]) => `${amount(name, value)} ${name}`),
  ].join(", ");

// A virtual clock usually counts from 0, and has no dates.
export const isDate = (time) => time > 1e9 && time < 1e12;

export function moment(time, now) {
  if (!isDate(time)) return `t = ${number(time)} s`;
  const [date, today] = [new Date(time * 1000), new Date(now * 1000)];
  return (date.toDateString() === today.toDateString() ? clockTimes : dates).format(date);
}

export function relative(time, now) {
  if (Math.abs(time - now) < 0.5) return "now";
  return time > now ? `in ${duration(time - now)}` : `${duration(now - time)} ago`;
}
