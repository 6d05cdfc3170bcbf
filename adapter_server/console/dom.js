// Everything from the server reaches the page as a text node, never as markup.

export const find = (selector, within = document) => within.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Leaves equal text alone, so that a refresh keeps the selection and screen readers stay quiet.
export function setText(target, text) {
  if (target.textContent !== String(text)) target.textContent = text;
}

// Unlike `disabled`, this keeps the keyboard's focus.
export const setUsable = (button, usable) => button.setAttribute("aria-disabled", !usable);
export const isUsable = (button) => button.getAttribute("aria-disabled") !== "true";

// The first press only asks. Neither a double click nor a key that is held down confirms.
export function confirming(button, question, work) {
  const label = button.textContent;
  button.dataset.name ??= label;
  button.onkeydown = (event) => {
    if (event.repeat && event.key === "Enter") event.preventDefault();
  };
  button.onblur = () => setText(button, label);
  button.onclick = ({ detail }) => {
    if (button.textContent === label) setText(button, question);
    else if (detail < 2) work();
    // The question is longer, and only a pointer minds that the page moves.
    if (!detail) button.scrollIntoView({ block: "nearest" });
  };
  return button;
}

const drawn = new WeakMap();

// Draws again only if `data` differs, so that a refresh keeps the focus and what is being typed.
export function redraw(target, data, draw) {
  const text = JSON.stringify(data);
  if (drawn.get(target) !== text) replaceKeepingFocus(target, draw(data));
  drawn.set(target, text);
}

export const CONTROLS = "button, input, select, a[href], [tabindex]";
export const nameOf = (control) => control.dataset.name ?? control.ariaLabel ?? control.textContent;

// The control itself, or else the one that has been drawn in its place.
export const successorOf = (control, within) =>
  control.isConnected ? control : [...within.querySelectorAll(CONTROLS)].find((each) => nameOf(each) === nameOf(control));

export function replaceKeepingFocus(target, children, focused = document.activeElement) {
  const hadFocus = target.contains(focused);
  target.replaceChildren(...children);
  if (hadFocus) focusOn(successorOf(focused, target) ?? target.closest("section"));
}

// The keyboard then goes on from there, and not from the top of the page.
export function focusOn(target) {
  if (!target.matches(CONTROLS)) target.tabIndex = -1;
  target.focus({ preventScroll: true });
}

// Gives false where the user has to press the keys: over plain HTTP, only a page from this machine
// has a clipboard. `shown` then has the text, selected.
export async function copy(text, shown) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    setText(shown, text);
    getSelection().selectAllChildren(shown);
    return false;
  }
}

export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

export const tableRow = (...cells) =>
  element("tr", {}, ...cells.map((cell) => element("td", { className: typeof cell === "number" ? "number" : "" }, typeof cell === "number" ? formatCount(cell) : cell)));

// Its headings and cells may be texts or elements.
export function table(headings, rows, ariaLabel) {
  const head = element("tr", {}, ...headings.map((heading) => element("th", { scope: "col" }, heading)));
  const made = element("table", {}, element("thead", {}, head), element("tbody", {}, ...rows.map((cells) => tableRow(...cells))));
  return element("div", { className: "scrolls", role: "group", ariaLabel }, made);
}

export const formatTime = (seconds) => new Date(1000 * seconds).toLocaleString();
export const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

const KINDS = { lora: "LoRA", soft_prompt: "Soft prompt", prefix: "Prefix", embedding: "Embedding table", token_rows: "Token rows", classifier: "Classifier", embedder: "Embedder", pair: "Pair" };
export const kindLabel = (kind) => KINDS[kind] ?? kind ?? "";
export const formatCount = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;

export const vectorFacts = ({ pooling, dimensions, prompt_names: prompts }) =>
  [pooling && `${pooling} pooling`, dimensions && counted(dimensions, "dimension"), prompts?.length && `saved prompts: ${prompts.join(", ")}`].filter(Boolean);

export const versionNames = (name, numbers) => numbers.map((number) => `${name}@${number}`).join(", ");
export const shares = (traffic) => Object.entries(traffic).map(([number, share]) => `${number} (${share}%)`).join(", ");
