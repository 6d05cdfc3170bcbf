// The quotas of keys and of whole tenants, and the dialog that changes them.

import * as api from "./api.js";
import { element, find, formatCount, redraw, setText, tableRow } from "./dom.js";
import { attempt, unsure } from "./forms.js";
import { notify, refresh } from "./pages.js";

export const BOUNDS = { max_adapters: "adapters", max_bytes: "bytes", max_running: "running" };
const dialog = find("#quota-dialog");
const form = find("form", dialog);
// The key or the tenant's quota as the dialog showed it, or {} for a tenant that is yet to be named.
let edited = {};

export const boundsInWords = (bounds) =>
  Object.entries(BOUNDS).filter(([field]) => bounds[field] !== null).map(([field, unit]) => `${formatCount(bounds[field])} ${unit}`).join(", ");

export function quotaButton(bounds) {
  const whose = bounds.name ? `the key ${bounds.name}` : `the tenant ${bounds.prefix}`;
  return element("button", { type: "button", ariaLabel: `Change the quotas of ${whose}`, onclick: () => open(bounds, `The quotas of ${whose}`) }, "Quotas");
}

find("#new-quota").onclick = () => open({}, "A tenant's quotas");

function open(bounds, title) {
  edited = bounds;
  form.reset();
  setText(find("h2", dialog), title);
  setText(find(".refusal", dialog), "");
  setText(find(".quiet", dialog), bounds.prefix ? "An empty field means no bound." : "An empty field leaves that bound as it is.");
  form.elements.prefix.closest("label").hidden = form.elements.prefix.disabled = Boolean(bounds.prefix);
  for (const field of Object.keys(BOUNDS)) form.elements[field].value = bounds[field] ?? "";
  dialog.showModal();
}

// Only the fields that were changed are sent, so that somebody else's change of another one stands.
form.onsubmit = (event) => {
  event.preventDefault();
  attempt(find(".primary", form), find(".refusal", form), async () => {
    const typed = Object.keys(BOUNDS).map((field) => [field, form.elements[field].value ? form.elements[field].valueAsNumber : null]);
    const changed = Object.fromEntries(typed.filter(([field, bound]) => bound !== (edited[field] ?? null)));
    const prefix = edited.prefix ?? form.elements.prefix.value.trim();
    const [route, body] = edited.name ? [api.adapterRoute(edited.name, "keys"), changed] : ["quotas", { prefix, ...changed }];
    const now = await api.call(route, { method: "PATCH", body }).catch(unsure);
    dialog.close();
    notify(`${edited.name ?? prefix} may have ${boundsInWords(now) || "any amount"}.`);
    refresh();
  });
};

export async function refreshQuotas(signal) {
  const { data } = await api.call("quotas", { signal });
  redraw(find("#quotas"), data, (quotas) => quotas.map((quota) => tableRow(quota.prefix, boundsInWords(quota), quotaButton(quota))));
}
