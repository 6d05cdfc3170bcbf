// Sends feedback on the answer in a playground's column.

import * as api from "./api.js";
import { find, isUsable, setText, setUsable } from "./dom.js";
import { inWords } from "./forms.js";

const offered = new WeakMap();

// `id` is the reply's, or null while the column has no answer to rate.
export function offerRating(column, id) {
  const [buttons, status] = [column.querySelectorAll(".rating button"), find(".rated", column)];
  const open = (isOpen) => buttons.forEach((button) => setUsable(button, isOpen));
  offered.set(column, id);
  open(Boolean(id));
  setText(status, "");
  for (const button of buttons) {
    button.onclick = async () => {
      if (!isUsable(button)) return;
      open(false);
      const sent = await api.call("feedback", { method: "POST", body: { id, score: Number(button.value) } }).catch((error) => ({ error }));
      if (offered.get(column) !== id) return;
      setText(status, sent.error ? inWords(sent.error) : `A score of ${sent.score} counts for ${sent.model}.`);
      open(Boolean(sent.error));
    };
  }
}
