// One prompt, streamed side by side from the base model and chosen adapters.

import * as api from "./api.js";
import { element, find, setText, setUsable } from "./dom.js";

// A browser opens six connections to a server. Further columns would wait, and show false timings.
const MAX_COLUMNS = 5;
const form = find("#ask");
const chooser = find("#choose");
const columns = new Map();
let running;

export function setBaseModel(name) {
  if (!columns.size) find(".dismiss", addColumn(name)).remove();
}

form.onsubmit = async (event) => {
  event.preventDefault();
  running?.abort();
  const run = (running = new AbortController());
  setUsable(find("#stop"), true);
  await Promise.all([...columns].map(([model, column]) => stream(model, column, run)));
  if (run === running) setUsable(find("#stop"), false);
};
form.prompt.onkeydown = ({ key, ctrlKey, metaKey }) => {
  if (key === "Enter" && (ctrlKey || metaKey)) form.requestSubmit();
};
find("#stop").onclick = () => running?.abort();
setUsable(find("#stop"), false);

chooser.onsubmit = (event) => {
  event.preventDefault();
  const model = chooser.model.value.replaceAll(" ", "");
  if (columns.size >= MAX_COLUMNS) {
    chooser.model.setCustomValidity(`There is room for ${MAX_COLUMNS} columns; dismiss one.`);
    chooser.reportValidity();
    return;
  }
  if (model && columns.size && !columns.has(model)) addColumn(model);
  chooser.reset();
};
chooser.model.onfocus = chooser.model.oninput = async () => {
  chooser.model.setCustomValidity("");
  const typed = chooser.model.value;
  const first = typed.slice(0, typed.lastIndexOf("+") + 1);
  const query = new URLSearchParams({ limit: 20, search: typed.slice(first.length).trim() });
  const page = await api.call(`adapters?${query}`).catch(() => ({ data: [] }));
  if (typed !== chooser.model.value) return;
  find("#suggestions").replaceChildren(...page.data.map(({ name }) => element("option", { value: first + name })));
};

function addColumn(model) {
  const column = find("#column").content.firstElementChild.cloneNode(true);
  column.ariaLabel = model;
  setText(find("h2", column), model);
  find(".dismiss", column).onclick = () => {
    columns.delete(model);
    column.remove();
    chooser.model.focus();
  };
  find(".copy", column).onclick = () => copyCurl(model, column);
  columns.set(model, column);
  find("#columns").append(column);
  return column;
}

function body(model) {
  const text = form.prompt.value;
  const input = form.route.value === "completions" ? { prompt: text } : { messages: [{ role: "user", content: text }] };
  return { model, ...input, max_tokens: form.tokens.valueAsNumber, temperature: form.temperature.valueAsNumber };
}

async function stream(model, column, run) {
  const [answer, refusal, timings] = [".answer", ".refusal", ".timings"].map((part) => find(part, column));
  for (const part of [answer, refusal, timings, find(".curl", column), find(".copied", column)]) setText(part, "");
  const started = performance.now();
  const elapsed = () => performance.now() - started;
  let firstToken;
  try {
    const streamed = { ...body(model), stream: true, stream_options: { include_usage: true } };
    const reply = await api.request(form.route.value, { method: "POST", body: streamed, signal: run.signal });
    for await (const { choices: [choice], usage } of api.events(reply)) {
      if (run !== running) return;
      const text = choice?.text ?? choice?.delta.content ?? choice?.delta.reasoning;
      if (text || choice?.finish_reason) firstToken ??= elapsed();
      answer.append(text ?? "");
      if (usage) {
        const facts = [
          `first token ${Math.round(firstToken)} ms`,
          `${usage.completion_tokens} tokens in ${(elapsed() / 1000).toFixed(2)} s`,
          reply.headers.get("X-Adapter-Versions"),
        ];
        setText(timings, facts.filter(Boolean).join(" · "));
      }
    }
  } catch (error) {
    if (run !== running) return;
    setText(...(run.signal.aborted ? [timings, "stopped"] : [refusal, error.message]));
  }
}

async function copyCurl(model, column) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  // The key itself stays out of clipboards and shell histories.
  const key = api.hasKey() ? ' -H "Authorization: Bearer $VLLM_API_KEY"' : "";
  const json = quoted(JSON.stringify(body(model)));
  const line = `curl ${quoted(api.url(form.route.value))}${key} -H 'Content-Type: application/json' -d ${json}`;
  try {
    await navigator.clipboard.writeText(line);
    setText(find(".copied", column), "Copied");
  } catch {
    // Over plain HTTP, only a page from this machine has a clipboard.
    setText(find(".curl", column), line);
    getSelection().selectAllChildren(find(".curl", column));
    setText(find(".copied", column), "Press Ctrl+C");
  }
}
