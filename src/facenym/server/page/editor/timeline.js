// One row for each person and each drawn box, over all the plan's files laid end to end. Positions are in seconds.

import { createElement } from "../dom.js";
import { ACTION_LABELS, applyEdits, clamp, formatPosition, getPersonLabel, listen, seek, select, setPlaying, state } from "./state.js";
import { createThumbnail } from "./thumbnails.js";

const MIN_VISIBLE_SPAN_S = 1;
const PHOTO_SHARE = 1 / 40; // of the videos' duration, so that a photo can be seen beside them
const MIN_TICK_SPACING_PX = 90;
const TICK_INTERVALS_S = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600];
const timeline = document.querySelector("#editor .timeline");
const [list, ruler, playhead] = [".rows", ".ruler canvas", ".playhead"].map((item) => timeline.querySelector(item));
const visibleRows = new Set();
let [extents, totalSpan, visibleStart, visibleSpan, colors] = [[], 1, 0, Infinity, {}];

const toPosition = (file, frame) => extents[file].start + frame * extents[file].frameSpan;
const toFraction = (position) => (position - visibleStart) / visibleSpan;
const rowObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) isIntersecting ? drawRow(target, visibleRows.add(target)) : visibleRows.delete(target);
});

function computeExtents() {
  const { files } = state.plan;
  const videoSpan = files.reduce((sum, file) => sum + (file.frame_rate ? file.frame_count / file.frame_rate : 0), 0);
  totalSpan = 0;
  extents = files.map(({ frame_rate, frame_count }) => {
    const extent = { start: totalSpan, frameSpan: frame_rate ? 1 / frame_rate : Math.max(1, videoSpan * PHOTO_SHARE) };
    return { ...extent, end: (totalSpan += frame_count * extent.frameSpan) };
  });
}

function prepareCanvas(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  const context = Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio }).getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const fillRange = ({ file, first_frame, last_frame }, color, top, barHeight) => {
    const [left, right] = [first_frame, last_frame + 1].map((frame) => clamp(toFraction(toPosition(file, frame)) * width, -9, width + 9));
    context.fillStyle = color;
    context.beginPath();
    context.roundRect(left, top, Math.max(right - left - 1, 2), barHeight, 2);
    context.fill();
  };
  context.fillStyle = colors.line;
  for (const { start } of extents.slice(1)) context.fillRect(toFraction(start) * width - 1, 0, 1, height);
  return { context, width, height, fillRange };
}

function drawRow(row) {
  const { height, fillRange } = prepareCanvas(row.querySelector("canvas"));
  const { action, tracks } = row.item;
  for (const track of tracks) {
    fillRange(track, colors[action], height / 2 - 7, 14);
    for (const [first_frame, last_frame] of track.covered ?? []) fillRange({ ...track, first_frame, last_frame }, colors.cover, height / 2 - 7, 14);
  }
}

function drawRuler() {
  const { context, width, height, fillRange } = prepareCanvas(ruler);
  const interval = TICK_INTERVALS_S.find((seconds) => (seconds / visibleSpan) * width >= MIN_TICK_SPACING_PX) ?? Infinity;
  context.font = "11px system-ui, sans-serif";
  for (const [index, { name, frame_rate }] of state.plan.files.entries()) {
    const { start, end } = extents[index];
    const [left, right] = [start, end].map((position) => clamp(toFraction(position), 0, 1) * width);
    if (right - left < 24) continue;
    const area = new Path2D();
    area.rect(left, 0, right - left - 4, height);
    context.save();
    context.clip(area);
    context.fillStyle = colors.ink;
    context.fillText(name, left + 5, 13);
    context.fillStyle = colors.soft;
    const firstTick = Math.ceil(Math.max(visibleStart - start, 0) / interval) * interval;
    for (let time = firstTick; frame_rate && start + time < Math.min(end, visibleStart + visibleSpan); time += interval) {
      const x = toFraction(start + time) * width;
      context.fillRect(x, 19, 1, 10);
      context.fillText(formatPosition(index, time * frame_rate).slice(0, -3).replace(/^00:/, ""), x + 5, 28);
    }
    context.restore();
  }
  for (const check of state.plan.checks) fillRange(check, colors.check, height - 5, 4);
}

function drawTimeline(start = visibleStart, span = visibleSpan) {
  if (!state.plan) return;
  const style = getComputedStyle(timeline);
  const names = [...Object.keys(ACTION_LABELS), "region", "check", "line", "soft", "ink"];
  colors = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)]));
  visibleSpan = clamp(span, Math.min(MIN_VISIBLE_SPAN_S, totalSpan), totalSpan);
  visibleStart = clamp(start, 0, totalSpan - visibleSpan);
  drawRuler();
  visibleRows.forEach(drawRow);
  playhead.style.left = `${100 * toFraction(toPosition(state.file, state.frame + 0.5))}%`;
}

