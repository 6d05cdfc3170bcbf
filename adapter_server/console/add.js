// Adds an adapter from a folder that is dropped or chosen, or from a source that is typed.

import * as api from "./api.js";
import { find, pause, setText, setUsable, versionNames } from "./dom.js";
import { adapterAmong, contentOf, filesIn, lacksItsTop } from "./folders.js";
import { attempt, complaintAbout, unsure } from "./forms.js";
import { adapterLink, notify, refresh } from "./pages.js";
import { announce, confirmed, existing, isBeingRead, lookUpSoon } from "./replacing.js";
import { caller } from "./session.js";

// For so long after a cancelled upload, the page looks whether its last bytes still got through.
const WATCHED_SECONDS = 10;
const OPTIONS = ["task", "scale", "label_names", "problem_type", "value_head", "pooling", "normalize"];
const dialog = find("#add-dialog");
const form = find("form", dialog);
const refusal = find(".refusal", dialog);
const submit = find(".primary", form);
const progress = find("progress", form);
let files = new Map();
let suggestedName = "";
// While an add is under way, the form belongs to it. It can be cancelled until it `isSent`.
let adding = null;

find("#open-add").onclick = open;
find("#browse").onclick = () => find("#folder").click();
find("#folder").onchange = ({ target }) => {
  choose([...target.files].map((file) => [file.webkitRelativePath, file]));
  target.value = "";
};
form.source.oninput = forgetFolder;
dialog.onclose = () => {
  if (dialog.open) return;
  if (adding?.isSent) notify("It is too late to cancel, since the server has the request. Its answer will show here.", { stays: true });
  else adding?.control.abort();
};

const bringsFiles = (event) => event.dataTransfer.types.includes("Files");
addEventListener("dragover", (event) => bringsFiles(event) && event.preventDefault());
addEventListener("drop", async (event) => {
  if (!bringsFiles(event)) return;
  event.preventDefault();
  if (!["admin", "manage"].includes(caller?.role)) return setText(find("#refusal"), "this key cannot add adapters");
  const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  if (!dialog.open) open();
  choose(await filesIn(entries));
});

form.onsubmit = (event) => {
  event.preventDefault();
  attempt(submit, refusal, add).then(() => isBeingRead() && setUsable(submit, false));
};

async function add() {
  const name = form.adapter.value.trim();
  if (!files.size && !form.source.value.trim()) throw new Error("there is nothing to add; give a folder or a source");
  const { signal } = (adding = { control: new AbortController(), isSent: false }).control;
  let present;
  try {
    // A field that is disabled would drop the focus.
    submit.focus();
    find("fieldset", form).disabled = true;
    present = await confirmed(name, signal);
    progress.hidden = false;
    const added = await send(name, present?.etag ?? api.NEW_NAME, signal).catch(unsure);
    adding = null;
    dialog.close();
    notify(outcome(added, present));
    if (added.warnings.length) location.hash = adapterLink(added.name);
    refresh();
  } catch (error) {
    if (signal.aborted) return present === undefined ? notify("Nothing was sent.") : void watchCancelled(name, present);
    notify("");
    if (!dialog.open) dialog.showModal();
    if (error.status === 412) lookUpSoon();
    throw error.status === 400 && error.message.includes("cannot name an adapter") ? complaintAbout(form.adapter, error.message) : error;
  } finally {
    adding = null;
    find("fieldset", form).disabled = false;
    progress.hidden = true;
    progress.removeAttribute("value");
  }
}

// The server calls an upload off when its client leaves, unless it has made the change by then.
async function watchCancelled(name, before) {
  notify("Cancelling the upload…", { stays: true });
  for (let look = 0; look < WATCHED_SECONDS; look += 1) {
    await pause(look ? 1000 : 300);
    const now = await existing(name).catch(() => undefined);
    if (now && now.etag !== before?.etag) return notify(`${name} has changed, so the upload may have come through before it was cancelled. Look at its page.`, { stays: true });
    if (!look) notify(now === undefined ? `The upload was broken off, and it is not known whether ${name} has changed.` : "The upload was cancelled.");
  }
}

function outcome({ name, version, added_version: number, dropped_versions: dropped }, before) {
  if (before?.versions.some((each) => each.version === number)) return `${name} already has these weights, as version ${number}.`;
  const state = number === version ? `${name} is now at version ${number}.` : `${name}@${number} is staged.`;
  return dropped.length ? `${state} This pushed out ${versionNames(name, dropped)}.` : state;
}

async function send(name, etag, signal) {
  const route = api.adapterRoute(name);
  const filled = OPTIONS.map((option) => form[option]).filter(({ value }) => value.trim());
  const options = filled.map(({ name: option, type, value }) => [option, type === "number" ? Number(value) : option === "normalize" ? value === "true" : value]);
  if (form.stage.checked) options.push(["activate", false]);
  const onSent = () => (adding.isSent = true);
  if (!files.size) {
    onSent();
    const besideSource = (error) => Promise.reject([400, 403].includes(error.status) && !error.field ? Object.assign(error, { field: "source" }) : error);
    return api.call(route, { method: "PUT", body: { source: form.source.value.trim(), ...Object.fromEntries(options) }, etag }).catch(besideSource);
  }
  const upload = new FormData();
  for (const [path, file] of files) upload.append("files", await contentOf(file), path);
  for (const option of options) upload.append(...option);
  return api.upload(route, upload, { etag, signal, onSent, onProgress: (share) => (progress.value = share) });
}

function open() {
  if (!adding) {
    form.reset();
    form.adapter.value = suggestedName = caller.prefix;
    forgetFolder();
    announce(null);
    setText(refusal, "");
  }
  dialog.showModal();
}

function forgetFolder() {
  files = new Map();
  setText(find("#chosen"), "Drop the folder that PEFT or sentence-transformers saved");
}

function choose(found) {
  if (adding) return setText(refusal, "another adapter is being added; wait for it, and then give this folder again");
  forgetFolder();
  let folder;
  try {
    [folder, files] = adapterAmong(found);
  } catch (error) {
    return setText(refusal, error.message);
  }
  if (["", suggestedName].includes(form.adapter.value)) form.adapter.value = suggestedName = caller.prefix + folder.split("/")[0];
  form.source.value = "";
  setText(refusal, "");
  const hint = lacksItsTop(found, folder, files) ? ". If its tokenizer lies in the folder above, give that folder" : "";
  setText(find("#chosen"), `${folder} ${[...files.keys()].sort().join(", ")}${hint}`);
  lookUpSoon();
}
