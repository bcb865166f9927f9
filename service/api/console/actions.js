// What an operator can change. Each action asks first, in a dialog, and sends one event.

import { Refusal, report } from "./api.js";
import { h } from "./dom.js";
import { isDate } from "./format.js";
import { id } from "./widgets.js";

// The key is kept for this tab only, and is sent in a header, which no other site can make it do.
const KEY_ITEM = "raise-scheduler write key";

const field = (label, attributes) => h("label", label, h("input", attributes));

function localTime(seconds) {
  const date = new Date(Math.floor(seconds) * 1000);
  return new Date(date - date.getTimezoneOffset() * 60000).toISOString().slice(0, 19);
}

const cordoning = (verb, explanation) => ({ machine }) => ({
  title: [`${verb} machine `, id(machine)],
  body: h("p", explanation),
  confirm: verb,
  event: () => ({ type: `machine_${verb.toLowerCase()}ed`, machine_id: machine }),
  done: `The machine is ${verb.toLowerCase()}ed.`,
});

// Each returns its dialog's parts, and the event that the filled-in form amounts to.
const ACTIONS = {
  cancel: ({ workflow, hasEngine }) => ({
    title: ["Cancel workflow ", id(workflow), "?"],
    body: [
      h("p", "All of its unfinished tasks are cancelled. This cannot be undone."),
      hasEngine
        ? h("label", { class: "check" }, h("input", { type: "checkbox", name: "stopped" }),
          "Its tasks have already stopped, so free their room without waiting for its engine")
        : h("p", "It does not use /dispatch, so its engine is not told. Stop its tasks there."),
    ],
    confirm: "Cancel the workflow",
    isFinal: true,
    event: (form) => ({
      type: "workflow_cancelled",
      workflow_id: workflow,
      still_running: form.has("stopped") ? false : null,
    }),
    done: "The workflow is cancelled.",
  }),
  free: ({ workflow }) => ({
    title: ["Free the room of workflow ", id(workflow), "?"],
    body: h("p", "Do this only if its cancelled tasks no longer run. Other tasks will start in their place."),
    confirm: "Free the room",
    isFinal: true,
    event: () => ({ type: "workflow_cancelled", workflow_id: workflow, still_running: false }),
    done: "Its room is free.",
  }),
  priority: ({ workflow, priority }) => ({
    title: ["Priority of ", id(workflow)],
    body: field("Priority: higher goes first among its owner's work", {
      type: "number", step: "any", name: "priority", value: priority, required: true,
    }),
    confirm: "Save",
    event: (form) => ({
      type: "workflow_changed", workflow_id: workflow, priority: Number(form.get("priority")),
    }),
    done: "The priority is changed.",
  }),
  deadline: ({ workflow, deadline, submitted }) => {
    const hasDates = isDate(submitted);
    const input = hasDates
      ? { type: "datetime-local", step: 1, value: isDate(deadline) ? localTime(deadline) : null }
      : { type: "number", step: "any", min: 0, value: deadline };
    const unit = hasDates ? "in your local time" : "in seconds on the pool's clock";
    const seconds = (text) => (hasDates ? new Date(text) / 1000 : Number(text));
    return {
      title: ["Deadline of ", id(workflow)],
      body: field(`Deadline, ${unit}. Leave it empty for none`, { name: "deadline", ...input }),
      confirm: "Save",
      event: (form) => ({
        type: "workflow_changed",
        workflow_id: workflow,
        deadline: form.get("deadline") ? seconds(form.get("deadline")) : null,
      }),
      done: "The deadline is changed.",
    };
  },
  cordon: cordoning("Cordon", "It gets no new work until it is uncordoned. Its running tasks go on."),
  uncordon: cordoning("Uncordon", "It can get new work again."),
};

const IGNORED = {
  repeat: "Nothing changed: it was so already.",
  stale: "Nothing changed: the workflow has ended, or a later change stands.",
};

// Opens the dialog of an action. `onDone` gets a sentence about the outcome.
export function openDialog(name, subject, needsKey, onDone) {
  const { title, body, confirm, isFinal, event, done } = ACTIONS[name](subject);
  const refusal = h("p", { role: "alert", class: "refusal" });
  const back = h("button", { type: "button", autofocus: isFinal }, "Back");
  const key = needsKey && h("input", { type: "password", name: "key", required: true, autocomplete: "off" });
  if (key) key.value = sessionStorage.getItem(KEY_ITEM) ?? "";
  const form = h("form",
    h("h2", { id: "dialog-title" }, title),
    body,
    key && h("label", "A key that may write", key),
    refusal,
    h("div", { class: "buttons" }, back, h("button", { class: isFinal ? "danger" : "primary" }, confirm)));
  const dialog = h("dialog", { "aria-labelledby": "dialog-title" }, form);
  back.addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => dialog.remove());
  form.addEventListener("submit", async (submission) => {
    submission.preventDefault();
    try {
      const ignored = await report(event(new FormData(form)), key?.value?.trim());
      if (key) sessionStorage.setItem(KEY_ITEM, key.value);
      dialog.close();
      onDone(IGNORED[ignored] ?? done);
    } catch (error) {
      if (!(error instanceof Refusal)) refusal.textContent = `No answer from the service (${error.message}).`;
      else if (error.status === 401) refusal.textContent = "The service does not know this key.";
      else refusal.textContent = error.code === "read_only" ? "This key may only read." : error.message;
    }
  });
  document.body.append(dialog);
  dialog.showModal();
}
