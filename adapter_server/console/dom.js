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

// Runs one press of a button at a time, and shows why it failed.
export async function attempt(button, refusal, work) {
  if (!isUsable(button)) return;
  setUsable(button, false);
  setText(refusal, "");
  try {
    await work();
  } catch (error) {
    if (error.name !== "AbortError") setText(refusal, error.message);
    refusal.scrollIntoView({ block: "nearest" });
  } finally {
    setUsable(button, true);
  }
}

// The first press only asks. Neither a double click nor a key that is held down confirms.
export function confirming(button, question, work) {
  const label = button.textContent;
  button.onkeydown = (event) => {
    if (event.repeat && event.key === "Enter") event.preventDefault();
  };
  button.onblur = () => setText(button, label);
  button.onclick = ({ detail }) => {
    if (button.textContent === label) setText(button, question);
    else if (detail < 2) work();
  };
  return button;
}

const drawn = new WeakMap();

// Draws again only if `data` differs, so that a refresh keeps the focus and what is being typed.
export function redraw(target, data, draw) {
  const text = JSON.stringify(data);
  if (drawn.get(target) !== text) target.replaceChildren(...draw(data));
  drawn.set(target, text);
}

export const tableRow = (...cells) =>
  element("tr", {}, ...cells.map((cell) => element("td", { className: typeof cell === "number" ? "number" : "" }, typeof cell === "number" ? formatCount(cell) : cell)));

export const formatTime = (seconds) => new Date(1000 * seconds).toLocaleString();
export const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

const KINDS = { lora: "LoRA", soft_prompt: "Soft prompt", prefix: "Prefix", embedding: "Embedding table", token_rows: "Token rows", classifier: "Classifier", embedder: "Embedder", pair: "Pair" };
export const kindLabel = (kind) => KINDS[kind] ?? kind ?? "";
export const formatCount = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;

export const vectorFacts = ({ pooling, dimensions, prompt_names: prompts }) =>
  [pooling && `${pooling} pooling`, dimensions && counted(dimensions, "dimension"), prompts?.length && `saved prompts: ${prompts.join(", ")}`].filter(Boolean);

export const versionNames = (name, numbers) => numbers.map((number) => `${name}@${number}`).join(", ");
