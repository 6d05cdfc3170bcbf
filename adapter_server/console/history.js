// Who changed an adapter or the keys, and how.

import * as api from "./api.js";
import { element, find, formatTime, redraw, setText, tableRow } from "./dom.js";

const SHOWN = 30;
const DEEDS = {
  create_key: "created",
  revoke_key: "revoked",
  rotate_key: "rotated",
  update_key: "changed",
  set_quota: "changed the quotas of",
  purge: "purged a tenant",
  begin_restore: "began a restore that did not end",
  restore: "restored a backup",
};

const newest = (query, signal) => api.call(`events?${new URLSearchParams({ ...query, order: "desc", limit: SHOWN })}`, { signal });

export async function refreshKeyHistory(signal) {
  const { data } = await newest({ of: "keys" }, signal);
  redraw(find("#key-history"), data, (events) =>
    events.map(({ time, actor, action, name }) => element("p", {}, `${formatTime(time)}: ${actor} ${DEEDS[action] ?? action} ${name}`)),
  );
}

// Gives whether the name has any.
export async function refreshHistory(signal, name) {
  const page = await newest({ name, of: "adapters" }, signal);
  redraw(find("#history"), page.data, (events) =>
    events.map(({ time, actor, action, before, after }) => tableRow(formatTime(time), actor, action, difference(before ?? {}, after ?? {}))),
  );
  setText(find("#older"), page.has_more ? "`adapter-server events` lists the older ones." : "");
  return page.data.length > 0;
}

function difference(before, after) {
  const shown = (state, field) => (field === "versions" ? Object.keys(state[field] ?? {}).join(", ") : inWords(state[field])) || "none";
  return Object.keys({ ...before, ...after })
    .filter((field) => shown(before, field) !== shown(after, field))
    .map((field) => `${field.replace("_", " ")}: ${shown(before, field)} → ${shown(after, field)}`)
    .join("; ");
}

function inWords(value) {
  if (!value || typeof value !== "object") return String(value || "");
  const parts = Object.entries(value).map(([key, inner]) => (typeof inner === "object" ? inWords(inner) && `${inWords(inner)} on ${key}` : `${key}=${inner}`));
  return parts.filter(Boolean).join(", ");
}
