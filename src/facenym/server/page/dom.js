// Helpers that every view uses. Text only ever enters the page as text.

import { callApi, describeError, session, UserError } from "./api.js";

const JOB_POLL_INTERVAL_MS = 300;
const SUGGESTION_COUNT = 20;

export const sleep = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export const formatCount = (count, noun, plural = `${noun}s`) => `${count} ${count === 1 ? noun : plural}`;
export const saveFile = (href, download = "") => createElement("a", { href, download }).click();
export const readForm = (form) => Object.fromEntries(new FormData(form));
export const createLabel = (title, detail, className = "") =>
  createElement("span", {}, createElement("b", { className }, title), createElement("small", {}, detail));

let toastTimer;
export function showToast(message) {
  const toast = document.querySelector("#toast");
  toast.textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.textContent = ""), 7000);
}

export const showError = (error) => showToast(describeError(error));

// A handler that marks its view as busy, runs one at a time, and shows any failure.
export function createHandler(view, handler) {
  return async (event) => {
    event?.preventDefault?.();
    if (view.ariaBusy === "true") return showToast("Still working on the last one.");
    view.ariaBusy = "true";
    showToast("");
    try {
      await handler(event);
    } catch (error) {
      showError(error);
    } finally {
      view.ariaBusy = "false";
    }
  };
}

export function handleFileInput(view, handle) {
  const zone = view.querySelector(".drop");
  const input = zone.querySelector("input");
  input.onchange = () => {
    if (input.files.length) handle([...input.files]);
    input.value = "";
  };
  view.ondragover = (event) => (event.preventDefault(), zone.classList.add("over"));
  view.ondragleave = () => zone.classList.remove("over");
  view.ondrop = (event) => {
    event.preventDefault();
    zone.classList.remove("over");
    if (event.dataTransfer.files.length) handle([...event.dataTransfer.files]);
  };
}

export async function downloadOutput(job) {
  saveFile(`.${(await callApi("POST", `jobs/${job.id}/link`)).url}`);
}

// Follow a job to its end, under a bar with a button that cancels it. The service may restart meanwhile.
export async function waitForJob(view, job) {
  const [container, bar] = [view.querySelector(".progress"), createElement("progress", { value: 0, ariaLabel: "Progress" })];
  const onclick = () => callApi("DELETE", `jobs/${job.id}`);
  container.replaceChildren(bar, createElement("button", { type: "button", className: "plain", onclick }, "Cancel"));
  container.hidden = false;
  try {
    while (["waiting", "running"].includes(job.state)) {
      await sleep(JOB_POLL_INTERVAL_MS);
      job = await callApi("GET", `jobs/${job.id}`).catch((error) => (error.isTransient ? job : Promise.reject(error)));
      bar.value = job.progress;
    }
  } finally {
    container.hidden = true;
  }
  if (job.state !== "done") throw new UserError(job.error ?? "cancelled");
  return job;
}

// Offer the enrolled names that contain the text of `input`.
export async function suggestNames(input) {
  if (!session.roles.includes("enroll")) return;
  const people = await callApi("POST", "people/search", { search: input.value.trim() || null, count: SUGGESTION_COUNT }).catch(() => []);
  input.list.replaceChildren(...people.map(({ name }) => createElement("option", { value: name })));
}

export async function revoke(name) {
  if (!confirm(`Revoke ${name}'s virtual faces and token? They get new faces, and old media still traces.`)) return;
  await callApi("POST", "people/revoke", { name });
  showToast(`${name} is revoked.`);
}
