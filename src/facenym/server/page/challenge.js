// Recording the owner's answer to a challenge. The camera's own image is never on the page.

import { callApi, createFormData } from "./api.js";
import { closeCamera, openCamera } from "./camera.js";
import { createElement, createHandler, readForm, waitForJob } from "./dom.js";

const MOVE_INSTRUCTIONS = {
  left: "Turn a little left, and back",
  right: "Turn a little right, and back",
  blink: "Shut your eyes for a second",
  mouth: "Open your mouth wide, and shut it",
};
const MAX_RECORDING_MS = 110_000; // verify reads clips of up to two minutes
const BITS_PER_SECOND = 4_000_000;
const form = document.querySelector("#live .answer");
const [moves, hint, button, link] = [".moves", ".hint", ":scope > button", "a"].map((item) => form.querySelector(item));
let recorder, isDiscarded;

export function showMoves(list, names = []) {
  list.replaceChildren(...names.map((name) => createElement("li", {}, MOVE_INSTRUCTIONS[name])));
  list.hidden = !names.length;
}

async function recordCamera() {
  isDiscarded = false;
  const [camera, chunks] = [await openCamera(), []];
  const timer = setTimeout(() => recorder.stop(), MAX_RECORDING_MS);
  try {
    if (isDiscarded) return null;
    recorder = new MediaRecorder(camera, { videoBitsPerSecond: BITS_PER_SECOND });
    recorder.ondataavailable = ({ data }) => chunks.push(data);
    recorder.start();
    button.textContent = "Finish";
    await new Promise((resolve) => (recorder.onstop = resolve));
    return isDiscarded ? null : new Blob(chunks, { type: chunks[0].type });
  } finally {
    clearTimeout(timer);
    closeCamera(camera);
    [recorder, button.textContent] = [null, "Record"];
  }
}

async function loadMoves() {
  const challenge = await callApi("GET", `challenges/${encodeURIComponent(readForm(form).challenge.trim())}`);
  showMoves(moves, challenge.moves);
  hint.hidden = false;
  return challenge.id;
}

const recordAnswer = createHandler(form, async () => {
  link.hidden = true;
  const [challenge, file] = [await loadMoves(), await recordCamera()];
  if (!file) return;
  const settings = readForm(document.querySelector("#live .stream"));
  const job = await waitForJob(form, await callApi("POST", "anonymize", createFormData({ file, challenge, ...settings })));
  const answer = await callApi("GET", `jobs/${job.id}/output`);
  await callApi("DELETE", `jobs/${job.id}`);
  URL.revokeObjectURL(link.href);
  Object.assign(link, { href: URL.createObjectURL(answer), download: `answer.${answer.type.split("/")[1]}`, hidden: false });
});

form.onsubmit = (event) => (recorder ? (event.preventDefault(), recorder.stop()) : recordAnswer(event));
form.oninput = () => {
  showMoves(moves);
  link.hidden = hint.hidden = true;
  if (/^\s*[0-9a-f]{20}\s*$/i.test(readForm(form).challenge)) loadMoves().catch(() => {}); // Record reports the cause
};

export function leave() {
  isDiscarded = true;
  recorder?.stop();
}
