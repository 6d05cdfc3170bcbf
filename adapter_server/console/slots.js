// The picture of which slots hold what.

import * as api from "./api.js";
import { element, find, formatCount, kindLabel, setText } from "./dom.js";

const MAX_FREE_SHOWN = 64;
let drawn;

// Returns the base model's name.
export async function refreshSlots() {
  const reply = await api.request("slots");
  const { base_model: baseModel, data: kinds } = await reply.json();
  const replica = reply.headers.get("X-Adapter-Replica");
  setText(find("#slots-title"), `Device slots${replica ? ` of replica ${replica}` : ""}`);
  if (drawn !== (drawn = JSON.stringify(kinds))) {
    const legend = element("p", { className: "quiet" }, "A filled slot has running requests.");
    find("#slots").replaceChildren(...kinds.map(picture), legend);
  }
  return baseModel;
}

function picture({ kind, slots, held, loaded, max_loaded: maxLoaded, waiting }) {
  const taken = held.map(({ digest, versions, running }) =>
    element("li", { className: running ? "running" : "", title: running ? "running" : "idle" }, versions.join(", ") || digest.slice(0, 12)),
  );
  const free = Array.from({ length: Math.min(slots - held.length, MAX_FREE_SHOWN) }, () => element("li", { ariaHidden: true }));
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
