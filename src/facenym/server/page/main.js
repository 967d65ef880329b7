// Signing in, and choosing the view.

import * as anonymize from "./anonymize.js";
import { callApi, session } from "./api.js";
import * as challenge from "./challenge.js";
import { createHandler, showError, showToast, readForm } from "./dom.js";
import * as editor from "./editor/editor.js";
import * as live from "./live.js";
import * as log from "./log.js";
import * as people from "./people.js";
import * as releases from "./releases.js";
import * as trace from "./trace.js";
import "./verify.js";

const [signInView, nav, signOut] = ["#sign-in", "nav", "#sign-out"].map((item) => document.querySelector(item));
const readFragment = () => new URLSearchParams(location.hash.slice(1));

function route() {
  const [links, planId] = [[...nav.querySelectorAll("a:not([hidden])")], readFragment().get("plan")];
  const current = !nav.hidden && (links.find((link) => link.hash === location.hash) ?? links[0]);
  const name = !current ? signInView.id : planId ? "editor" : current.hash.slice(1);
  for (const link of links) link.ariaCurrent = link === current ? "page" : null;
  for (const view of document.querySelectorAll("section")) view.hidden = view.id !== name;
  document.querySelector(`#${name} h1`).focus({ preventScroll: true });
  scrollTo(0, 0);
  for (const view of [anonymize, challenge, editor, live]) view.leave();
  ({ anonymize, editor, log, people, releases, trace })[name]?.enter(planId && encodeURIComponent(planId)).catch(showError);
}

async function signIn() {
  try {
    session.roles = (await callApi("GET", "me")).roles;
    for (const part of document.querySelectorAll("[data-role]")) part.hidden = !session.roles.includes(part.dataset.role);
    nav.hidden = signOut.hidden = false;
  } catch (error) {
    error.status === 401 ? showToast("The service does not know that key.") : showError(error);
  }
  route();
}

// The link of `facenym review` carries its key, which must not stay in the address bar.
function takeKeyFromLink() {
  const fragment = readFragment();
  if (!fragment.has("key")) return false;
  sessionStorage.apiKey = fragment.get("key");
  fragment.delete("key");
  history.replaceState(null, "", `#${fragment}`);
  return true;
}

signInView.querySelector("form").onsubmit = createHandler(signInView, ({ target }) => {
  sessionStorage.apiKey = readForm(target).key.replace(/[^\w-]/g, "");
  return signIn();
});
signOut.onclick = () => (sessionStorage.clear(), location.reload());
onhashchange = () => (takeKeyFromLink() ? signIn() : route());
takeKeyFromLink() || sessionStorage.apiKey ? signIn() : route();
