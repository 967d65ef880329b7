import { callApi } from "./api.js";
import { createElement, createHandler, createLabel } from "./dom.js";
import { createPagedList } from "./paged_list.js";

const view = document.querySelector("#log");
const output = view.querySelector("output");

function createRow({ number, time, label, action, details }) {
  const facts = Object.entries(details).filter(([, value]) => value !== null && value?.length !== 0);
  const formatValue = (value) => (value instanceof Object ? Object.values(value).map(formatValue).join(", ") : value);
  const lines = createLabel(`${action} \u00b7 ${label}`, `${new Date(time).toLocaleString()} \u00b7 entry ${number}`);
  lines.append(createElement("small", {}, facts.map(([name, value]) => `${name}: ${formatValue(value)}`).join(" \u00b7 ")));
  return createElement("li", {}, lines);
}

const loadPage = createPagedList(view, {
  fetchItems: (filters, count, last) => callApi("POST", "log/search", { ...filters, count, before: last?.number }),
  createRow,
  emptyText: "Nothing is logged yet.",
});

view.querySelector(".check-log").onclick = createHandler(view, async () => {
  output.value = "";
  const { entry_count, problem } = await callApi("GET", "log/verification");
  output.className = problem === null ? "hint" : "error";
  output.value = problem === null ? `All ${entry_count} entries are intact.` : `The log is not intact: ${problem}.`;
});

export function enter() {
  output.value = "";
  return loadPage();
}
