// Adds an adapter from a folder that is dropped or chosen, or from a source that is typed.

import * as api from "./api.js";
import { attempt, find, isUsable, setText } from "./dom.js";

const CONFIG = "adapter_config.json";
// What the server reads of an upload. A checkpoint's optimiser state stays here.
const UPLOADED = [
  ...[CONFIG, "adapter_model.safetensors", "adapters.safetensors"],
  ...["chat_template.jinja", "additional_chat_templates/tool_use.jinja", "tokenizer_config.json"],
  ...["tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"],
  ...["special_tokens_map.json", "added_tokens.json", "generation_config.json"],
];
// A run's folder, its checkpoint, and the checkpoint's templates.
const MAX_DEPTH = 3;
const dialog = find("#add-dialog");
const form = find("form", dialog);
const refusal = find(".refusal", dialog);
const submit = find(".primary", form);
let files = [];
let suggestedName = "";

export function setUpAdding(reportChange, showDetails) {
  find("#open-add").onclick = open;
  find("#browse").onclick = () => find("#folder").click();
  find("#folder").onchange = ({ target }) => {
    choose([...target.files].map((file) => [file.webkitRelativePath, file]));
    target.value = "";
  };
  form.source.oninput = forgetFolder;
  const bringsFiles = (event) => event.dataTransfer.types.includes("Files");
  addEventListener("dragover", (event) => bringsFiles(event) && event.preventDefault());
  addEventListener("drop", async (event) => {
    if (!bringsFiles(event)) return;
    event.preventDefault();
    const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
    if (!dialog.open) open();
    choose(await filesIn(entries, MAX_DEPTH));
  });
  form.onsubmit = (event) => {
    event.preventDefault();
    attempt(submit, refusal, async () => {
      const added = await send();
      dialog.close();
      reportChange(`${added.name} is now at version ${added.version}.`);
      if (added.warnings.length) showDetails(added.name);
    });
  };
}

// Closing the dialog does not stop the server, so a refusal brings the dialog back.
async function send() {
  setText(submit, "Adding…");
  try {
    return await api.call(api.adapterRoute(form.adapter.value.trim()), { method: "PUT", body: body() });
  } catch (error) {
    dialog.showModal();
    // A browser will not upload a file that has changed since it was chosen.
    throw files.length && !error.status ? new Error(`${error.message}, or give the folder again`) : error;
  } finally {
    setText(submit, "Add");
  }
}

function open() {
  if (isUsable(submit)) {
    form.reset();
    forgetFolder();
    setText(refusal, "");
  }
  dialog.showModal();
}

function forgetFolder() {
  files = [];
  setText(find("#chosen"), "Drop the folder that PEFT saved");
}

// `found` has a path and a file for each. As on the server, the topmost adapter counts, if it is alone.
function choose(found) {
  forgetFolder();
  const folders = found.filter(([, file]) => file.name === CONFIG).map(([path]) => path.slice(0, -CONFIG.length));
  const depth = (folder) => folder.split("/").length;
  const topmost = folders.filter((folder) => depth(folder) === Math.min(...folders.map(depth))).sort();
  if (topmost.length !== 1) {
    const several = `it holds several adapters; give one of ${topmost.join(", ")}`;
    return setText(refusal, topmost.length ? several : `it has no ${CONFIG}; give the folder that PEFT's save_pretrained wrote`);
  }
  const [folder] = topmost;
  files = found.filter(([path]) => UPLOADED.some((name) => path === folder + name)).map(([, file]) => file);
  if (["", suggestedName].includes(form.adapter.value)) form.adapter.value = suggestedName = folder.split("/")[0];
  form.source.value = "";
  setText(refusal, "");
  setText(find("#chosen"), `${folder} ${files.map((file) => file.name).sort().join(", ")}`);
}

async function filesIn(entries, depth) {
  const found = [];
  for (const entry of entries) {
    if (entry.isFile) {
      found.push([entry.fullPath.slice(1), await new Promise((resolve, reject) => entry.file(resolve, reject))]);
    } else if (depth) {
      const reader = entry.createReader();
      const more = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
      for (let some = await more(); some.length; some = await more()) found.push(...(await filesIn(some, depth - 1)));
    }
  }
  return found;
}

function body() {
  const filled = ["task", "scale", "label_names", "problem_type"].map((name) => form[name]).filter(({ value }) => value.trim());
  const options = filled.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]);
  if (!files.length) {
    if (!form.source.value.trim()) throw new Error("there is nothing to add; give a folder or a source");
    return { source: form.source.value.trim(), ...Object.fromEntries(options) };
  }
  const upload = new FormData();
  for (const file of files) upload.append("files", file, file.name);
  for (const [name, value] of options) upload.append(name, value);
  return upload;
}
