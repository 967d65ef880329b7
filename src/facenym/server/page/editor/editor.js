// The editor of one plan: opening it, its toolbar, playback and the keyboard.

import { callApi, describeError, UserError } from "../api.js";
import { createElement, formatCount, showError } from "../dom.js";
import { showNeighborCheck } from "./checks.js";
import { openDeliverDialog } from "./deliveries.js";
import { cutTrack, focusName, openMergeDialog, removeRegion, setAction, setRegionEnd } from "./inspector.js";
import { callPlanApi, changePlan, emit, formatPosition, getFile, isSaving, listen, seek, select, setPlan, setPlaying, state, step } from "./state.js";
import { clearThumbnails } from "./thumbnails.js";
import { selectNeighbor, zoom } from "./timeline.js";
import { setDrawing, toggleBefore, toggleOutlines } from "./viewer.js";

const POLL_INTERVAL_MS = 1000;
const editor = document.querySelector("#editor");
const [fileSelect, playButton, position, status, notice] = [".file", ".play", ".position", ".status", ".notice"].map((item) => editor.querySelector(item));
let [pollTimer, animationId] = [null, null];

const getSecondStep = () => Math.round(getFile().frame_rate ?? 1);
const togglePlaying = () => setPlaying(!state.isPlaying);
const stepPaused = (frameCount) => (setPlaying(false), step(frameCount));
const COMMANDS = {
  undo: () => (state.plan.can_undo || isSaving()) && changePlan("undo"),
  redo: () => state.plan.can_redo && changePlan("redo"),
  deliver: openDeliverDialog,
  play: togglePlaying,
  previousFrame: () => stepPaused(-1),
  nextFrame: () => stepPaused(1),
  zoomIn: () => zoom(2),
  zoomOut: () => zoom(0.5),
  showKeys: () => editor.querySelector(".keys-dialog").showModal(),
};
const KEY_COMMANDS = {
  " ": togglePlaying,
  arrowleft: ({ shiftKey }) => stepPaused(shiftKey ? -getSecondStep() : -1),
  arrowright: ({ shiftKey }) => stepPaused(shiftKey ? getSecondStep() : 1),
  arrowup: () => selectNeighbor(-1),
  arrowdown: () => selectNeighbor(1),
  home: () => seek(state.file, 0),
  end: () => seek(state.file, Infinity),
  pageup: () => seek(state.file - 1, 0),
  pagedown: () => seek(state.file + 1, 0),
  n: ({ shiftKey }) => showNeighborCheck(shiftKey ? -1 : 1),
  b: toggleBefore,
  h: toggleOutlines,
  r: () => setAction("replace"),
  c: () => setAction("cover"),
  k: () => setAction("keep"),
  x: () => setAction("ignore"),
  e: focusName,
  m: openMergeDialog,
  s: cutTrack,
  d: () => setDrawing(),
  i: () => setRegionEnd("first_frame"),
  o: () => setRegionEnd("last_frame"),
  delete: removeRegion,
  backspace: removeRegion,
  escape: () => (setDrawing(false), select({})),
  "+": COMMANDS.zoomIn,
  "=": COMMANDS.zoomIn,
  "-": COMMANDS.zoomOut,
  "?": COMMANDS.showKeys,
};
const CONTROL_KEY_COMMANDS = { z: ({ shiftKey }) => COMMANDS[shiftKey ? "redo" : "undo"](), y: COMMANDS.redo, enter: openDeliverDialog };

// Keys belong to a field or dialog that has the focus, and Space to a button that the keyboard has reached.
addEventListener("keydown", (event) => {
  const { target, key } = event;
  if (!state.plan || event.altKey || editor.querySelector("dialog[open]") || target.matches("input, select")) return;
  if (key === " " && target.matches("button")) return;
  const command = (event.ctrlKey || event.metaKey ? CONTROL_KEY_COMMANDS : KEY_COMMANDS)[key.toLowerCase()];
  if (!command) return;
  event.preventDefault();
  command(event);
});
editor.addEventListener("click", ({ detail, target }) => detail && !target.closest("dialog") && target.closest("button")?.blur());

