// Tracing any number of files.

import { createElement, handleFileInput, createLabel } from "./dom.js";
import { createFileCards } from "./file_cards.js";
import { cropFace, loadMedia, renderStage, formatStartTime } from "./stage.js";

const view = document.querySelector("#trace");

function createVerdict(face, number) {
  if (face.verdict !== "traced") return createLabel(`${number}. Unmarked`, formatStartTime(face) || "No watermark of this vault", "unmarked");
  const recipientText = face.recipient ? `Given to ${face.recipient}` : "No recipient";
  const lines = createLabel(`${number}. ${face.person ?? "Not enrolled"}`, [recipientText, face.reason, formatStartTime(face)].filter(Boolean).join(", "), "traced");
  lines.append(createElement("small", {}, face.release), createElement("small", {}, `Chance of error: ${face.p_value.toExponential(0)}`));
  return lines;
}

const cards = createFileCards(view.querySelector(".results"), "trace", async (card, { id, faces }, file) => {
  const media = file && (await loadMedia(file, Boolean(id) && file.type !== "image/gif"));
  renderStage(card.querySelector(".stage"), media, faces);
  const rows = [];
  for (const [index, face] of faces.entries()) rows.push(createElement("li", {}, media && (await cropFace(media, face)), createVerdict(face, index + 1)));
  card.querySelector(".faces").replaceChildren(...(rows.length ? rows : [createElement("li", {}, "No face was found.")]));
});

handleFileInput(view, cards.sendFiles);
export const enter = cards.restoreJobs;
