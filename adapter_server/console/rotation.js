// The dialog that gives a key a new secret.

import * as api from "./api.js";
import { element, find, formatTime, setText } from "./dom.js";
import { attempt, unsure } from "./forms.js";
import { notify, refresh } from "./pages.js";

const ADMIN = "admin";
const dialog = find("#rotation-dialog");
const form = find("form", dialog);

// `onSecret` gets the reply, which has the new secret.
export function rotationButton(name, onSecret) {
  const label = name === ADMIN ? "Rotate the admin key" : `Rotate ${name}`;
  return element("button", { type: "button", ariaLabel: label, onclick: () => open(name, label, onSecret) }, name === ADMIN ? label : "Rotate");
}

function open(name, title, onSecret) {
  form.reset();
  setText(find("h2", dialog), title);
  setText(find(".refusal", dialog), "");
  form.onsubmit = (event) => {
    event.preventDefault();
    attempt(find(".primary", form), find(".refusal", form), async () => {
      const body = { overlap_seconds: Number(form.elements.overlap_seconds.value) };
      const reply = await api.call(`${api.adapterRoute(name, "keys")}/rotate`, { method: "POST", body }).catch(unsure);
      if (name === ADMIN) api.keepKey(reply.key);
      dialog.close();
      onSecret(reply);
      const more = name === ADMIN ? " Give the new one to the servers too, as the admin key of their next start." : "";
      notify(`The old secret of ${name} ends on ${formatTime(reply.old_secret_expires_at)}.${more}`, { stays: true });
      refresh();
    });
  };
  dialog.showModal();
}
