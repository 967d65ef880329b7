// Rendering the plan for a recipient, and the list of renders with their downloads.

import { callApi, describeError, UserError } from "../api.js";
import { createElement, createHandler, createLabel, downloadOutput, formatCount, readForm, showError } from "../dom.js";
import { callPlanApi, emit, listen, state, waitForEdits } from "./state.js";

const panel = document.querySelector("#editor .deliveries");
const dialog = document.querySelector("#editor .deliver-dialog");
const [form, warning, message] = ["form", ".warning", ".error"].map((item) => dialog.querySelector(item));
const describeText = (text) => describeError(new UserError(text));
let renderedKey;

function createRow(job) {
  const isActive = ["waiting", "running"].includes(job.state);
  const onclick = () => callApi("DELETE", `jobs/${job.id}`).then(() => emit("poll"), showError);
  const failures = job.files.filter(({ error }) => error);
  const status = job.state === "done" ? job.download_name : { waiting: "Waiting", running: "Rendering", failed: "Failed" }[job.state];
  const createNote = (className, text) => createElement("p", { className }, text);
  return createElement(
    "li",
    {},
    createLabel(job.recipient ?? "No recipient", status),
    isActive && createElement("progress", { id: `job-${job.id}`, ariaLabel: "Progress" }),
    job.error && createNote("error", describeText(job.error)),
    failures.length > 0 && createNote("error", `${formatCount(failures.length, "file")} left out. ${describeText(`${failures[0].name}: ${failures[0].error}`)}`),
    job.state !== "failed" && job.revision !== state.plan.revision && createNote("warning", "Lacks your latest edits. Render again."),
    createElement(
      "div",
      { className: "row" },
      job.state === "done" && createElement("button", { onclick: () => downloadOutput(job).catch(showError) }, "Download"),
      createElement("button", { className: "quiet", onclick }, isActive ? "Cancel" : "Delete"),
    ),
  );
}

function renderDeliveries() {
  if (!state.plan || !state.summary) return;
  const jobs = state.summary.jobs.filter((job) => job.verb === "render" && job.state !== "cancelled").toReversed();
  panel.hidden = !jobs.length;
  // Rows that were replaced on every poll would lose focus and clicks.
  if (renderedKey !== (renderedKey = JSON.stringify([state.plan.revision, jobs.map((job) => [job.id, job.state])]))) {
    panel.querySelector("ul").replaceChildren(...jobs.map(createRow));
  }
  for (const job of jobs) document.getElementById(`job-${job.id}`)?.setAttribute("value", job.progress);
}

export function openDeliverDialog() {
  const countPeople = (action) => state.plan.people.filter((person) => person.action === action).length;
  const [keptCount, ignoredCount] = [countPeople("keep"), countPeople("ignore")];
  const parts = [keptCount && formatCount(keptCount, "kept person", "kept people"), ignoredCount && formatCount(ignoredCount, "ignored detection")];
  warning.textContent = keptCount + ignoredCount ? `Left as in the source: ${parts.filter(Boolean).join(" and ")}.` : "";
  const hasVideo = state.plan.files.some((file) => file.frame_rate);
  for (const fieldset of form.querySelectorAll(".video-only")) fieldset.hidden = fieldset.disabled = !hasVideo;
  message.textContent = "";
  dialog.showModal();
}

form.querySelector(".cancel").onclick = () => dialog.close();
form.onsubmit = createHandler(dialog, async () => {
  const fields = Object.entries(readForm(form)).filter(([, value]) => value.trim());
  await waitForEdits();
  try {
    await callPlanApi("POST", "renders", { ...Object.fromEntries(fields), revision: state.plan.revision });
    form.elements.recipient.value = ""; // or the next copy would trace to this recipient
    dialog.close();
  } catch (error) {
    message.textContent = describeError(error);
    if (error.status === 409) emit("reload");
  }
  emit("poll");
});
listen("plan summary", renderDeliveries);
