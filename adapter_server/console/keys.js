// Scoped keys. A new secret stays on the page only until it is left.

import * as api from "./api.js";
import { confirming, element, find, formatCount, formatTime, redraw, setText, tableRow } from "./dom.js";
import { change } from "./pages.js";

const form = find("#new-key");
const BOUNDS = { max_adapters: "adapters", max_bytes: "bytes", max_running: "running" };

addEventListener("hashchange", () => showSecret(""));

function showSecret(secret) {
  setText(find("#secret code"), secret);
  find("#secret").hidden = !secret;
}

export async function refresh(signal) {
  const { data } = await api.call("keys", { signal });
  redraw(find("#keys"), data.map((key) => ({ ...key, state: stateOf(key) })), (keys) => keys.map(row));
}

function stateOf({ revoked_at: revokedAt, expires_at: expiresAt }) {
  if (revokedAt) return "revoked";
  if (!expiresAt) return "in use";
  return 1000 * expiresAt < Date.now() ? "expired" : `expires ${formatTime(expiresAt)}`;
}

function row(key) {
  const quotas = Object.entries(BOUNDS).filter(([field]) => key[field] !== null);
  const revoke = element("button", { type: "button", className: "danger" }, "Revoke");
  confirming(revoke, `Confirm: revoke ${key.name}`, () =>
    change(revoke, async () => `Revoked ${(await api.call(api.adapterRoute(key.name, "keys"), { method: "DELETE" })).name}.`),
  );
  const shown = quotas.map(([field, unit]) => `${formatCount(key[field])} ${unit}`).join(", ");
  return tableRow(key.name, key.prefix, key.role, shown, key.state, key.revoked_at ? "" : revoke);
}

form.onsubmit = (event) => {
  event.preventDefault();
  change(find(".primary", form), async () => {
    const fields = form.elements;
    const body = { name: fields.name.value.trim(), prefix: fields.prefix.value.trim(), role: fields.role.value };
    for (const field of Object.keys(BOUNDS)) if (fields[field].value) body[field] = fields[field].valueAsNumber;
    if (fields.expires_at.value) body.expires_at = new Date(fields.expires_at.value).toISOString();
    const { name, key } = await api.call("keys", { method: "POST", body });
    form.reset();
    showSecret(key);
    return `Created ${name}.`;
  });
};
