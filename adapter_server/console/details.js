// One adapter: its versions, rolling back and removing.

import * as api from "./api.js";
import { attempt, element, find, formatCount, kindLabel, setText } from "./dom.js";

const dialog = find("#details-dialog");
const refusal = find("#details-refusal");
const remove = find("#remove");
// Of two quick clicks, the later one counts.
let wanted;
// A key that is held down is no confirmation.
remove.onkeydown = (event) => {
  if (event.repeat && event.key === "Enter") event.preventDefault();
};

// Returns the function that opens the dialog for a name.
export function setUpDetails(reportChange) {
  function show(adapter) {
    const { name, warnings, error } = adapter;
    setText(find("#details-title"), name);
    setText(find("#facts"), facts(adapter));
    find("#notes").replaceChildren(
      ...warnings.map((text) => element("p", { className: "warning" }, text)),
      ...(error ? [element("p", { className: "refusal" }, error)] : []),
    );
    find("#versions").replaceChildren(...adapter.versions.toReversed().map((version) => row(adapter, version)));
    remove.hidden = !adapter.version;
    setText(remove, "Remove");
    remove.onclick = () => {
      setText(remove, "Confirm: remove every version");
      // The second click of a double click is no confirmation.
      remove.onclick = ({ detail }) => detail < 2 && attempt(remove, refusal, () => removeAll(name));
    };
  }

  function row(adapter, { version, kind, digest, created_at: createdAt, origin }) {
    const button = element("button", { ariaLabel: `Roll back to version ${version}` }, "Roll back");
    button.onclick = () => attempt(button, refusal, () => rollBack(adapter.name, version));
    const added = new Date(1000 * createdAt).toLocaleString();
    const state = version === adapter.version ? element("strong", {}, "current") : button;
    const cells = [version, kindLabel(kind), element("code", {}, digest.slice(0, 12)), added, origin, state];
    return element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  }

  async function rollBack(name, version) {
    show(await api.call(`${api.adapterRoute(name)}/rollback`, { method: "POST", body: { version } }));
    find("#details-title").focus();
    await reportChange(`${name} is now at version ${version}.`);
  }

  async function removeAll(name) {
    await api.call(api.adapterRoute(name), { method: "DELETE" });
    dialog.close();
    find("#search").focus();
    await reportChange(`Removed ${name}.`);
  }

  return async (name) => {
    wanted = name;
    let adapter;
    try {
      adapter = await api.call(api.adapterRoute(name));
    } catch (error) {
      adapter = { name, warnings: [], versions: [], error: error.message };
    }
    if (name !== wanted) return;
    setText(refusal, "");
    show(adapter);
    dialog.showModal();
  };
}

function facts(adapter) {
  const { peft_type: type, rank, virtual_tokens: tokens, size_bytes: size, made_from: parts } = adapter;
  return [
    type,
    rank && `rank ${rank}`,
    tokens && `${tokens} virtual tokens`,
    size && `${formatCount(Math.ceil(size / 1024))} KiB`,
    adapter.has_chat_template && "its own chat template",
    adapter.has_tokenizer && "its own tokenizer",
    adapter.vocabulary && `${formatCount(adapter.vocabulary)} token ids`,
    adapter.label_names && `labels: ${adapter.label_names.join(", ")}`,
    adapter.is_text_only && "for text alone",
    parts && `made from ${parts}`,
  ]
    .filter(Boolean)
    .join(" · ");
}
