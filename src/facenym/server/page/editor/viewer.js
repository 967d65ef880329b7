// The frame at the playhead, before and after, with its faces. A proxy frame is shown first, then the full size.

import { describeError } from "../api.js";
import { createElement } from "../dom.js";
import { applyEdits, callPlanApi, clamp, findPerson, findRegion, getFile, getPersonLabel, listen, select, setPlaying, state } from "./state.js";

const FULL_SIZE_DELAY_MS = 250;
const LATE_PREVIEW_MS = 300;
const MIN_DRAWN_BOX_PX = 6;
const CLOSE_UP_SCALE = 1.7;
const editor = document.querySelector("#editor");
const [viewer, drawButton, message] = [".viewer", ".draw", ".viewer > p"].map((item) => editor.querySelector(item));
const panes = ["before", "after"].map((view) => ({
  view,
  element: viewer.querySelector(`.${view}`),
  closeUp: editor.querySelector(`.close-up .${view}`),
}));
const [before, after] = panes;
let [fullSizeTimer, lateTimer, isLoadingFullSize, facesRequest] = [null, null, false, {}];

const getTargetKey = () => state.plan && `${state.id} ${state.plan.revision} ${state.file} ${state.frame}`;
const isCurrent = (pane) => pane.image?.key === getTargetKey();

async function fetchImage(view, size) {
  const [key, file, frame] = [getTargetKey(), getFile(), state.frame];
  const path = `files/${file.id}/frames/${frame}`;
  if (facesRequest.key !== key) facesRequest = { key, response: callPlanApi("GET", `${path}/boxes`) };
  const requests = [callPlanApi("GET", `${path}?view=${view}&size=${size}`).then(createImageBitmap), facesRequest.response];
  const [bitmap, faces] = await Promise.all(requests);
  return { key, file, frame, bitmap, faces, size };
}

// Follow the playhead with one request in flight, so that frames which it has already passed are skipped.
async function updatePane(pane) {
  if (pane.isLoading) return;
  pane.isLoading = true;
  try {
    while (state.plan && !isCurrent(pane) && !(state.isPlaying && viewer.dataset.mode === (pane === before ? "after" : "before"))) {
      const { id } = state;
      const image = await fetchImage(pane.view, "proxy");
      if (id === state.id && state.plan && !isCurrent(pane)) showImage(pane, image);
    }
  } catch (error) {
    facesRequest = {};
    clearPane(pane);
    message.textContent = describeError(error);
  }
  pane.isLoading = false;
  scheduleFullSize();
}

function scheduleFullSize() {
  clearTimeout(fullSizeTimer);
  fullSizeTimer = setTimeout(loadFullSize, FULL_SIZE_DELAY_MS);
}

async function loadFullSize() {
  if (isLoadingFullSize) return;
  isLoadingFullSize = true;
  const needsFullSize = (pane) => isCurrent(pane) && pane.image.size === "proxy";
  for (let pane; !state.isPlaying && panes.every(isCurrent) && (pane = panes.findLast(needsFullSize)); ) {
    const image = await fetchImage(pane.view, "full").catch(() => null);
    if (!image) break;
    if (image.key !== getTargetKey()) {
      scheduleFullSize(); // the playhead has moved, and its timer may have fired during the request
      break;
    }
    showImage(pane, image);
  }
  isLoadingFullSize = false;
}

function showImage(pane, image) {
  pane.image?.bitmap.close();
  pane.image = image;
  drawPane(pane, image);
  if (pane === before) showLatePreview();
  else pane.element.classList.remove("late");
  Object.assign(pane.element.dataset, { key: image.key, size: image.size });
}

function clearPane(pane) {
  pane.image = null;
  delete pane.element.dataset.key;
  for (const canvas of [pane.element.querySelector("canvas"), pane.closeUp]) canvas.width += 0;
  pane.element.querySelector(".boxes").replaceChildren();
}

// While a slow preview is rendered, the dimmed source frame shows where the playhead is.
function showLatePreview() {
  if (lateTimer || state.isPlaying || isCurrent(after) || !isCurrent(before)) return;
  after.element.classList.add("late");
  drawPane(after, before.image);
}

function drawPane(pane, { bitmap, file, frame, faces }) {
  const canvas = Object.assign(pane.element.querySelector("canvas"), { width: bitmap.width, height: bitmap.height });
  canvas.getContext("2d").drawImage(bitmap, 0, 0);
  pane.element.style.setProperty("--shape", file.width / file.height);
  pane.element.querySelector(".boxes").replaceChildren(...faces.map((face) => createBox(face, file, frame)));
  drawCloseUp(pane);
}

