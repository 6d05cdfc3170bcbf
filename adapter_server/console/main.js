// Puts the console together.

import "./add.js";
import * as adapter from "./details.js";
import { find, setText } from "./dom.js";
import * as keys from "./keys.js";
import { refresh, showPages } from "./pages.js";
import * as playground from "./playground.js";
import { caller, keepInTouch } from "./session.js";
import { refreshSlots } from "./slots.js";
import { refreshTable } from "./table.js";
import * as usage from "./usage.js";

const ENGINE_STATES = {
  paused: "The engine is paused, so requests wait. It goes on at POST /resume, or by itself after --max-pause-seconds.",
  asleep: "The engine is asleep, so requests wait until POST /wake_up.",
};

for (const button of document.querySelectorAll("[data-closes]")) {
  button.onclick = () => button.closest("dialog").close();
}
const adapters = { refresh: (signal) => Promise.all([refreshSlots(signal), refreshTable(signal)]) };
showPages({ adapters, adapter, playground, keys, usage });
keepInTouch(() => {
  setText(find("#engine"), ENGINE_STATES[caller?.engine] ?? "");
  document.body.dataset.role = caller?.role ?? "";
  setText(find("#base-model"), [caller?.base_model, caller?.prefix && `${caller.name} (${caller.prefix})`].filter(Boolean).join(" · "));
  refresh();
});
