import { callApi, createFormData } from "./api.js";
import { closeCamera, openCamera } from "./camera.js";
import { createElement, showError, readForm } from "./dom.js";

const view = document.querySelector("#live");
const [settings, button, canvas, rate] = [".stream", ".stream button", "canvas", "output"].map((item) => view.querySelector(item));
let running = false;

// The camera's own image is never on the page, so a shared screen cannot show it.
async function streamCamera(camera) {
  const video = createElement("video", { srcObject: camera, muted: true, playsInline: true });
  await video.play();
  const captureCanvas = createElement("canvas", { width: video.videoWidth, height: video.videoHeight });
  const { id } = await callApi("POST", "streams", readForm(settings));
  try {
    for (let frames = 1, start = performance.now(); running; frames++) {
      await new Promise((resolve) => setTimeout(resolve, start + 33 * frames - performance.now()));
      captureCanvas.getContext("2d").drawImage(video, 0, 0, captureCanvas.width, captureCanvas.height);
      const file = await new Promise((resolve) => captureCanvas.toBlob(resolve, "image/jpeg", 0.9));
      const bitmap = await createImageBitmap(await callApi("POST", `streams/${id}`, createFormData({ file })));
      Object.assign(canvas, { width: bitmap.width, height: bitmap.height }).getContext("2d").drawImage(bitmap, 0, 0);
      bitmap.close();
      rate.value = `${((1000 * frames) / (performance.now() - start)).toFixed(0)} frames a second`;
    }
  } finally {
    await callApi("DELETE", `streams/${id}`);
  }
}

settings.onsubmit = async (event) => {
  event.preventDefault();
  if (!(running = !running)) return;
  button.textContent = "Stop";
  let camera;
  try {
    await streamCamera((camera = await openCamera()));
  } catch (error) {
    showError(error);
  }
  closeCamera(camera);
  [running, button.textContent, rate.value] = [false, "Start the camera", ""];
};

export const leave = () => (running = false);