const getPersonId = (face) => state.plan.tracksById.get(face.track)?.person;
const isSelected = (face) => (face.region === null ? getPersonId(face) === (state.selection.person ?? null) : face.region === state.selection.region);

function positionBox(element, box, { width, height }) {
  const [left, top, right, bottom] = box.map((edge, index) => (100 * edge) / (index % 2 ? height : width));
  Object.assign(element.style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
  element.classList.toggle("label-inside", top < 6);
}

function createBox(face, file, frame) {
  const [person, region] = [findPerson(getPersonId(face)), findRegion(face.region)];
  const label = person ? getPersonLabel(person) : (region?.label ?? "Not in the plan");
  const cover = state.plan.tracksById.get(face.track)?.covered.find(([first, last]) => first <= frame && frame <= last);
  const element = createElement("button", {
    className: `face-box ${region ? "region" : cover || !person ? "cover" : person.action}`,
    title: cover ? `Covered: ${cover[2]}` : "",
    ariaLabel: label,
    ariaPressed: isSelected(face),
    tabIndex: -1,
    onpointerdown: () => viewer.matches(".drawing") || select(person ? { person: person.id, track: face.track } : { region: region?.id }),
  });
  element.dataset.label = label;
  positionBox(element, face.box, file);
  return element;
}

function drawCloseUp({ closeUp, image }) {
  const [face, context] = [image?.faces.find(isSelected), closeUp.getContext("2d")];
  context.reset();
  closeUp.classList.toggle("empty", !face);
  if (!face) return;
  const [left, top, right, bottom] = face.box.map((edge) => (edge * image.bitmap.width) / image.file.width);
  const size = CLOSE_UP_SCALE * Math.max(right - left, bottom - top);
  context.imageSmoothingQuality = "high";
  context.drawImage(image.bitmap, (left + right - size) / 2, (top + bottom - size) / 2, size, size, 0, 0, closeUp.width, closeUp.height);
}

function updateViewer() {
  message.textContent = "";
  clearTimeout(lateTimer);
  lateTimer = setTimeout(() => ((lateTimer = null), showLatePreview()), LATE_PREVIEW_MS);
  panes.forEach(updatePane);
}

export function setMode(mode) {
  viewer.dataset.mode = mode;
  for (const button of editor.querySelectorAll(".modes button")) button.ariaPressed = button.value === mode;
  updateViewer();
}

export const toggleBefore = () => setMode(viewer.dataset.mode === "before" ? "after" : "before");
export const toggleOutlines = () => viewer.classList.toggle("no-outlines");

export function setDrawing(isDrawing = !viewer.matches(".drawing")) {
  drawButton.ariaPressed = viewer.classList.toggle("drawing", isDrawing);
  if (isDrawing) setPlaying(false);
}

function drawBox(pane, start) {
  if (!viewer.matches(".drawing") || !panes.some(isCurrent)) return;
  const { element } = pane;
  const [file, frame, area, size] = [getFile().id, state.frame, element.getBoundingClientRect(), getFile()];
  const outline = element.appendChild(createElement("div", { className: "face-box region" }));
  const getBox = (end) =>
    [Math.min, Math.max].flatMap((pick) => [
      clamp((pick(start.x, end.x) - area.x) / area.width, 0, 1) * size.width,
      clamp((pick(start.y, end.y) - area.y) / area.height, 0, 1) * size.height,
    ]);
  element.setPointerCapture(start.pointerId);
  element.onpointermove = (event) => positionBox(outline, getBox(event), size);
  element.onpointerup = element.onpointercancel = async (event) => {
    element.onpointermove = element.onpointerup = element.onpointercancel = null;
    const sizePx = Math.min(Math.abs(event.x - start.x), Math.abs(event.y - start.y));
    if (event.type === "pointerup" && viewer.matches(".drawing") && sizePx >= MIN_DRAWN_BOX_PX) {
      const earlierIds = state.plan.regions.map(({ id }) => id);
      setDrawing(false);
      outline.dataset.label = "Tracking\u2026";
      await applyEdits({ type: "add_region", file, frame, box: getBox(event) });
      const region = state.plan?.regions.find(({ id }) => !earlierIds.includes(id));
      if (region) select({ region: region.id });
    }
    outline.remove();
  };
}

for (const pane of panes) pane.element.onpointerdown = (event) => drawBox(pane, event);
for (const button of editor.querySelectorAll(".modes button")) button.onclick = () => setMode(button.value);
drawButton.onclick = () => setDrawing();
listen("plan seek play", updateViewer);
listen("select", () => panes.forEach((pane) => isCurrent(pane) && drawPane(pane, pane.image)));
listen("close", () => panes.forEach(clearPane));