// The playhead follows the clock, and the viewer skips the frames that it cannot load in time.
function play() {
  cancelAnimationFrame(animationId);
  playButton.ariaPressed = state.isPlaying;
  if (!state.isPlaying) return;
  if (state.frame === getFile().frame_count - 1) seek(state.file, 0);
  let [lastTime, frame] = [performance.now(), state.frame];
  animationId = requestAnimationFrame(function advance(time) {
    const { frame_rate, frame_count } = getFile();
    frame = Math.floor(frame) === state.frame ? frame + (Math.max(time - lastTime, 0) / 1000) * frame_rate : state.frame;
    lastTime = time;
    if (Math.floor(frame) !== state.frame) seek(state.file, Math.floor(frame));
    if (state.frame === frame_count - 1 || !frame_rate) setPlaying(false);
    else animationId = requestAnimationFrame(advance);
  });
}

function renderPosition() {
  const { frame_rate, frame_count } = getFile();
  [fileSelect.value, playButton.disabled] = [state.file, !frame_rate];
  position.replaceChildren(createElement("b", {}, formatPosition(state.file, state.frame)), createElement("small", {}, frame_rate && ` frame ${state.frame} / ${frame_count - 1}`));
}

function renderStatus() {
  const progress = state.summary?.proxy_progress ?? 1;
  const idleText = progress < 1 ? `Saved \u00b7 preparing quick seeking, ${Math.floor(100 * progress)}%` : "Saved";
  status.value = isSaving() ? "Saving\u2026" : idleText;
  for (const name of ["undo", "redo"]) editor.querySelector(`[data-command=${name}]`).disabled = !state.plan?.[`can_${name}`];
}

function showNotice(text) {
  if (notice.textContent !== text) notice.textContent = text;
}

async function pollSummary() {
  const { id } = state;
  if (!id) return;
  const summary = await callApi("GET", `plans/${id}`).catch((error) => error);
  if (id !== state.id) return;
  clearTimeout(pollTimer);
  pollTimer = setTimeout(pollSummary, POLL_INTERVAL_MS);
  if (summary instanceof Error) return showNotice(describeError(summary));
  const failures = Object.entries(summary.failed_files).map(([name, error]) => describeError(new UserError(`${name}: ${error}`)));
  showNotice(failures.length ? `${formatCount(failures.length, "file is", "files are")} not in this plan. ${failures.slice(0, 3).join(" ")}` : "");
  state.summary = summary;
  emit("summary");
}

export async function enter(id) {
  state.id = id;
  const plan = await callPlanApi("GET", "overview").catch((error) => {
    location.replace("#anonymize");
    throw error;
  });
  if (state.id !== id) return;
  [state.file, state.frame] = JSON.parse(sessionStorage[`position ${id}`] ?? "[0, 0]");
  const isVisible = ({ file, first_frame, last_frame }) => file === plan.files[state.file]?.id && first_frame <= state.frame && state.frame <= last_frame;
  state.selection = { person: plan.tracks.find(isVisible)?.person };
  fileSelect.replaceChildren(...plan.files.map(({ name }, value) => createElement("option", { value }, name)));
  setPlan(plan);
  pollSummary();
}

export function leave() {
  if (!state.id) return;
  cancelAnimationFrame(animationId);
  for (const dialog of editor.querySelectorAll("dialog")) dialog.close();
  Object.assign(state, { id: null, plan: null, summary: null, selection: {}, isPlaying: false });
  playButton.ariaPressed = false;
  setDrawing(false);
  emit("close");
  clearThumbnails();
}

for (const button of editor.querySelectorAll("[data-command]")) button.onclick = () => state.plan && COMMANDS[button.dataset.command]();
fileSelect.onchange = () => (seek(Number(fileSelect.value), 0), fileSelect.blur());
listen("play", play);
listen("plan seek", renderPosition);
listen("plan summary saving", renderStatus);
listen("poll", pollSummary);
listen("reload", () => callPlanApi("GET", "overview").then(setPlan, showError));
