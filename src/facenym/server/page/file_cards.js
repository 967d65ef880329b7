// A card for each file that is sent on its own. A video is a job, whose card returns after a reload.

import { callApi, createFormData, describeError } from "./api.js";
import { showError, waitForJob } from "./dom.js";

const template = document.querySelector("#file-card");

// `showResult(card, response, file)` fills a card from a photo's response or a finished job. A reload loses `file`.
export function createFileCards(container, verb, showResult) {
  const shownJobIds = new Set();
  let lastUpload = Promise.resolve();

  async function showCard(name, request, file) {
    const card = template.content.firstElementChild.cloneNode(true);
    const [title, removeButton, message, body] = ["h2", "button", ".error", ".split"].map((item) => card.querySelector(item));
    [title.textContent, card.ariaBusy] = [name, "true"];
    container.prepend(card);
    removeButton.onclick = async () => {
      card.remove();
      const { id } = await request.catch(() => ({}));
      if (id) await callApi("DELETE", `jobs/${id}`).catch(showError);
    };
    try {
      let response = await request;
      if (response.id) {
        shownJobIds.add(response.id);
        sessionStorage[`job ${response.id}`] = name; // the service never learns it
        response = await waitForJob(card, response);
      }
      await showResult(card, response, file);
      body.hidden = false;
    } catch (error) {
      Object.assign(message, { textContent: describeError(error), hidden: false });
    }
    card.ariaBusy = "false";
  }

  return {
    sendFiles(files, fields = {}) {
      for (const file of files) {
        const request = lastUpload.then(() => callApi("POST", verb, createFormData({ file, ...fields })));
        lastUpload = request.catch(() => {});
        showCard(file.name, request, file);
      }
    },
    async restoreJobs() {
      await lastUpload;
      for (const job of await callApi("GET", "jobs")) {
        if (job.verb !== verb || job.state === "cancelled" || shownJobIds.has(job.id)) continue;
        showCard(sessionStorage[`job ${job.id}`] ?? "A video", Promise.resolve(job));
      }
    },
  };
}
