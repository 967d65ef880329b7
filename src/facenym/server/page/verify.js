import { callApi, createFormData } from "./api.js";
import { closeCamera, openCamera } from "./camera.js";
import { showMoves } from "./challenge.js";
import { createHandler, createElement, readForm } from "./dom.js";

const view = document.querySelector("#verify");
const [claim, output, moves, dialog] = ["form", "output", ".moves", "dialog"].map((item) => view.querySelector(item));
let inputVersion = 0;

// A verdict holds for the inputs that it was given, even if they change while it is computed.
function clearVerdict() {
  output.replaceChildren();
  return ++inputVersion;
}

async function readCredential(file) {
  const bytes = new Uint8Array(await file.slice(0, 2 ** 14).arrayBuffer());
  return new TextDecoder({ 0xff: "utf-16le", 0xfe: "utf-16be" }[bytes[0]] ?? "utf-8").decode(bytes);
}

claim.oninput = ({ target }) => {
  clearVerdict();
  if (target.name === "challenge") showMoves(moves);
};

claim.onsubmit = createHandler(view, async () => {
  const version = clearVerdict();
  const { credential, challenge, file, live } = readForm(claim);
  const text = await readCredential(credential);
  const credentials = text.includes("facenym-proof:") ? { proof: text } : { token: text, live };
  const { verdict, reason, person } = await callApi("POST", "verify", createFormData({ file, challenge: challenge.trim(), ...credentials }));
  if (version !== inputVersion) return;
  output.append(createElement("b", { className: verdict === "genuine" ? verdict : "refused" }, verdict.replace("_", " ")), reason ?? person ?? "");
});

view.querySelector(".pose").onclick = createHandler(view, async () => {
  clearVerdict();
  const issued = await callApi("POST", "challenges");
  claim.elements.challenge.value = issued.id;
  showMoves(moves, issued.moves);
});

view.querySelector(".use-camera").onclick = createHandler(view, async () => {
  const video = Object.assign(dialog.querySelector("video"), { srcObject: await openCamera() });
  try {
    await video.play();
    dialog.returnValue = "";
    dialog.showModal();
    await new Promise((onclose) => Object.assign(dialog, { onclose }));
    if (!dialog.returnValue) return;
    const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight);
    canvas.getContext("2d").drawImage(video, 0, 0);
    const transfer = new DataTransfer();
    transfer.items.add(new File([await canvas.convertToBlob()], "camera.png"));
    claim.elements.live.files = transfer.files;
    clearVerdict();
  } finally {
    closeCamera(video.srcObject);
  }
});
