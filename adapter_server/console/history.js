// Who changed an adapter, and how.

import * as api from "./api.js";
import { find, formatTime, redraw, setText, tableRow } from "./dom.js";

const SHOWN = 30;

export async function refreshHistory(signal, name) {
  const page = await api.call(`events?${new URLSearchParams({ name, order: "desc", limit: SHOWN })}`, { signal });
  redraw(find("#history"), page.data, (events) =>
    events.map(({ time, actor, action, before, after }) => tableRow(formatTime(time), actor, action, difference(before ?? {}, after ?? {}))),
  );
  setText(find("#older"), page.has_more ? "`adapter-server events` lists the older ones." : "");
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
