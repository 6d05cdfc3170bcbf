// One prompt, answered side by side by the base model and chosen adapters.

import * as api from "./api.js";
import { element, find, setText, setUsable } from "./dom.js";
import { RERANK, offerPrompts, rank, rankingRequest } from "./ranking.js";
import { caller } from "./session.js";

// A browser opens six connections to a server. Further columns would wait, and show false timings.
const MAX_COLUMNS = 5;
const MAX_LABELS = 10;
const CLASSIFY = "../classify";
const KEY_VARIABLES = { admin: "ADAPTER_SERVER_ADMIN_KEY", inference: "VLLM_API_KEY" };
const form = find("#ask");
const chooser = find("#choose");
const columns = new Map();
// Each column's request. Only the one that is in here may write into its column.
const runs = new Map();

const isRanking = () => form.route.value === RERANK;

export function refresh() {
  if (!columns.size) find(".dismiss", addColumn(caller.base_model)).remove();
}

form.onsubmit = (event) => {
  event.preventDefault();
  for (const [model, column] of columns) run(model, column);
};
form.prompt.onkeydown = form.texts.onkeydown = ({ key, ctrlKey, metaKey }) => {
  if (key === "Enter" && (ctrlKey || metaKey)) form.requestSubmit();
};
form.route.onchange = showRoute;
showRoute();
find("#stop").onclick = () => runs.forEach((each) => each.abort());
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

// A field that is disabled is not required.
function showRoute() {
  find("#playground-page").classList.toggle("is-ranking", isRanking());
  setText(find("#asked"), isRanking() ? "Query" : "Prompt");
  form.texts.disabled = !isRanking();
  form.tokens.disabled = form.temperature.disabled = isRanking();
}

// What the model is now. If that is not known, its request will say why.
async function cardOf(model, column, signal) {
  const card = await api.call(`models/${encodeURIComponent(model)}`, { signal }).catch(() => ({}));
  if (card.id) offerPrompts(column, card);
  return card;
}

function addColumn(model) {
  const column = find("#column").content.firstElementChild.cloneNode(true);
  column.ariaLabel = model;
  setText(find("h2", column), model);
  find(".dismiss", column).onclick = () => {
    runs.get(column)?.abort();
    columns.delete(model);
    column.remove();
    chooser.model.focus();
  };
  find(".copy", column).onclick = () => copyCurl(model, column);
  columns.set(model, column);
  find("#columns").append(column);
  cardOf(model, column).then(({ pooling }) => {
    // An embedder answers nothing else. A base model that embeds may generate too.
    if (!pooling || model === caller.base_model) return;
    form.route.value = RERANK;
    showRoute();
  });
  return column;
}

// The route and the body. A name may have become another kind since the last run.
function requestFor(model, card, column) {
  if (isRanking()) return rankingRequest(model, column, form);
  const text = form.prompt.value;
  const messages = form.route.value === "completions" ? undefined : [{ role: "user", content: text }];
  if (card.classes) return [CLASSIFY, { model, ...(messages ? { messages } : { input: text }) }];
  const sampling = { max_tokens: form.tokens.valueAsNumber, temperature: form.temperature.valueAsNumber };
  return [form.route.value, { model, ...(messages ? { messages } : { prompt: text }), ...sampling }];
}

// The most likely labels first.
async function scores(model, reply, signal) {
  const [{ data: [{ probs }] }, { classes }] = await Promise.all([reply.json(), api.call(`models/${encodeURIComponent(model)}`, { signal })]);
  const ranked = probs.map((value, at) => [value, classes.label_names[at]]).sort(([one], [other]) => other - one);
  return ranked.slice(0, MAX_LABELS).map(([value, label]) => `${label}: ${value.toFixed(3)}`).join("\n");
}

async function run(model, column) {
  runs.get(column)?.abort();
  const own = new AbortController();
  runs.set(column, own);
  setUsable(find("#stop"), true);
  for (const part of [".answer", ".ranking", ".refusal", ".timings", ".curl", ".copied"]) setText(find(part, column), "");
  const failure = await answer(model, column, own.signal).catch((error) => error);
  if (runs.get(column) !== own) return;
  runs.delete(column);
  setUsable(find("#stop"), runs.size > 0);
  if (own.signal.aborted) setText(find(".timings", column), "stopped");
  else if (failure) setText(find(".refusal", column), failure.message);
}

async function answer(model, column, signal) {
  const card = await cardOf(model, column, signal);
  if (isRanking()) {
    // Most base models rank nothing, and their column cannot be dismissed. So that is said quietly.
    const quietly = (error) => (model === caller.base_model && error.status === 400 ? error.message : Promise.reject(error));
    return setText(find(".timings", column), await rank(model, card, column, form, signal).catch(quietly));
  }
  const [route, body] = requestFor(model, card, column);
  const started = performance.now();
  const elapsed = () => performance.now() - started;
  const streamed = route === CLASSIFY ? body : { ...body, stream: true, stream_options: { include_usage: true } };
  const reply = await api.request(route, { method: "POST", body: streamed, signal });
  const idle = reply.headers.get("X-Adapter-Activated") === "false" && "not activated: the prompt lacks the invocation";
  const report = (...facts) => setText(find(".timings", column), [...facts, reply.headers.get("X-Adapter-Versions"), idle].filter(Boolean).join(" · "));
  if (route === CLASSIFY) {
    const took = Math.round(elapsed());
    setText(find(".answer", column), await scores(model, reply, signal));
    return report(`classified in ${took} ms`);
  }
  let firstToken;
  let isCut = false;
  for await (const { choices: [choice], usage } of api.events(reply)) {
    signal.throwIfAborted();
    const text = choice?.text ?? choice?.delta.content ?? choice?.delta.reasoning;
    if (text || choice?.finish_reason) firstToken ??= elapsed();
    isCut ||= choice?.finish_reason === "length";
    find(".answer", column).append(text ?? "");
    if (usage) {
      const length = `${usage.completion_tokens} tokens in ${(elapsed() / 1000).toFixed(2)} s`;
      report(`first token ${Math.round(firstToken)} ms`, length, isCut && "cut off at the token limit");
    }
  }
}

async function copyCurl(model, column) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  // The key itself stays out of clipboards and shell histories.
  const variable = caller.needs_key && (caller.prefix ? "ADAPTER_SERVER_KEY" : KEY_VARIABLES[caller.role]);
  const key = variable ? ` -H "Authorization: Bearer $${variable}"` : "";
  const hint = variable ? `. It takes your key from $${variable}.` : "";
  const [route, body] = requestFor(model, await cardOf(model, column), column);
  const json = quoted(JSON.stringify(body));
  const line = `curl ${quoted(api.url(route))}${key} -H 'Content-Type: application/json' -d ${json}`;
  try {
    await navigator.clipboard.writeText(line);
    setText(find(".copied", column), `Copied${hint}`);
  } catch {
    // Over plain HTTP, only a page from this machine has a clipboard.
    setText(find(".curl", column), line);
    getSelection().selectAllChildren(find(".curl", column));
    setText(find(".copied", column), `Press Ctrl+C${hint}`);
  }
}
