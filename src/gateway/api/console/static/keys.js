// Listing, creating and revoking keys.

import { json, request } from "./api.js";
import { $, badge, button, copies, counted, element, givenNumbers, offerModels, table, whole } from "./dom.js";

const form = $("#new-key");
const secret = $("#secret");
let caller = null;
let asked = 0;

const mayManage = () => caller.name !== null && caller.admin;
const date = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

function state(key) {
  if (key.revoked_at !== null) return badge("revoked", "bad");
  if (key.expires_at !== null && key.expires_at * 1000 <= Date.now()) return badge("expired", "warn");
  return badge("active", "good");
}

function limits(key) {
  const set = [
    key.requests_per_minute && `${counted(key.requests_per_minute, "request")} a minute`,
    key.tokens_per_minute && `${counted(key.tokens_per_minute, "token")} a minute`,
    key.concurrency && `${whole(key.concurrency)} at once`,
  ].filter(Boolean);
  return set.length ? set.map((limit) => element("div", {}, limit)) : "none";
}

const COLUMNS = [
  { title: "Name", cell: (key) => [element("b", { class: "name" }, key.name), element("small", {}, `${key.hint}…`)] },
  { title: "State", cell: (key) => [state(key), key.admin && badge("admin")] },
  { title: "Models", cell: (key) => key.models?.map((name) => element("div", { class: "name" }, name)) ?? "all" },
  { title: "Limits", cell: limits },
  { title: "Created", cell: (key) => date(key.created_at) },
  { title: "Expires", cell: (key) => (key.expires_at === null ? "never" : date(key.expires_at)) },
  {
    title: "",
    numeric: true,
    cell: ({ name, revoked_at }) =>
      revoked_at === null && button("Revoke", () => revoke(name), { class: "danger", "aria-label": `Revoke ${name}` }),
  },
];

export function update(status) {
  caller = status.caller;
  $("#keys-open").hidden = caller.name !== null;
  $("#keys-closed").hidden = caller.name === null || caller.admin;
  $("#keys-admin").hidden = !mayManage();
  offerModels(form.elements.models, status.models);
}

export function enter() {
  if (mayManage()) attempt(list);
}

async function attempt(action) {
  $("#keys-error").textContent = "";
  await action().catch((error) => ($("#keys-error").textContent = error.message));
}

async function list() {
  const mine = ++asked;
  const { data } = await json("admin/keys");
  data.sort((a, b) => (a.revoked_at !== null) - (b.revoked_at !== null) || b.created_at - a.created_at);
  if (mine === asked) table($("#key-table"), COLUMNS, data, "No stored keys yet.");
}

async function create() {
  const { name, admin, models, days } = form.elements;
  const chosen = [...models.selectedOptions].map((option) => option.value);
  const body = {
    name: name.value,
    admin: admin.checked,
    ...givenNumbers(form, "requests_per_minute", "tokens_per_minute", "concurrency"),
    ...(chosen.length && { models: chosen }),
    ...(days.value && { expires_at: Math.floor(Date.now() / 1000) + days.valueAsNumber * 86_400 }),
  };
  const made = await json("admin/keys", { body });
  form.reset();
  $("p", secret).replaceChildren("The key for ", element("b", {}, made.name), ". Copy it now: it is shown only once.");
  $("pre", secret).textContent = made.key;
  secret.hidden = false;
  $("button", secret).focus();
  await list();
}

function revoke(name) {
  const warning = name === caller.name ? "You are signed in with it." : "Its clients will be refused.";
  if (!confirm(`Revoke the key “${name}”? ${warning} This can't be undone.`)) return;
  attempt(async () => {
    await request(`admin/keys/${encodeURIComponent(name)}`, { method: "DELETE" });
    await list();
  });
}

copies($("button", secret), $("pre", secret));
form.addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(create);
});
addEventListener("hashchange", () => {
  secret.hidden = true;
  $("pre", secret).textContent = "";
});
