// The state of an adapter that its page shows, and the controls that were drawn for it.
//
// A change goes with the ETag of that state, so it applies only to what the user has seen. The page
// follows other people's changes, unless the user has typed something, or unless that would move a
// control from under the pointer. It then keeps the old state, and offers the new one.

import * as api from "./api.js";
import { CONTROLS, find, focusOn, nameOf, replaceKeepingFocus, setText, successorOf } from "./dom.js";
import { refresh } from "./pages.js";

// A click that comes sooner was meant for what was there before.
const SETTLE_MS = 500;
const [details, controls, offer] = ["#details", "#controls", "#changed"].map((id) => find(id));
let drawnFor = "";
let isAskedFor = false;
let drawControls;
let settling;
// The pointer's last event.
let pointer = null;

for (const type of ["pointermove", "pointerdown", "pointerup"]) addEventListener(type, (event) => (pointer = event));
document.documentElement.addEventListener("pointerleave", () => (pointer = null));

export let shown = null;

export function showWith(draw) {
  drawControls = draw;
}

export function forget() {
  [shown, drawnFor, offer.hidden] = [null, "", true];
  controls.replaceChildren();
  for (const form of details.querySelectorAll("form")) form.reset();
}

const typedFields = () => [...details.querySelectorAll("input")].filter(({ value, defaultValue, validity }) => value !== defaultValue || validity.badInput);

// `adapter` is null once the name is gone.
export function follow(adapter) {
  const state = JSON.stringify(adapter && [adapter.etag, adapter.digest, adapter.warnings, adapter.error, adapter.versions.map((each) => [each.warnings, each.error])]);
  if (state !== drawnFor && (!shown || isAskedFor ? replace(adapter) : !typedFields().length && replaceInPlace(adapter))) {
    if (shown) settle();
    [shown, drawnFor] = [adapter, state];
  }
  isAskedFor = false;
  const isBehind = shown?.etag !== adapter?.etag;
  if (!isBehind && offer.contains(document.activeElement)) focusOn(find("#details-title"));
  offer.hidden = !isBehind;
  setText(find("p", offer), isBehind ? `${shown.name} has ${adapter ? "changed" : "been removed"}. The controls still show it as it was.` : "");
}

// Shares make sense only together, so all of them are kept if one was typed.
function replace(adapter) {
  const kept = typedFields().some((field) => controls.contains(field)) ? [...controls.querySelectorAll("input")] : [];
  replaceKeepingFocus(controls, adapter ? drawControls(adapter) : []);
  for (const old of kept) Object.assign(successorOf(old, controls) ?? {}, { value: old.value });
  return true;
}

// A browser updates `:hover` only when the pointer moves.
function isUnderPointer(control) {
  const { left, right, top, bottom } = control.getBoundingClientRect();
  return pointer && left < pointer.clientX && pointer.clientX < right && top < pointer.clientY && pointer.clientY < bottom;
}

function replaceInPlace(adapter) {
  const pointed = [...details.querySelectorAll("button, input")].find(isUnderPointer);
  if (pointed && (pointer.buttons || !adapter)) return false;
  const placeOf = (control) => JSON.stringify(control?.getBoundingClientRect());
  const [place, old, focused] = [placeOf(pointed), [...controls.children], document.activeElement];
  const made = adapter ? drawControls(adapter) : [];
  // Cards that need less room keep what they had, so that fewer changes have to wait.
  if (pointed) made.find(({ id }) => id === "versions").style.minHeight = `${find("#versions").getBoundingClientRect().height}px`;
  // The old controls stay in the page for the trial, and so keep the focus and the pointer.
  for (const part of old) part.hidden = true;
  controls.prepend(...made);
  const successor = pointed && controls.contains(pointed) ? [...controls.querySelectorAll(CONTROLS)].find((each) => nameOf(each) === nameOf(pointed)) : pointed;
  if (placeOf(successor) !== place) {
    for (const part of made) part.remove();
    for (const part of old) part.hidden = false;
    return false;
  }
  replaceKeepingFocus(controls, made, focused);
  return true;
}

function settle() {
  controls.classList.add("settling");
  clearTimeout(settling);
  settling = setTimeout(() => controls.classList.remove("settling"), SETTLE_MS);
}

find("button", offer).onclick = () => {
  isAskedFor = true;
  refresh();
};

// After a change of the user's, made or refused, the page shows the adapter as it is now.
export async function send(method, ending, body, { kind = "adapters", etag = shown.etag, onDone } = {}) {
  const { name } = shown;
  try {
    const reply = await api.call(api.adapterRoute(name, kind) + ending, { method, body, etag });
    onDone?.();
    if (shown?.name === name && reply.versions) {
      isAskedFor = true;
      follow(reply);
    }
    return reply;
  } finally {
    isAskedFor = true;
  }
}
