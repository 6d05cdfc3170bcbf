// Finds an adapter's files among those that were dropped or chosen.

const CONFIG = "adapter_config.json";
const TOKENIZER = [
  ...["tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"],
  ...["special_tokens_map.json", "added_tokens.json"],
];
const TEMPLATES = ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"];
const SWIFT = ["args.json", "sft_args.json"];
const SWIFT_KEYS = ["template", "template_type", "template_backend", "system", "use_chat_template", "response_prefix", "problem_type"];
// A trainer saves these into the folder above an adapter that is not named "default".
const SHARED = [
  ...[...TOKENIZER, ...TEMPLATES, ...SWIFT, "generation_config.json"],
  ...["config.json", "adapter_server.json", "chat_template.json", "preprocessor_config.json"],
];
const MODULES = "modules.json";
// What sentence-transformers saves. It names each later module's subfolder after its place and type.
const SENTENCE = [
  ...[MODULES, "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json", "1_LogitScore/config.json"],
  ...["2_Dense/config.json", "2_Dense/model.safetensors", "2_Normalize/config.json"],
  ...["3_Dense/config.json", "3_Dense/model.safetensors", "3_Normalize/config.json"],
  ...["4_Dense/config.json", "4_Dense/model.safetensors", "4_Normalize/config.json"],
  ...["5_Dense/config.json", "5_Dense/model.safetensors", "5_Normalize/config.json"],
];
// What the server reads of an upload. A checkpoint's optimiser state stays here.
const UPLOADED = [CONFIG, "adapter_model.safetensors", "adapters.safetensors", "value_head.safetensors", ...SHARED, ...SENTENCE];
const SHARD = /^adapter_model-\d{5}-of-\d{5}\.safetensors$/;
// Other weights are sent empty, so that the server can name them. MLX-LM's numbered checkpoints stay here.
const WEIGHTS = /^(?!.*(training_args|optimizer|scheduler|scaler|rng_state|random_st|_fsdp)|\d+_adapters\.)\w[\w.-]*\.(safetensors|bin|pt|pth|ckpt)$/;
const MAX_OTHER_WEIGHTS = 8;
// A run's folder, its checkpoint, and the checkpoint's templates and modules.
const MAX_DEPTH = 3;

// `found` has a path and a file for each. As on the server, the topmost adapter counts, if it is alone.
// Gives its folder, and its files by the names that the server knows them by.
export function adapterAmong(found) {
  const folders = found.filter(([, file]) => file.name === CONFIG).map(([path]) => path.slice(0, -CONFIG.length));
  const depth = (folder) => folder.split("/").length;
  const topmost = folders.filter((folder) => depth(folder) === Math.min(...folders.map(depth))).sort();
  if (topmost.length > 1) {
    throw new Error(`it holds several adapters; give one of ${topmost.join(", ")} to \`adapter-server add\`, which also takes the files above it`);
  }
  if (!topmost.length && found.some(([, file]) => /^(model\.safetensors|pytorch_model\.bin)/.test(file.name))) {
    throw new Error("it is a whole model; serve it as a base model, or give the adapter as it was saved before merging");
  }
  if (!topmost.length) throw new Error(`it has no ${CONFIG}; give the folder that PEFT's save_pretrained wrote, or MLX-LM's --adapter-path`);
  const [folder] = topmost;
  const inside = (top) => new Map(found.filter(([path]) => path.startsWith(top)).map(([path, file]) => [path.slice(top.length), file]));
  const own = inside(folder);
  const above = inside(folder.replace(/[^/]*\/$/, ""));
  if (above.has(MODULES) && !own.has(MODULES)) {
    throw new Error(`sentence-transformers saved it, but its adapter lies in ${folder}; move that subfolder's files up, beside ${MODULES}`);
  }
  const isRead = (name) => UPLOADED.includes(name) || SHARD.test(name) || (name === "trainer_state.json" && own.has("value_head.safetensors"));
  const others = [...own.keys()].filter((name) => !isRead(name) && WEIGHTS.test(name)).slice(0, MAX_OTHER_WEIGHTS);
  const shared = wantedFromAbove(own).filter((name) => above.has(name));
  const read = [...own].filter(([name]) => isRead(name));
  return [folder, new Map([...read, ...shared.map((name) => [name, above.get(name)]), ...others.map((name) => [name, new File([], name)])])];
}

// PEFT's model card or a trainer's arguments lie at the top of each save.
const isWholeSave = (names) => names.includes("README.md") || names.includes("training_args.bin");

function wantedFromAbove(own) {
  const has = (names) => names.some((name) => own.has(name));
  const covered = has(TOKENIZER) ? [...TOKENIZER, ...TEMPLATES] : has(TEMPLATES) ? TEMPLATES : [];
  return isWholeSave([...own.keys()]) ? [] : SHARED.filter((name) => !own.has(name) && !covered.includes(name));
}

// Whether it looks like the subfolder of a named adapter, given without the folder above it.
export function lacksItsTop(found, folder, files) {
  const names = found.map(([path]) => path.slice(folder.length));
  const isAlone = found.every(([path]) => path.startsWith(folder));
  return Boolean(folder) && isAlone && !isWholeSave(names) && !TOKENIZER.some((name) => files.has(name));
}

// A trainer's other arguments stay here, since they may hold its token for the Hub.
export async function contentOf(file) {
  if (!SWIFT.includes(file.name)) return file;
  const saved = await file.text();
  try {
    // Python writes Infinity and NaN, which are no JSON.
    const given = JSON.parse(saved.replace(/^(\s*"\w+": )(-?Infinity|NaN)/gm, "$1null"));
    return new Blob([JSON.stringify(Object.fromEntries(SWIFT_KEYS.map((key) => [key, given[key]])))]);
  } catch {
    throw Object.assign(new Error(`${file.name} is not valid JSON; correct or remove it`), { status: 400 });
  }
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