function followPlayhead() {
  const position = toPosition(state.file, state.frame + 0.5);
  if (toFraction(position) < 0 || toFraction(position) > 1) drawTimeline(position - visibleSpan / 2);
  playhead.style.left = `${100 * toFraction(position)}%`;
}

export function zoom(factor, center = toPosition(state.file, state.frame)) {
  const span = clamp(visibleSpan / factor, MIN_VISIBLE_SPAN_S, totalSpan);
  drawTimeline(center - toFraction(center) * span, span);
}

function getPointerPosition({ clientX }) {
  const { left, width } = ruler.getBoundingClientRect();
  return visibleStart + clamp((clientX - left) / width, 0, 1) * visibleSpan;
}

function enableScrubbing(canvas, selection) {
  const seekToPointer = (event) => {
    const position = getPointerPosition(event);
    const file = extents.findLastIndex(({ start }) => start <= position);
    seek(file, Math.floor((position - extents[file].start) / extents[file].frameSpan));
  };
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    setPlaying(false);
    if (selection) select(selection);
    seekToPointer(event);
  };
  canvas.onpointermove = (event) => canvas.hasPointerCapture(event.pointerId) && seekToPointer(event);
}

function createRow(item, label, selection, control) {
  const onclick = () => (select(selection), seek(item.view.file, item.view.frame));
  const button = createElement("button", { className: "who", onclick }, createThumbnail(item.view), createElement("span", {}, label));
  const row = createElement("li", { item, selection }, createElement("div", {}, button, control), createElement("canvas"));
  enableScrubbing(row.lastChild, selection);
  rowObserver.observe(row);
  return row;
}

function createPersonRow(person) {
  const options = Object.entries(ACTION_LABELS).map(([value, label]) => createElement("option", { value, selected: value === person.action }, label));
  const onchange = ({ target }) => {
    applyEdits({ type: "set_action", people: [person.id], action: target.value });
    if (target.isClicked) target.blur(); // returns the keys to the editor
  };
  const control = createElement("select", { className: person.action, ariaLabel: `Action for ${getPersonLabel(person)}`, onchange }, ...options);
  control.onpointerdown = () => (control.isClicked = true);
  return createRow(person, getPersonLabel(person), { person: person.id }, control);
}

function markSelection() {
  for (const row of list.children) {
    const { person, region } = row.selection ?? {};
    row.ariaCurrent = row.selection && person === state.selection.person && region === state.selection.region ? "true" : null;
  }
}

// Select the row at `offset` from the selected one.
export function selectNeighbor(offset) {
  const rows = [...list.children];
  rows[clamp(rows.findIndex((row) => row.ariaCurrent) + offset, 0, rows.length - 1)]?.querySelector(".who")?.click();
}

listen("plan", () => {
  const { people, regions } = state.plan;
  const focusedLabel = list.contains(document.activeElement) && document.activeElement.ariaLabel;
  computeExtents();
  rowObserver.disconnect();
  visibleRows.clear();
  const regionRows = regions.map((region) => createRow({ ...region, action: "region", tracks: [region] }, region.label, { region: region.id }));
  const rows = [...people.map(createPersonRow), ...regionRows];
  list.replaceChildren(...(rows.length ? rows : [createElement("li", { className: "hint" }, "No face was found. Draw a box over anything to hide.")]));
  if (focusedLabel) [...list.querySelectorAll("select")].find(({ ariaLabel }) => ariaLabel === focusedLabel)?.focus();
  markSelection();
  drawTimeline();
});
listen("seek", followPlayhead);
listen("select", () => (markSelection(), list.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" })));
listen("close", () => ([visibleStart, visibleSpan] = [0, Infinity]));
new ResizeObserver(() => drawTimeline()).observe(ruler);
enableScrubbing(ruler);
timeline.onwheel = (event) => {
  const offsetPx = event.shiftKey ? event.deltaX || event.deltaY : event.deltaX;
  if (event.ctrlKey) zoom(Math.exp(-event.deltaY / 200), getPointerPosition(event));
  else if (event.shiftKey || Math.abs(offsetPx) > Math.abs(event.deltaY)) drawTimeline(visibleStart + (offsetPx / ruler.clientWidth) * visibleSpan);
  else return;
  event.preventDefault();
};
