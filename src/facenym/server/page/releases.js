import { callApi, session } from "./api.js";
import { createHandler, createElement, revoke, createLabel } from "./dom.js";
import { createPagedList } from "./paged_list.js";

const view = document.querySelector("#releases");

function createRow({ id, person, recipient, created, revoked }) {
  const title = (person ?? "Not enrolled") + (recipient ? ` \u2192 ${recipient}` : "");
  const onclick = createHandler(view, () => revoke(person).then(enter));
  const allowed = person && session.roles.includes("enroll");
  const button = allowed && createElement("button", { className: "quiet", ariaLabel: `Revoke ${person}`, onclick }, "Revoke");
  const lines = createLabel(title, `${new Date(created).toLocaleString()} \u00b7 ${id}`);
  return createElement("li", {}, lines, revoked ? createElement("b", { className: "refused" }, "Revoked") : button);
}

export const enter = createPagedList(view, {
  fetchItems: ({ search }, count, last) => callApi("POST", "releases/search", { search, count, before: last?.id }),
  createRow,
  emptyText: "No releases yet.",
});
