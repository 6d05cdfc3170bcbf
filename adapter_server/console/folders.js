// Finds an adapter's files among those that were dropped or chosen.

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

// `found` has a path and a file for each. As on the server, the topmost adapter counts, if it is alone.
export function adapterAmong(found) {
  const folders = found.filter(([, file]) => file.name === CONFIG).map(([path]) => path.slice(0, -CONFIG.length));
  const depth = (folder) => folder.split("/").length;
  const topmost = folders.filter((folder) => depth(folder) === Math.min(...folders.map(depth))).sort();
  if (topmost.length > 1) throw new Error(`it holds several adapters; give one of ${topmost.join(", ")}`);
  if (!topmost.length) throw new Error(`it has no ${CONFIG}; give the folder that PEFT's save_pretrained wrote`);
  const [folder] = topmost;
  return [folder, found.filter(([path]) => UPLOADED.some((name) => path === folder + name)).map(([, file]) => file)];
}

export async function filesIn(entries, depth = MAX_DEPTH) {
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
