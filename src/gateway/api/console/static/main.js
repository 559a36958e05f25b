// Signing in, the pages, and the status that they all follow.

import { forgetKey, poll, request, storedKey, storeKey } from "./api.js";
import * as connect from "./connect.js";
import { $, badge } from "./dom.js";
import * as keys from "./keys.js";
import * as metrics from "./metrics.js";
import * as models from "./models.js";
import * as playground from "./playground.js";
import * as usage from "./usage.js";

// Each may have update(status), for when that changes, and enter(), for when it is opened.
const VIEWS = { playground, models, metrics, usage, keys, connect };
const signIn = $("#sign-in");
let lastStatus = null;

function route() {
  const name = Object.hasOwn(VIEWS, location.hash.slice(1)) ? location.hash.slice(1) : "playground";
  document.body.dataset.view = name;
  for (const part of document.querySelectorAll("[data-views]")) {
    part.hidden = !part.dataset.views.split(" ").includes(name);
  }
  for (const link of $("nav").children) link.setAttribute("aria-current", link.hash === `#${name}` ? "page" : "false");
  VIEWS[name].enter?.();
}

async function refresh() {
  const text = await (await request("status")).text();
  $("#trouble").textContent = "";
  if (text === lastStatus) return;
  const status = JSON.parse(text);
  const { name, admin } = status.caller;
  $("#version").textContent = status.version;
  $("#caller").replaceChildren(name ?? "No key needed", " ", name !== null && admin ? badge("admin") : "");
  $("#sign-out").hidden = name === null;
  for (const view of Object.values(VIEWS)) view.update?.(status);
  if (lastStatus === null) {
    $("main").hidden = $("nav").hidden = false;
    addEventListener("hashchange", route);
    route();
  }
  lastStatus = text;
}

function troubled(error) {
  if (error.status !== 401) {
    $("#trouble").textContent = `${error.message} The console keeps trying.`;
    return true;
  }
  $("#trouble").textContent = "";
  $(".error", signIn).textContent = storedKey() ? error.message : "";
  forgetKey();
  $("main").hidden = $("nav").hidden = $(".who").hidden = true;
  signIn.hidden = false;
  signIn.elements.key.focus();
  return false;
}

// A change of key loads the page anew, so that nothing of one key's is left for the next.
signIn.addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = signIn.elements.key.value.trim();
  try {
    await request("status", { key });
  } catch (error) {
    if (![429, 503].includes(error.status)) {
      $(".error", signIn).textContent = error.status === 401 ? "That key is wrong, expired or revoked." : error.message;
      return;
    }
  }
  storeKey(key);
  location.reload();
});

$("#sign-out").addEventListener("click", () => {
  forgetKey();
  location.reload();
});

poll(2, refresh, troubled);
