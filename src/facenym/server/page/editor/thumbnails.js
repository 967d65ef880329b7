// Face thumbnails. They load when they scroll into view, one at a time, so that frames do not wait behind them.

import { createElement } from "../dom.js";
import { callPlanApi, state } from "./state.js";

const urls = new Map();
const visibleImages = new Set();
let isLoading = false;

const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) visibleImages[isIntersecting ? "add" : "delete"](target);
  loadVisibleImages();
});

async function loadVisibleImages() {
  if (isLoading) return;
  isLoading = true;
  for (const image of visibleImages) {
    const { path, key } = image.dataset;
    if (image.isConnected && !urls.has(key)) {
      await callPlanApi("GET", path).then((blob) => urls.set(key, URL.createObjectURL(blob)), () => {});
    }
    if (urls.has(key)) image.src = urls.get(key);
    observer.unobserve(image);
    visibleImages.delete(image);
  }
  isLoading = false;
}

export function createThumbnail({ file, frame, query }) {
  const path = `files/${state.plan.files[file].id}/frames/${frame}/thumbnail?${query}`;
  // A new region may have the id of a removed one.
  const image = createElement("img", { className: "thumbnail", alt: "" });
  Object.assign(image.dataset, { path, key: `${state.id} ${path} ${query.startsWith("region") ? state.plan.revision : ""}` });
  urls.has(image.dataset.key) ? (image.src = urls.get(image.dataset.key)) : observer.observe(image);
  return image;
}

export function clearThumbnails() {
  for (const url of urls.values()) URL.revokeObjectURL(url);
  urls.clear();
}
