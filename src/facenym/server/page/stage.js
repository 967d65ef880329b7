// Showing an image or video with its faces.

import { createElement } from "./dom.js";

// Null for a format that the browser cannot show.
export function loadMedia(blob, video) {
  const media = createElement(video ? "video" : "img", { src: URL.createObjectURL(blob), alt: "", playsInline: true, preload: "auto" });
  return new Promise((resolve) => {
    media.onload = media.onloadeddata = () => resolve(media);
    media.onerror = () => resolve(null);
  });
}

const getSize = (media) => [media.videoWidth ?? media.naturalWidth, media.videoHeight ?? media.naturalHeight];

export function renderStage(stage, media, faces) {
  for (const old of stage.querySelectorAll("[src]")) URL.revokeObjectURL(old.src);
  const frame = createElement("div", { className: "frame" }, media);
  stage.replaceChildren(media ? frame : "");
  if (!media) return frame;
  const [width, height] = getSize(media);
  frame.style.setProperty("--shape", width / height);
  media.controls = media.tagName === "VIDEO";
  for (const [index, face] of media.controls ? [] : faces.entries()) {
    const box = createElement("div", { className: `box ${face.verdict}` });
    const [left, top, right, bottom] = face.box.map((at, k) => (100 * at) / (k % 2 ? height : width));
    Object.assign(box.style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
    box.dataset.number = index + 1;
    frame.append(box);
  }
  return frame;
}

export async function cropFace(media, face, sizePx = 112, canvas = createElement("canvas", { width: sizePx, height: sizePx })) {
  if (!media) return canvas;
  if (face.start !== null && media.tagName === "VIDEO") {
    await new Promise((onseeked) => Object.assign(media, { onseeked, currentTime: face.start + 0.001 }));
  }
  const [left, top, right, bottom] = face.box;
  const cropSize = 1.5 * Math.max(right - left, bottom - top);
  const context = canvas.getContext("2d");
  context.fillRect(0, 0, sizePx, sizePx);
  context.drawImage(media, (left + right - cropSize) / 2, (top + bottom - cropSize) / 2, cropSize, cropSize, 0, 0, sizePx, sizePx);
  return canvas;
}

export const formatStartTime = (face) => (face.start === null ? "" : `from ${face.start.toFixed(1)} s`);
