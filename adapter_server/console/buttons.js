// Buttons that make a change. `work` gives the notice that reports it.

import { confirming, element } from "./dom.js";
import { change } from "./pages.js";

export function button(text, work, properties = {}) {
  const made = element("button", { type: "button", ...properties }, text);
  made.onclick = () => change(made, work);
  return made;
}

// Its `question` names what it will do, and tells it from other buttons with the same text.
export function dangerous(text, question, work) {
  const made = element("button", { type: "button", className: "danger" }, text);
  made.dataset.name = question;
  return confirming(made, question, () => change(made, work));
}
