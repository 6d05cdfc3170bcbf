// The picture of which slots hold what.

import * as api from "./api.js";
import { element, find, formatCount, kindLabel, redraw, setText } from "./dom.js";
import { caller } from "./session.js";

const MAX_FREE_SHOWN = 64;

export async function refreshSlots(signal) {
  const reply = await api.request("slots", { signal });
  const { data: kinds } = await reply.json();
  const replica = reply.headers.get("X-Adapter-Replica");
  setText(find("#slots-title"), `Device slots${replica ? ` of replica ${replica}` : ""}`);
  redraw(find("#slots"), kinds, () => kinds.map(picture));
}

function picture({ kind, slots, held, loaded, max_loaded: maxLoaded, waiting }) {
  const taken = held.map(({ digest, versions, running }) =>
    element("li", { className: running ? "running" : "", title: running ? "running" : "idle" }, versions.join(", ") || digest.slice(0, 12)),
  );
  // A tenant does not learn which of the other slots are free.
  const free = Array.from({ length: caller.prefix ? 0 : Math.min(slots - held.length, MAX_FREE_SHOWN) }, () => element("li", { ariaHidden: true }));
  const facts = [
    slots ? `${held.length} of ${slots} slots` : kind === "prefix" ? "In the KV cache" : "In host memory",
    `${formatCount(loaded)} of ${formatCount(maxLoaded)} loaded`,
    ...(waiting ? [`${waiting} waiting`] : []),
  ];
  return element(
    "div",
    {},
    element("h3", {}, kindLabel(kind)),
    element("ol", { className: "slots", ariaLabel: `${kindLabel(kind)} slots` }, ...taken, ...free),
    element("p", { className: "quiet" }, facts.join(" · ")),
  );
}
