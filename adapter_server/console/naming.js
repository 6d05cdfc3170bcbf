// The forms that set an alias or a label.

import { find, setText } from "./dom.js";
import { complaintAbout, resetterOf } from "./forms.js";
import { change } from "./pages.js";
import { send, shown } from "./shown.js";

const [aliasForm, labelForm] = [find("#set-alias"), find("#set-label")];

// `request` gives the route's ending, the body, and the notice.
function handle(form, request) {
  form.onsubmit = (event) => {
    event.preventDefault();
    change(find("button", form), async () => {
      const number = form.version.valueAsNumber;
      if (!shown.versions.some(({ version }) => version === number)) throw complaintAbout(form.version, `${shown.name} has no version ${number}`);
      const [ending, body, notice] = request(number);
      await send("PATCH", ending, body, { onDone: resetterOf(form) });
      return notice;
    });
  };
}

handle(aliasForm, (number) => {
  const alias = aliasForm.elements.aliases.value.trim();
  return ["", { aliases: { [alias]: number } }, `${shown.name}@${alias} is now version ${number}.`];
});
handle(labelForm, (number) => {
  const key = labelForm.elements.labels.value.trim();
  return [`@${number}`, { labels: { [key]: labelForm.text.value } }, `Version ${number} has the label ${key}.`];
});

// Requests follow an alias that is moved, so the button says so.
export function nameAliasButton() {
  const exists = Object.hasOwn(shown?.aliases ?? {}, aliasForm.elements.aliases.value.trim());
  setText(find("button", aliasForm), exists ? "Move alias" : "Set alias");
}

aliasForm.oninput = nameAliasButton;
aliasForm.onreset = () => setText(find("button", aliasForm), "Set alias");
