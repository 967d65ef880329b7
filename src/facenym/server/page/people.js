import { callApi, createFormData, describeError, session } from "./api.js";
import { createHandler, createElement, formatCount, revoke, saveFile, showToast, createLabel, readForm } from "./dom.js";
import { createPagedList } from "./paged_list.js";

const view = document.querySelector("#people");
const [enrollmentForm, offers] = ["form.card", ".offers"].map((item) => view.querySelector(item));

function createRow({ name, photos }) {
  const createButton = (label, handler) =>
    createElement("button", { className: "quiet", ariaLabel: `${label} ${name}`, onclick: createHandler(view, () => handler(name).then(enter)) }, label);
  const known = photos ? `Enrolled from ${formatCount(photos, "photo")}` : "Known by name only";
  const exportButton = session.roles.includes("trace") && createButton("Export", exportPerson);
  return createElement("li", {}, createLabel(name, known), createButton("Rename", rename), exportButton, createButton("Revoke", revoke), createButton("Forget", forget));
}

export const enter = createPagedList(view, {
  fetchItems: ({ search }, count, last) => callApi("POST", "people/search", { search, count, after: last?.name }),
  createRow,
  emptyText: "Nobody is enrolled yet.",
});

const saveJson = (value, name) => saveFile(URL.createObjectURL(new Blob([JSON.stringify(value, null, 2)])), name);

async function exportPerson(name) {
  saveJson(await callApi("POST", "people/export", { name }), "facenym-export.json");
}

async function rename(name) {
  const newName = prompt(`A new name for ${name}. Their faces, token and releases stay.`, name);
  if (newName) await callApi("POST", "people/rename", { name, new_name: newName });
}

async function forget(name) {
  if (!confirm(`Erase ${name}'s name, template and faces for good, with the plans and outputs here that show them? You get a receipt.`)) return;
  saveJson(await callApi("POST", "people/forget", { name, receipt: true }), "facenym-receipt.json");
}

async function showOffers(name, context, photo) {
  const faces = await callApi("POST", "people/offers", createFormData({ name, context, photo }));
  const buttons = faces.map(({ image, media_type, ticket }, index) => {
    const onclick = createHandler(view, async () => {
      await callApi("POST", "people/choose", { name, context, ticket });
      offers.hidden = true;
      showToast(`That is ${name}'s face from now on.`);
    });
    return createElement("button", { onclick }, createElement("img", { src: `data:${media_type};base64,${image}`, alt: `Face ${index + 1}` }));
  });
  offers.querySelector(".grid").replaceChildren(...buttons);
  offers.querySelector(".more").onclick = createHandler(view, () => showOffers(name, context, photo));
  offers.hidden = false;
  Object.assign(offers.querySelector("h2"), { textContent: `Choose a face for ${name}` }).focus();
}

offers.querySelector(".skip").onclick = () => (offers.hidden = true);
enrollmentForm.onsubmit = createHandler(view, async () => {
  const [{ name, context, token }, photos] = [readForm(enrollmentForm), [...enrollmentForm.elements.photos.files]];
  const person = await callApi("POST", "people", createFormData({ name, photos, token }));
  if (person.token) saveFile(URL.createObjectURL(new Blob([person.token])), "facenym.token");
  enrollmentForm.reset();
  await enter();
  await showOffers(person.name, context, photos[0]).catch((error) => showToast(`Enrolled. There are no faces to choose from. ${describeError(error)}`));
});
