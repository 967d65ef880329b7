// The selected person or box, and the edits that apply to it.

import { session } from "../api.js";
import { createElement, createLabel, formatCount, suggestNames } from "../dom.js";
import { applyEdits, findPerson, findRegion, formatPosition, getPersonLabel, listen, seek, select, state } from "./state.js";
import { createThumbnail } from "./thumbnails.js";

const MAX_LISTED_TRACK_COUNT = 200;
const ACTION_HINTS = {
  replace: "Gets a virtual face, and is covered where that would fail.",
  cover: "Covered in every frame.",
  keep: "Stays real where it is certain who this is. Elsewhere they are covered, until you confirm the track.",
  ignore: "Not a face. These pixels stay as they are.",
};
const inspector = document.querySelector("#editor .inspector");
const [personPanel, regionPanel, nameInput, cutButton] = [".person", ".region-panel", "[name=name]", ".cut"].map((item) => inspector.querySelector(item));
const mergeDialog = document.querySelector("#editor .merge-dialog");
const getPerson = () => findPerson(state.selection.person);
const containsPlayhead = ({ file, first_frame, last_frame }) => file === state.file && first_frame <= state.frame && state.frame <= last_frame;
const formatRange = ({ file, first_frame, last_frame }) => [...new Set([first_frame, last_frame].map((x) => formatPosition(file, x).replace(/^00:/, "")))].join(" \u2013 ");

function findCurrentTrack() {
  const tracks = getPerson()?.tracks.filter(containsPlayhead) ?? [];
  return tracks.find(({ id }) => id === state.selection.track) ?? tracks[0];
}

export const setAction = (action) => getPerson() && applyEdits({ type: "set_action", people: [getPerson().id], action });
export const focusName = () => getPerson() && nameInput.select();
export const removeRegion = () => findRegion(state.selection.region) && applyEdits({ type: "remove_region", region: state.selection.region });

async function splitOff(edit) {
  if (await applyEdits(edit)) select({ person: state.plan.people.at(-1).id });
}

export function cutTrack() {
  const track = findCurrentTrack();
  if (track && state.frame > track.first_frame) splitOff({ type: "split_track", track: track.id, frame: state.frame, new_person: true });
}

// Move one end of the selected box, "first_frame" or "last_frame", to the playhead.
export function setRegionEnd(end) {
  const region = findRegion(state.selection.region);
  if (region?.file !== state.file) return;
  const range = { first_frame: Math.min(region.first_frame, state.frame), last_frame: Math.max(region.last_frame, state.frame), [end]: state.frame };
  applyEdits({ type: "set_region_range", region: region.id, ...range });
}

export function openMergeDialog() {
  const source = getPerson();
  if (!source || state.plan.people.length < 2) return;
  const buttons = state.plan.people.filter(({ id }) => id !== source.id).map((target) => {
    const onclick = async () => {
      if (await applyEdits({ type: "merge_people", target: target.id, sources: [source.id] })) select({ person: target.id });
    };
    const action = createElement("small", { className: `tag ${target.action}` }, target.action);
    return createElement("button", { onclick }, createThumbnail(target.view), createElement("b", {}, getPersonLabel(target)), action);
  });
  mergeDialog.querySelector("h2").replaceChildren(createThumbnail(source.view), `${getPersonLabel(source)} is the same person as\u2026`);
  mergeDialog.querySelector(".candidates").replaceChildren(...buttons);
  mergeDialog.showModal();
}

function createTrackRow(track, person) {
  const createButton = (text, title, onclick) => createElement("button", { className: "plain", title, onclick }, text);
  const isConfirmed = track.certainty === "confirmed";
  const certainty = isConfirmed ? "uncertain" : "confirmed";
  const onclick = () => (select({ person: person.id, track: track.id }), seek(track.file, track.view.frame));
  const label = createLabel(formatRange(track), state.plan.files[track.file].name);
  return createElement(
    "li",
    { track },
    createElement("button", { className: "who", onclick }, createThumbnail(track.view), label),
    person.action === "keep" &&
      createButton(isConfirmed ? "Unconfirm" : "Confirm", "A confirmed track stays real in every frame", () => applyEdits({ type: "set_certainty", tracks: [track.id], certainty })),
    person.tracks.length > 1 && createButton("Split off", "This track shows someone else", () => splitOff({ type: "split_person", tracks: [track.id] })),
  );
}

function markCurrentTrack() {
  const track = findCurrentTrack();
  cutButton.disabled = !track || state.frame === track.first_frame;
  for (const row of personPanel.querySelectorAll("li")) row.ariaCurrent = row.track === track ? "true" : null;
  for (const button of regionPanel.querySelectorAll("[value]")) button.disabled = findRegion(state.selection.region)?.file !== state.file;
}

function renderInspector() {
  const [person, region] = [getPerson(), findRegion(state.selection.region)];
  [personPanel.hidden, regionPanel.hidden] = [!person, !region];
  inspector.querySelector(".close-up").hidden = !(inspector.querySelector(".nothing").hidden = Boolean(person || region));
  if (region) regionPanel.querySelector("p").replaceChildren(createLabel(region.label, formatRange(region)));
  if (person) {
    Object.assign(nameInput, { value: person.name ?? "", placeholder: person.label, disabled: !session.roles.includes("enroll"), personId: person.id });
    for (const button of personPanel.querySelectorAll(".actions button")) button.ariaPressed = button.value === person.action;
    personPanel.querySelector(".hint").textContent = (person.is_enrolled ? "Enrolled. " : "") + ACTION_HINTS[person.action];
    personPanel.querySelector("h2").textContent = formatCount(person.tracks.length, "track");
    personPanel.querySelector(".merge").disabled = state.plan.people.length < 2;
    const current = findCurrentTrack();
    const tracks = person.tracks.filter((track, index) => index < MAX_LISTED_TRACK_COUNT || track === current);
    personPanel.querySelector("ul").replaceChildren(...tracks.map((track) => createTrackRow(track, person)));
  }
  markCurrentTrack();
}

for (const button of personPanel.querySelectorAll(".actions button")) button.onclick = () => setAction(button.value);
for (const button of regionPanel.querySelectorAll("[value]")) button.onclick = () => setRegionEnd(button.value);
nameInput.oninput = nameInput.onfocus = () => suggestNames(nameInput);
nameInput.onchange = () => applyEdits({ type: "set_name", person: nameInput.personId, name: nameInput.value.trim() || null });
nameInput.onkeydown = ({ key }) => {
  if (key === "Escape") nameInput.value = getPerson().name ?? "";
  if (key === "Enter" || key === "Escape") nameInput.blur();
};
personPanel.querySelector(".merge").onclick = openMergeDialog;
regionPanel.querySelector(".remove").onclick = removeRegion;
cutButton.onclick = cutTrack;
listen("plan select", () => {
  if (document.activeElement === nameInput && nameInput.personId !== state.selection.person) nameInput.blur(); // saves the typed name
  const typedName = document.activeElement === nameInput && nameInput.value;
  renderInspector();
  if (typedName) nameInput.value = typedName;
});
listen("seek", markCurrentTrack);
