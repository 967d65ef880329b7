// The open plan, the playhead and the selection. The editor's parts listen to `events`.

import { callApi } from "../api.js";
import { showError } from "../dom.js";

export const ACTION_LABELS = { replace: "Replace", cover: "Cover", keep: "Keep", ignore: "Ignore" };
export const state = { id: null, plan: null, summary: null, file: 0, frame: 0, selection: {}, isPlaying: false };
const events = new EventTarget();
let [pendingEdits, pendingCount] = [Promise.resolve(), 0];

export const emit = (type) => events.dispatchEvent(new Event(type));
export const listen = (types, listener) => types.split(" ").forEach((type) => events.addEventListener(type, () => listener()));
export const callPlanApi = (method, path, body) => callApi(method, `plans/${state.id}/${path}`, body);
export const getFile = () => state.plan.files[state.file];
export const findPerson = (id) => state.plan.peopleById.get(id);
export const findRegion = (id) => state.plan.regions.find((region) => region.id === id);
export const getPersonLabel = (person) => person.name ?? person.label;
export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

// Hours, minutes, seconds and frames from the start of the file, or the page of an image.
export function formatPosition(fileIndex, frame) {
  const { frame_rate, start, frame_count } = state.plan.files[fileIndex];
  if (!frame_rate) return frame_count > 1 ? `page ${frame + 1}` : "photo";
  const time = start + frame / frame_rate + 1e-6;
  const parts = [time / 3600, (time / 60) % 60, time % 60, (time % 1) * frame_rate];
  return parts.map((part) => String(Math.floor(part)).padStart(2, "0")).join(":");
}

// Link the parts of an overview. From here on, `file` is an index into `files` instead of an id.
function linkPlan(plan) {
  const fileIndices = new Map(plan.files.map(({ id }, index) => [id, index]));
  for (const item of [...plan.tracks, ...plan.regions, ...plan.checks]) {
    item.file = fileIndices.get(item.file);
    item.frame = item.view_frame ?? (item.first_frame + item.last_frame) >> 1;
  }
  plan.peopleById = new Map(plan.people.map((person) => [person.id, Object.assign(person, { label: `Person ${person.id}`, tracks: [] })]));
  plan.tracksById = new Map(plan.tracks.map((track) => [track.id, track]));
  for (const track of plan.tracks.toSorted((a, b) => a.file - b.file || a.first_frame - b.first_frame)) {
    track.view = { file: track.file, frame: track.frame, query: `track=${track.id}` };
    plan.peopleById.get(track.person).tracks.push(track);
  }
  for (const person of plan.people) person.view = plan.tracksById.get(person.main_track).view;
  for (const region of plan.regions) {
    Object.assign(region, { label: region.label || `Box ${region.id}`, view: { file: region.file, frame: region.frame, query: `region=${region.id}` } });
  }
  return plan;
}

export function setPlan(plan) {
  state.plan = linkPlan(plan);
  state.file = clamp(state.file, 0, plan.files.length - 1);
  state.frame = clamp(state.frame, 0, getFile().frame_count - 1);
  if (!findPerson(state.selection.person) && !findRegion(state.selection.region)) state.selection = {};
  emit("plan");
}

export function seek(file, frame) {
  state.file = clamp(file, 0, state.plan.files.length - 1);
  state.frame = clamp(Math.round(frame), 0, getFile().frame_count - 1);
  sessionStorage[`position ${state.id}`] = JSON.stringify([state.file, state.frame]);
  emit("seek");
}

// Move by `frameCount`. From the first or last frame of a file, go on to its neighbor.
export function step(frameCount) {
  const neighbor = state.file + Math.sign(frameCount);
  const isAtEnd = state.frame === (frameCount < 0 ? 0 : getFile().frame_count - 1);
  if (isAtEnd && state.plan.files[neighbor]) seek(neighbor, frameCount < 0 ? Infinity : 0);
  else seek(state.file, state.frame + frameCount);
}

export function select(selection) {
  state.selection = selection;
  emit("select");
}

export function setPlaying(isPlaying) {
  state.isPlaying = isPlaying && Boolean(getFile().frame_rate);
  emit("play");
}

export const isSaving = () => pendingCount > 0;
export const waitForEdits = () => pendingEdits;

// Send one change after those before it, and return whether it was saved. A failure shows what the service holds.
export function changePlan(path, body) {
  const { id } = state;
  pendingCount++;
  emit("saving");
  return (pendingEdits = pendingEdits.then(async () => {
    const request = { ...body, revision: id === state.id ? state.plan?.revision : null };
    const savedPlan = await callApi("POST", `plans/${id}/${path}`, request).catch(showError);
    const plan = savedPlan ?? (await callApi("GET", `plans/${id}/overview`).catch(() => null));
    pendingCount--;
    const isOpen = id === state.id && Boolean(state.plan);
    if (isOpen) plan ? setPlan(plan) : emit("plan");
    return isOpen && Boolean(savedPlan);
  }));
}

export const applyEdits = (...edits) => changePlan("edits", { edits });
