// Scoped keys. A new secret stays on the page only while it is the last thing that was done there.

import * as api from "./api.js";
import { dangerous } from "./buttons.js";
import { copy, element, find, formatTime, redraw, setText, tableRow } from "./dom.js";
import { complaintAbout, resetterOf } from "./forms.js";
import { refreshKeyHistory } from "./history.js";
import { change } from "./pages.js";
import { BOUNDS, boundsInWords, quotaButton, refreshQuotas } from "./quotas.js";
import { rotationButton } from "./rotation.js";

const form = find("#new-key");
const secret = find("#secret");
// The key whose secret is on show, or null.
let created = null;

export const leave = () => showSecret(null);
form.oninput = find("#hide-secret").onclick = leave;
find("#copy-secret").onclick = async () => setText(find(".copied", secret), (await copy(created.key, find("code", secret))) ? "Copied" : "Press Ctrl+C");
find("#admin-key").append(rotationButton("admin", showSecret));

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
  if (created?.created_at && created === asked && !data.some(isInUse)) showSecret(null);
  // A use must not draw the row again, since that would take back a button's question.
  const steady = data.map(({ last_used_at, old_secret_used_at, ...key }) => ({ ...key, state: stateOf(key) }));
  redraw(find("#keys"), steady, (keys) => keys.map(row));
  data.forEach((key, at) => setText(find(".used", find("#keys").rows[at]), lastUse(key)));
  await refreshQuotas(signal);
  await refreshKeyHistory(signal);
}

function lastUse({ last_used_at: usedAt, old_secret_expires_at: oldUntil, old_secret_used_at: oldUsedAt }) {
  const when = (seconds) => (seconds ? formatTime(seconds) : "never");
  return when(usedAt) + (oldUntil ? `; the old secret, which ends on ${formatTime(oldUntil)}: ${when(oldUsedAt)}` : "");
}

function stateOf({ revoked_at: revokedAt, expires_at: expiresAt }) {
  if (revokedAt) return "revoked";
  if (!expiresAt) return "in use";
  return 1000 * expiresAt < Date.now() ? "expired" : `expires ${formatTime(expiresAt)}`;
}

function row(key) {
  const revoke = async () => `Revoked ${(await api.call(api.adapterRoute(key.name, "keys"), { method: "DELETE" })).name}.`;
  const rotating = (reply) => showSecret({ ...reply, created_at: key.created_at });
  const buttons = key.revoked_at ? [] : [...(key.prefix ? [quotaButton(key)] : []), rotationButton(key.name, rotating), dangerous("Revoke", `Confirm: revoke ${key.name}`, revoke)];
  const used = element("span", { className: "used" });
  return tableRow(key.name, key.prefix, key.role, boundsInWords(key), key.state, used, element("div", { className: "bar end" }, ...buttons));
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
