// A list that is searched as the user types, and shown one page at a time.

import { createElement, readForm, showError } from "./dom.js";

const PAGE_SIZE = 25;
const SEARCH_DELAY_MS = 200;

// `fetchItems(filters, count, last)` returns the items that follow `last`. The result reloads the current page.
export function createPagedList(view, { fetchItems, createRow, emptyText }) {
  const [form, list] = [".search", ".list"].map((item) => view.querySelector(item));
  const createButton = (text, onclick) => createElement("button", { className: "plain", onclick }, text);
  const previous = createButton("Previous", () => loadPage(cursors.slice(0, -1)));
  const next = createButton("Next", () => loadPage([...cursors, lastItem]));
  const pageNumber = createElement("span", { className: "hint" });
  const controls = createElement("div", { className: "row pager", hidden: true }, previous, pageNumber, next);
  let [cursors, lastItem, requestCount, timer] = [[], null, 0, null];

  async function loadPage(newCursors) {
    const filters = Object.fromEntries(Object.entries(readForm(form)).map(([name, text]) => [name, text.trim() || undefined]));
    const requestNumber = ++requestCount;
    const items = await fetchItems(filters, PAGE_SIZE + 1, newCursors.at(-1)).catch(showError);
    if (requestNumber !== requestCount) return;
    if (!items) return list.replaceChildren();
    if (!items.length && newCursors.length) return loadPage(newCursors.slice(0, -1));
    [cursors, lastItem] = [newCursors, items[PAGE_SIZE - 1]];
    const emptyRow = createElement("li", { className: "hint" }, Object.values(filters).some(Boolean) ? "Nothing matches." : emptyText);
    list.replaceChildren(...(items.length ? items.slice(0, PAGE_SIZE).map(createRow) : [emptyRow]));
    [previous.disabled, next.disabled] = [!cursors.length, items.length <= PAGE_SIZE];
    [pageNumber.textContent, controls.hidden] = [`Page ${cursors.length + 1}`, previous.disabled && next.disabled];
  }

  list.after(controls);
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => loadPage([]), SEARCH_DELAY_MS);
  };
  return () => loadPage(cursors);
}
