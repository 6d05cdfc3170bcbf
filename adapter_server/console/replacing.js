// Says in the form that adds an adapter what an add would do to one that exists.
//
// A press agrees only to what the form said when the press began, and had said for long enough to
// be read.

import * as api from "./api.js";
import { find, setText, setUsable, shares } from "./dom.js";

const TYPING_MS = 150;
const READING_MS = 600;
const form = find("#add-dialog form");
const submit = find(".primary", form);
// The adapter that the form speaks of, or null.
let announced = null;
// What it spoke of as the pointer last went down, and as the last press began.
let atPointerDown = null;
let atPress = null;
let typing;
let reading;

form.adapter.oninput = () => {
  announce(null);
  lookUpSoon();
};
form.stage.onchange = () => show();
// Whoever works on in the form has had the warning before their eyes.
form.addEventListener("input", ({ target }) => target !== form.adapter && hasRead());
form.addEventListener("pointerdown", () => (atPointerDown = announced));
// Enter clicks the button too, with no `detail`.
submit.onclick = ({ detail }) => {
  atPress = detail ? atPointerDown : announced;
};

const read = (route, signal) => api.call(route, { signal }).catch((error) => ([400, 404].includes(error.status) ? null : Promise.reject(error)));

// A hidden name keeps its versions, and an add brings it back. None of them is live.
export async function existing(name, signal) {
  const served = await read(api.adapterRoute(name), signal);
  if (served) return served.etag ? served : null;
  const page = await read(`adapters?${new URLSearchParams({ hidden: true, search: name, limit: 1000 })}`, signal);
  const hidden = page?.data.find((each) => each.name === name);
  return hidden ? { ...hidden, version: null } : null;
}

export function lookUpSoon() {
  clearTimeout(typing);
  typing = setTimeout(async () => {
    const name = form.adapter.value.trim();
    const present = await existing(name).catch(() => null);
    if (name === form.adapter.value.trim() && !find("fieldset", form).disabled) announce(present);
  }, TYPING_MS);
}

// Gives the adapter that the press agrees to change, or null for a new name. It throws if the form
// has said something else.
export async function confirmed(name, signal) {
  const seen = atPress;
  const present = await existing(name, signal);
  if (present?.etag === seen?.etag) return present;
  announce(present);
  const news = !present ? "has been removed" : seen ? `has changed: ${difference(seen, present)}` : "exists already";
  throw new Error(`Nothing was sent, since ${name} ${news}. Press ${submit.textContent} if you still want to.`);
}

function difference(before, after) {
  const numbers = ({ versions }) => versions.map(({ version }) => version).join(", ");
  const changes = [
    before.version !== after.version && `version ${after.version} is now current`,
    shares(before.traffic) !== shares(after.traffic) && (shares(after.traffic) ? `its traffic is now split between the versions ${shares(after.traffic)}` : "its split has ended"),
    numbers(before) !== numbers(after) && `it now has the versions ${numbers(after)}`,
  ];
  return changes.filter(Boolean).join(", and ") || "its aliases, labels or settings are new";
}

export function announce(present) {
  const isNews = present && present.etag !== announced?.etag;
  announced = present;
  show();
  if (!present) hasRead();
  if (!isNews) return;
  clearTimeout(reading);
  reading = setTimeout(hasRead, READING_MS);
  setUsable(submit, false);
}

function hasRead() {
  if (reading && !find("fieldset", form).disabled) setUsable(submit, true);
  clearTimeout(reading);
  reading = null;
}

export const isBeingRead = () => Boolean(reading);

function show() {
  const replaces = announced?.version && !form.stage.checked;
  setText(find("#replaces"), announced ? `${announced.name} exists. ${replaces ? effectOn(announced) : "This adds a version to it."}` : "");
  setText(submit, replaces ? "Replace" : "Add");
}

function effectOn({ version, traffic, rollout, pooling }) {
  const what = rollout?.state === "running" ? "rollout" : "split";
  const ends = shares(traffic) && `, and ends its ${what} between the versions ${shares(traffic)}`;
  const caution = pooling ? " The new vectors will not fit an index of the old ones, so stage it and build a new index first." : "";
  return `This replaces its version ${version} for all requests${ends}.${caution}`;
}
