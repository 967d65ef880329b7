// The frames most likely to be wrong, the likeliest first.

import { createElement, createLabel } from "../dom.js";
import { findPerson, formatPosition, getPersonLabel, listen, seek, select, setPlaying, state } from "./state.js";

const PAGE_SIZE = 100;
const panel = document.querySelector("#editor .checks");
const [list, count, more] = ["ol", "h2 output", ".more"].map((item) => panel.querySelector(item));
let [currentKey, visibleCount] = [null, PAGE_SIZE];

const getKey = ({ file, first_frame, track, reason }) => `${file} ${first_frame} ${track} ${reason}`;
const readSeenKeys = () => new Set(JSON.parse(sessionStorage[`seen ${state.id}`] ?? "[]"));

function showCheck(check) {
  currentKey = getKey(check);
  sessionStorage[`seen ${state.id}`] = JSON.stringify([...readSeenKeys().add(currentKey)]);
  visibleCount = Math.max(visibleCount, state.plan.checks.indexOf(check) + 1);
  setPlaying(false);
  select(check.person === null ? {} : { person: check.person, track: check.track });
  seek(check.file, check.frame);
  const hadFocus = list.contains(document.activeElement);
  renderChecks();
  const button = list.querySelector("[aria-current]");
  hadFocus ? button.focus() : button.scrollIntoView({ block: "nearest" });
}

function renderChecks() {
  const [{ checks, files }, seenKeys] = [state.plan, readSeenKeys()];
  const rows = checks.slice(0, visibleCount).map((check) => {
    const person = findPerson(check.person);
    const details = [person && getPersonLabel(person), formatPosition(check.file, check.frame), files.length > 1 && files[check.file].name];
    const label = createLabel(check.reason, details.filter(Boolean).join(" \u00b7 "));
    const properties = { className: seenKeys.has(getKey(check)) ? "seen" : "", ariaCurrent: getKey(check) === currentKey ? "true" : null };
    return createElement("li", {}, createElement("button", { ...properties, onclick: () => showCheck(check) }, label));
  });
  list.replaceChildren(...rows);
  count.value = `${checks.filter((check) => seenKeys.has(getKey(check))).length} of ${checks.length} seen`;
  more.hidden = checks.length <= visibleCount;
}

// Show the check at `offset` from the current one. If an edit has resolved that one, show the first that is unseen.
export function showNeighborCheck(offset) {
  const [{ checks }, seenKeys] = [state.plan, readSeenKeys()];
  const index = checks.findIndex((check) => getKey(check) === currentKey);
  const check = index < 0 ? (checks.find((check) => !seenKeys.has(getKey(check))) ?? checks[0]) : checks[index + offset];
  if (check) showCheck(check);
}

more.onclick = () => ((visibleCount += PAGE_SIZE), renderChecks());
listen("plan", renderChecks);
listen("close", () => ([currentKey, visibleCount] = [null, PAGE_SIZE]));
