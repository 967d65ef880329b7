// Uploading files for analysis, and the list of plans. A portrait has nothing to review, and is rendered at once.

import { callApi, createFormData, decodeImage, describeError, uploadForm, UserError } from "./api.js";
import { createElement, createHandler, createLabel, formatCount, handleFileInput, showError, suggestNames } from "./dom.js";
import { createFileCards } from "./file_cards.js";
import { loadMedia, renderStage } from "./stage.js";

const POLL_INTERVAL_MS = 700;
const view = document.querySelector("#anonymize");
const [form, list, uploadProgress] = ["aside form", ".plans", ".progress"].map((item) => view.querySelector(item));
let [isVisible, pollTimer, renderedKey, awaitedPlanId] = [false, null, null, null];

const portraits = createFileCards(view.querySelector(".results"), "anonymize", async (card, response) => {
  const output = response.id ? await callApi("GET", `jobs/${response.id}/output`) : decodeImage(response);
  renderStage(card.querySelector(".stage"), await loadMedia(output, output.type.startsWith("video/")), []);
  const link = createElement("a", { className: "button", href: URL.createObjectURL(output), download: "anonymized" }, "Download");
  card.querySelector(".faces").replaceChildren(createElement("li", {}, link));
});

function createRow({ id, state, error, file_names, modified, is_local }) {
  const title = file_names[0] + (file_names.length > 1 ? ` and ${formatCount(file_names.length - 1, "more file")}` : "");
  const detail = { analyzing: "Analyzing", ready: is_local ? "The plan under review" : `Last used ${new Date(modified).toLocaleString()}` }[state];
  const onclick = async () => {
    if (state === "ready" && !confirm(`Delete ${title} from the service, with your edits and renders?`)) return;
    await callApi("DELETE", `plans/${id}`).catch(showError);
    pollPlans();
  };
  return createElement(
    "li",
    {},
    createLabel(title, detail ?? createElement("span", { className: "error" }, describeError(new UserError(error)))),
    state === "analyzing" && createElement("progress", { id: `plan-${id}`, ariaLabel: "Progress" }),
    state === "ready" && createElement("a", { className: "button", href: `#plan=${id}` }, "Review"),
    !is_local && createElement("button", { className: "quiet", onclick }, state === "analyzing" ? "Cancel" : "Delete"),
  );
}

async function pollPlans() {
  const plans = await callApi("GET", "plans").catch((error) => (error.isTransient || showError(error), null));
  clearTimeout(pollTimer);
  if (!isVisible) return;
  if (!plans || plans.some(({ state }) => state === "analyzing")) pollTimer = setTimeout(pollPlans, POLL_INTERVAL_MS);
  if (!plans) return;
  if (renderedKey !== (renderedKey = JSON.stringify(plans.map(({ id, state, modified }) => [id, state, modified])))) {
    list.replaceChildren(...plans.map(createRow));
  }
  for (const { id, jobs } of plans) document.getElementById(`plan-${id}`)?.setAttribute("value", jobs[0].progress);
  if (plans.some(({ id, state }) => id === awaitedPlanId && state === "ready")) location.hash = `#plan=${awaitedPlanId}`;
}

const uploadFiles = createHandler(view, async (files) => {
  const { selection, context, recipient, name, photos } = form.elements;
  if (selection.value === "portrait") return portraits.sendFiles(files, { mode: "portrait", context: context.value, recipient: recipient.value });
  const people = selection.value ? { [selection.value]: [...photos.files], [`${selection.value}_names`]: name.value.trim() } : {};
  if (selection.value && !photos.files.length && !name.value.trim()) throw new UserError("first say who, by an enrolled name or by photos");
  const bar = Object.assign(uploadProgress.querySelector("progress"), { value: 0 });
  uploadProgress.hidden = false;
  onbeforeunload = (event) => event.preventDefault();
  try {
    const job = await uploadForm("plans", createFormData({ files, context: context.value, ...people }), (fraction) => (bar.value = fraction));
    awaitedPlanId = job.plan;
  } finally {
    [uploadProgress.hidden, onbeforeunload] = [true, null];
  }
  await pollPlans();
});

function showFields() {
  for (const part of form.querySelectorAll("[data-selection]")) part.hidden = !part.dataset.selection.split(" ").includes(form.elements.selection.value);
}

handleFileInput(view, uploadFiles);
form.onchange = showFields;
form.onsubmit = (event) => event.preventDefault();
form.elements.name.oninput = form.elements.name.onfocus = ({ target }) => suggestNames(target);

export function enter() {
  isVisible = true;
  showFields();
  return Promise.all([pollPlans(), portraits.restoreJobs()]);
}

export function leave() {
  [isVisible, awaitedPlanId] = [false, null];
}
