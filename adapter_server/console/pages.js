// Shows the page that the address names, and keeps it fresh.
//
// A page has `refresh(signal, name)`. Only the newest refresh may draw: starting one, or leaving the
// page, aborts the one before. So a slow reply never lands on another page or over a newer one.

import * as api from "./api.js";
import { find, focusOn, pause, setText } from "./dom.js";
import { attempt, unsure } from "./forms.js";
import { askForKey, caller } from "./session.js";

const REFRESH_MS = 1500;
const SLOW_MS = 5000;
const PATIENCE_MS = 20000;
const NOTICE_MS = 8000;
const FORBIDDEN = [401, 403, 404];
// When each page was last refreshed.
const drawnAt = new Map();
let pages;
let refreshing;
let noticeTimer;

function current() {
  const [id, ...rest] = location.hash.slice(1).split("/");
  const name = new URLSearchParams(`name=${rest.join("/")}`).get("name");
  return Object.hasOwn(pages, id) ? [id, name] : ["adapters", ""];
}

export const adapterLink = (name) => `#adapter/${encodeURIComponent(name).replaceAll("%2F", "/")}`;

export async function refresh() {
  const [id, name] = current();
  refreshing?.abort();
  const own = (refreshing = new AbortController());
  const slow = setTimeout(() => own === refreshing && markStale(id, "the server is slow to answer"), SLOW_MS);
  const failure = await draw(id, name, AbortSignal.any([own.signal, AbortSignal.timeout(PATIENCE_MS)])).catch((error) => error);
  clearTimeout(slow);
  if (own !== refreshing) return;
  refreshing = null;
  const isClosed = FORBIDDEN.includes(failure?.status);
  if (failure && !isClosed) markStale(id, failure.name === "TimeoutError" ? api.NO_ANSWER : failure.message);
  else markFresh(id, failure?.message ?? "");
  show(isClosed ? null : id);
}

async function draw(id, name, signal) {
  if (id !== "playground" && caller?.role === "inference") {
    if (caller.name === "anonymous" && caller.admin_refusal.includes("admin key;")) askForKey();
    throw Object.assign(new Error(caller.admin_refusal), { status: 403 });
  }
  if (caller) await pages[id].refresh(signal, name);
}

function markStale(id, cause) {
  const age = drawnAt.has(id) ? ` It is from ${drawnAt.get(id).toLocaleTimeString()}.` : "";
  find(`#${id}-page`).classList.add("stale");
  setText(find("#problem"), `This page could not be refreshed: ${cause}.${age}`);
}

function markFresh(id, problem) {
  drawnAt.set(id, new Date());
  find(`#${id}-page`).classList.remove("stale");
  setText(find("#problem"), problem);
}

// The focus follows, if it was on a page that goes.
function show(id) {
  const left = document.activeElement.closest("section");
  for (const each of Object.keys(pages)) find(`#${each}-page`).hidden = each !== id || !caller;
  if (left?.hidden) focusOn(find("main > section:not([hidden])") ?? find("main"));
}

// A notice that `stays` waits for the next one.
export function notify(notice, { stays = false } = {}) {
  setText(find("#notice"), notice);
  clearTimeout(noticeTimer);
  if (!stays) noticeTimer = setTimeout(setText, NOTICE_MS, find("#notice"), "");
}

// Runs a button's change, and reports what `work` returns or throws.
export const change = (button, work) =>
  attempt(button, find("#refusal"), async () => {
    notify("");
    try {
      notify((await work().catch(unsure)) ?? "");
    } finally {
      refresh();
    }
  });

// For a button that changes nothing.
export const fetching = (button, work) => attempt(button, find("#refusal"), work);

function enter() {
  const [id, name] = current();
  for (const part of ["#refusal", "#problem"]) setText(find(part), "");
  show(id);
  find("main").scrollTop = 0;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${id}` ? "page" : null;
  for (const page of Object.values(pages)) page.leave?.();
  pages[id].enter?.(name);
  refresh();
}

export async function showPages(byId) {
  pages = byId;
  addEventListener("hashchange", enter);
  enter();
  for (;;) {
    await pause(REFRESH_MS);
    if (!document.hidden && !refreshing) refresh();
  }
}
