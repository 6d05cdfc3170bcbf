// Shows the page that the address names, and keeps it fresh.
//
// A page has `refresh(signal, name)`. Only the newest refresh may draw: starting one, or leaving the
// page, aborts the one before. So a slow reply never lands on another page or over a newer one.

import { attempt, find, pause, setText } from "./dom.js";
import { askForKey, caller } from "./session.js";

const REFRESH_MS = 1500;
const PATIENCE_MS = 20000;
const NOTICE_MS = 8000;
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
  const isClosed = id !== "playground" && caller?.role === "inference";
  let problem = isClosed ? caller.admin_refusal : "";
  if (isClosed && caller.name === "anonymous" && problem.includes("admin key;")) askForKey();
  try {
    if (caller && !isClosed) await pages[id].refresh(AbortSignal.any([own.signal, AbortSignal.timeout(PATIENCE_MS)]), name);
  } catch (error) {
    // The banner reports a server that does not answer.
    problem = error.status ? error.message : "";
  }
  if (own !== refreshing) return;
  refreshing = null;
  setText(find("#problem"), problem);
  for (const each of Object.keys(pages)) find(`#${each}-page`).hidden = each !== id || !caller || Boolean(problem);
}

export function notify(notice) {
  setText(find("#notice"), notice);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(setText, NOTICE_MS, find("#notice"), "");
}

// Runs a button's change, and reports what `work` returns or throws.
export const change = (button, work) =>
  attempt(button, find("#refusal"), async () => {
    notify("");
    try {
      notify((await work()) ?? "");
    } finally {
      await refresh();
    }
  });

function enter() {
  const [id, name] = current();
  for (const part of ["#refusal", "#problem"]) setText(find(part), "");
  for (const each of Object.keys(pages)) find(`#${each}-page`).hidden = each !== id || !caller;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${id}` ? "page" : null;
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
