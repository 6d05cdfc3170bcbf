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
    setText(refusal, error.message);
  } finally {
    setUsable(button, true);
  }
}

const KINDS = { lora: "LoRA", soft_prompt: "Soft prompt", prefix: "Prefix", embedding: "Embedding table", token_rows: "Token rows", classifier: "Classifier", pair: "Pair" };
export const kindLabel = (kind) => KINDS[kind] ?? kind ?? "";
export const formatCount = (number) => number.toLocaleString("en");
