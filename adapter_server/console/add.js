// Adds an adapter from a folder that is dropped or chosen, or from a source that is typed.

import * as api from "./api.js";
import { attempt, find, setText, versionNames } from "./dom.js";
import { adapterAmong, contentOf, filesIn, lacksItsTop } from "./folders.js";
import { adapterLink, notify, refresh } from "./pages.js";
import { caller } from "./session.js";

const OPTIONS = ["task", "scale", "label_names", "problem_type", "value_head", "pooling", "normalize"];
const dialog = find("#add-dialog");
const form = find("form", dialog);
const refusal = find(".refusal", dialog);
const submit = find(".primary", form);
const progress = find("progress", form);
let files = new Map();
let suggestedName = "";
// The adapter that the form says it will replace, or null.
let announced = null;
// While an add is under way, the form belongs to it, and this stops it.
let adding = null;

find("#open-add").onclick = open;
find("#browse").onclick = () => find("#folder").click();
find("#folder").onchange = ({ target }) => {
  choose([...target.files].map((file) => [file.webkitRelativePath, file]));
  target.value = "";
};
form.source.oninput = forgetFolder;
form.adapter.onchange = form.stage.onchange = () => lookUp().catch(() => {});
// Only an upload can be called off. The server goes on with a source, and the result is reported.
dialog.onclose = () => files.size && adding?.abort();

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
  attempt(submit, refusal, async () => {
    const seen = announced;
    const present = await lookUp();
    // The form now says what it will replace, and the next press agrees to that.
    if (present && (present.name !== seen?.name || present.etag !== seen.etag)) return;
    const added = await send(present?.etag ?? api.NEW_NAME);
    dialog.close();
    notify(outcome(added, present));
    if (added.warnings.length) location.hash = adapterLink(added.name);
    await refresh();
  });
};

function outcome({ name, version, added_version: number, dropped_versions: dropped }, before) {
  if (before?.versions.some((each) => each.version === number)) return `${name} already has these weights, as version ${number}.`;
  const state = number === version ? `${name} is now at version ${number}.` : `${name}@${number} is staged.`;
  return dropped.length ? `${state} This pushed out ${versionNames(name, dropped)}.` : state;
}

const read = (route) => api.call(route).catch((error) => (error.status ? null : Promise.reject(error)));

// It keeps its versions, and an add brings it back. None of them is live.
async function hiddenAdapter(name) {
  const page = await read(`adapters?${new URLSearchParams({ hidden: true, search: name, limit: 1000 })}`);
  const found = page?.data.find((each) => each.name === name);
  return found && { ...found, version: null };
}

async function lookUp() {
  const name = form.adapter.value.trim();
  const found = name && ((await read(api.adapterRoute(name))) ?? (await hiddenAdapter(name)));
  const present = found?.etag ? found : null;
  if (name === form.adapter.value.trim()) announce(present);
  return present;
}

function announce(present) {
  announced = present;
  const replaces = present?.version && !form.stage.checked;
  const effect = replaces ? `This replaces its version ${present.version} for all requests.` : "This adds a version to it.";
  const caution = replaces && present.pooling ? " The new vectors will not fit an index of the old ones, so stage it and build a new index first." : "";
  setText(find("#replaces"), present ? `${present.name} exists. ${effect}${caution}` : "");
  setText(submit, replaces ? "Replace" : "Add");
}

async function send(etag) {
  const route = api.adapterRoute(form.adapter.value.trim());
  const filled = OPTIONS.map((name) => form[name]).filter(({ value }) => value.trim());
  const options = filled.map(({ name, type, value }) => [name, type === "number" ? Number(value) : name === "normalize" ? value === "true" : value]);
  if (form.stage.checked) options.push(["activate", false]);
  const source = form.source.value.trim();
  if (!files.size && !source) throw new Error("there is nothing to add; give a folder or a source");
  const { signal } = (adding = new AbortController());
  find("fieldset", form).disabled = true;
  progress.hidden = false;
  try {
    if (!files.size) return await api.call(route, { method: "PUT", body: { source, ...Object.fromEntries(options) }, etag });
    const upload = new FormData();
    for (const [name, file] of files) upload.append("files", await contentOf(file), name);
    for (const option of options) upload.append(...option);
    return await api.upload(route, upload, { etag, signal, onProgress: (share) => (progress.value = share) });
  } catch (error) {
    if (signal.aborted) notify("The upload was cancelled.");
    else if (!dialog.open) dialog.showModal();
    throw error;
  } finally {
    adding = null;
    find("fieldset", form).disabled = false;
    progress.hidden = true;
    progress.removeAttribute("value");
  }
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
  form.adapter.onchange();
}
