// The picture of which slots hold what.

import * as api from "./api.js";
import { element, find, formatCount, kindLabel } from "./dom.js";

const MAX_FREE_SHOWN = 64;
let drawn;

// Returns the base model's name.
export async function refreshSlots() {
  const { base_model: baseModel, data: kinds } = await api.call("slots");
  if (drawn !== (drawn = JSON.stringify(kinds))) {
    const legend = element("p", { className: "quiet" }, "A filled slot has running requests.");
    find("#slots").replaceChildren(...kinds.map(picture), legend);
  }
  return baseModel;
}

function picture({ kind, slots, held, loaded, max_loaded: maxLoaded, waiting }) {
  const taken = held.map(({ digest, versions, running }) =>
    element("li", { className: running ? "running" : "", title: digest }, versions.join(", ") || "removed"),
  );
  const free = Array.from({ length: Math.min(slots - held.length, MAX_FREE_SHOWN) }, () => element("li", { ariaHidden: true }));
  const facts = [
    slots ? `${held.length} of ${slots} slots` : "In the KV cache",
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
