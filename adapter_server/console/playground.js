// One prompt, streamed side by side from the base model and chosen adapters.

import * as api from "./api.js";
import { element, find, setText, setUsable } from "./dom.js";

// A browser opens six connections to a server. Further columns would wait, and show false timings.
const MAX_COLUMNS = 5;
const MAX_LABELS = 10;
const CLASSIFY = "../classify";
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

// The route and the body. A name may have become a classifier since the last run.
async function requestFor(model, signal) {
  const text = form.prompt.value;
  const messages = form.route.value === "completions" ? undefined : [{ role: "user", content: text }];
  const card = await api.call(`models/${encodeURIComponent(model)}`, { signal }).catch(() => ({}));
  if (card.classes) return [CLASSIFY, { model, ...(messages ? { messages } : { input: text }) }];
  const sampling = { max_tokens: form.tokens.valueAsNumber, temperature: form.temperature.valueAsNumber };
  return [form.route.value, { model, ...(messages ? { messages } : { prompt: text }), ...sampling }];
}

// The most likely labels first.
async function scores(model, reply) {
  const [{ data: [{ probs }] }, { classes }] = await Promise.all([reply.json(), api.call(`models/${encodeURIComponent(model)}`)]);
  const ranked = probs.map((value, at) => [value, classes.label_names[at]]).sort(([one], [other]) => other - one);
  return ranked.slice(0, MAX_LABELS).map(([value, label]) => `${label}: ${value.toFixed(3)}`).join("\n");
}

async function stream(model, column, run) {
  const [answer, refusal, timings] = [".answer", ".refusal", ".timings"].map((part) => find(part, column));
  for (const part of [answer, refusal, timings, find(".curl", column), find(".copied", column)]) setText(part, "");
  const [route, body] = await requestFor(model, run.signal);
  const started = performance.now();
  const elapsed = () => performance.now() - started;
  let firstToken;
  try {
    const streamed = route === CLASSIFY ? body : { ...body, stream: true, stream_options: { include_usage: true } };
    const reply = await api.request(route, { method: "POST", body: streamed, signal: run.signal });
    if (route === CLASSIFY) {
      const facts = [`classified in ${Math.round(elapsed())} ms`, reply.headers.get("X-Adapter-Versions")];
      const text = await scores(model, reply);
      if (run !== running) return;
      setText(answer, text);
      return setText(timings, facts.join(" · "));
    }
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
  const [route, body] = await requestFor(model);
  const json = quoted(JSON.stringify(body));
  const line = `curl ${quoted(api.url(route))}${key} -H 'Content-Type: application/json' -d ${json}`;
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
