// Runs what a button asks for, and says in a person's words why it failed.

import { element, isUsable, setText, setUsable } from "./dom.js";

let complaints = 0;

// `field` is an input. The server's `param` is only a field's name.
export const complaintAbout = (field, words) => Object.assign(new Error(words), { input: field, status: 400 });

// It stays beside the field until the field is changed.
export function complain(field, words) {
  document.getElementById(field.getAttribute("aria-describedby"))?.remove();
  for (const name of ["aria-invalid", "aria-describedby"]) field.removeAttribute(name);
  if (!words) return;
  const id = `complaint-${++complaints}`;
  field.closest("label").after(element("p", { id, className: "complaint" }, words));
  field.setAttribute("aria-invalid", true);
  field.setAttribute("aria-describedby", id);
}

addEventListener("input", ({ target }) => complain(target, ""), { capture: true });
addEventListener("reset", ({ target }) => withdrawComplaints(target));

function withdrawComplaints(form) {
  for (const field of form?.elements ?? []) complain(field, "");
}

// Gives a function that resets the form, unless the user has typed on since this call.
export function resetterOf(form) {
  const typed = () => JSON.stringify([...new FormData(form)]);
  const sent = typed();
  return () => typed() === sent && form.reset();
}

export function inWords(error) {
  if (error.status === 412) return "The adapter has changed since it was read, and nothing was done. Look at it again, and press the button again if you still want to.";
  return error.complaint ?? error.message;
}

// Runs one press of a button at a time.
export async function attempt(button, refusal, work) {
  if (!isUsable(button)) return;
  setUsable(button, false);
  setText(refusal, "");
  withdrawComplaints(button.form);
  try {
    await work();
  } catch (error) {
    if (error.name === "AbortError") return;
    const field = error.input ?? button.form?.elements[error.field];
    const title = field?.closest("label").firstChild.textContent.trim();
    setText(refusal, title ? `${title}: ${inWords(error)}` : inWords(error));
    refusal.scrollIntoView({ block: "nearest" });
    if (field) {
      complain(field, inWords(error));
      field.focus();
    }
  } finally {
    setUsable(button, true);
  }
}

// A change that gets no answer may have been made all the same.
export function unsure(error) {
  if (error.status || error.name === "AbortError") throw error;
  throw new Error(`It is not known whether the change was made, since ${error.message}.`);
}
