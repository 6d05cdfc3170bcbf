// Scoped keys. A new secret stays on the page only while it is the last thing that was done there.

import * as api from "./api.js";
import { dangerous } from "./buttons.js";
import { copy, find, formatCount, formatTime, redraw, setText, tableRow } from "./dom.js";
import { complaintAbout, resetterOf } from "./forms.js";
import { refreshKeyHistory } from "./history.js";
import { change } from "./pages.js";

const form = find("#new-key");
const secret = find("#secret");
const BOUNDS = { max_adapters: "adapters", max_bytes: "bytes", max_running: "running" };
// The key whose secret is on show, or null.
let created = null;

export const leave = () => showSecret(null);
form.oninput = find("#hide-secret").onclick = leave;
find("#copy-secret").onclick = async () => setText(find(".copied", secret), (await copy(created.key, find("code", secret))) ? "Copied" : "Press Ctrl+C");

function showSecret(key) {
  created = key;
  if (!key && secret.contains(document.activeElement)) form.elements.name.focus();
  setText(find("#secret-title"), key ? `The secret of the key ${key.name}` : "");
  setText(find("code", secret), key?.key ?? "");
  setText(find(".copied", secret), "");
  secret.hidden = !key;
  if (key) find("#copy-secret").focus();
}

export async function refresh(signal) {
  const asked = created;
  const { data } = await api.call("keys", { signal });
  const isInUse = (key) => key.name === created.name && key.created_at === created.created_at && !key.revoked_at;
  if (created && created === asked && !data.some(isInUse)) showSecret(null);
  redraw(find("#keys"), data.map((key) => ({ ...key, state: stateOf(key) })), (keys) => keys.map(row));
  await refreshKeyHistory(signal);
}

function stateOf({ revoked_at: revokedAt, expires_at: expiresAt }) {
  if (revokedAt) return "revoked";
  if (!expiresAt) return "in use";
  return 1000 * expiresAt < Date.now() ? "expired" : `expires ${formatTime(expiresAt)}`;
}

function row(key) {
  const quotas = Object.entries(BOUNDS).filter(([field]) => key[field] !== null);
  const revoke = async () => `Revoked ${(await api.call(api.adapterRoute(key.name, "keys"), { method: "DELETE" })).name}.`;
  const shown = quotas.map(([field, unit]) => `${formatCount(key[field])} ${unit}`).join(", ");
  return tableRow(key.name, key.prefix, key.role, shown, key.state, key.revoked_at ? "" : dangerous("Revoke", `Confirm: revoke ${key.name}`, revoke));
}

form.onsubmit = (event) => {
  event.preventDefault();
  change(find(".primary", form), async () => {
    const fields = form.elements;
    const reset = resetterOf(form);
    const body = { name: fields.name.value.trim(), prefix: fields.prefix.value.trim(), role: fields.role.value };
    for (const field of Object.keys(BOUNDS)) if (fields[field].value) body[field] = fields[field].valueAsNumber;
    if (fields.expires_at.value) body.expires_at = new Date(fields.expires_at.value).toISOString();
    const besideName = (error) => Promise.reject(error.status === 409 ? complaintAbout(fields.name, error.message) : error);
    const key = await api.call("keys", { method: "POST", body }).catch(besideName);
    reset();
    showSecret(key);
    return `Created ${key.name}.`;
  });
};
