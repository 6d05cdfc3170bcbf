// Who is at the console, and whether the server answers. This is asked on every page, all the time.

import * as api from "./api.js";
import { areAllBusy } from "./connections.js";
import { find, pause, setText } from "./dom.js";
import { attempt } from "./forms.js";

const BEAT_MS = 1500;
const PATIENCE_MS = 4000;
const ALL_BUSY = "Answers take up all of the browser's connections to this server, so this page waits until one ends.";
const dialog = find("#key-dialog");
let hasAsked = false;

// The reply of `/v1/caller`, or null while the server refuses the key.
export let caller = null;

export function askForKey() {
  if (!hasAsked) dialog.showModal();
  hasAsked = true;
}

// `onCaller` runs whenever `caller` has changed.
export async function keepInTouch(onCaller) {
  async function beat() {
    const before = JSON.stringify(caller);
    let trouble = "";
    try {
      caller = await api.call("caller", { signal: AbortSignal.timeout(PATIENCE_MS) });
    } catch (error) {
      trouble = error.status ? error.message : api.NO_ANSWER;
      if (error.name === "TimeoutError" && (await areAllBusy())) trouble = ALL_BUSY;
      if (error.status === 401) {
        caller = null;
        trouble = trouble.startsWith("this key") ? trouble : "This server needs a key; press Key.";
        askForKey();
      }
    }
    setText(find("#trouble"), trouble);
    document.body.classList.toggle("stale", Boolean(trouble));
    if (before !== JSON.stringify(caller)) onCaller();
  }

  dialog.onclose = () => find("form", dialog).reset();
  find("#change-key").onclick = () => dialog.showModal();
  find("form", dialog).onsubmit = (event) => {
    event.preventDefault();
    attempt(find(".primary", dialog), find(".refusal", dialog), async () => {
      // What is typed next replaces a key that is wrong.
      event.target.key.select();
      await api.useKey(event.target.key.value.trim());
      // Nothing that the last key saw stays on the page.
      location.reload();
    });
  };
  for (;;) {
    if (!document.hidden) await beat();
    await pause(BEAT_MS);
  }
}
