// One prompt, answered side by side by the base model and chosen adapters.

import * as api from "./api.js";
import { withConnection } from "./connections.js";
import { copy, element, find, setText, setUsable } from "./dom.js";
import { RERANK, offerPrompts, rank, rankingRequest } from "./ranking.js";
import { offerRating } from "./rating.js";
import { caller } from "./session.js";

// As many as may have a connection at a time.
const MAX_COLUMNS = 5;
const MAX_LABELS = 10;
const CLASSIFY = "../classify";
const KEY_VARIABLES = { admin: "ADAPTER_SERVER_ADMIN_KEY", inference: "VLLM_API_KEY" };
const form = find("#ask");
const chooser = find("#choose");
const columns = new Map();
// Each column's request. Only the one that is in here may write into its column.
const runs = new Map();
let hasChosenRoute = false;
let offered = { data: [] };

const isRanking = () => form.route.value === RERANK;
const typed = () => Object.fromEntries(["prompt", "texts", "route", "tokens", "temperature"].map((name) => [name, form[name].value]));

export function refresh() {
  if (columns.size) return;
  for (const part of addColumn(caller.base_model).querySelectorAll(".dismiss, .rating")) part.hidden = true;
}

form.onsubmit = (event) => {
  event.preventDefault();
  for (const [model, column] of columns) run(model, column);
};
form.prompt.onkeydown = form.texts.onkeydown = ({ key, ctrlKey, metaKey }) => {
  if (key === "Enter" && (ctrlKey || metaKey)) form.requestSubmit();
};
form.route.onchange = () => {
  hasChosenRoute = true;
  showRoute();
};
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
  refresh();
  if (model && !columns.has(model)) addColumn(model);
  chooser.reset();
};
chooser.model.onfocus = chooser.model.oninput = async ({ type }) => {
  chooser.model.setCustomValidity("");
  const text = chooser.model.value;
  const first = text.slice(0, text.lastIndexOf("+") + 1);
  const query = new URLSearchParams({ limit: 20, search: text.slice(first.length).trim() });
  // Only the list of models has the names that are shared with a tenant. It comes whole, so once is enough.
  if (type === "focus" || !caller?.prefix) offered = api.call(caller?.prefix ? "models" : `adapters?${query}`).catch(() => ({ data: [] }));
  const page = await offered;
  const names = page.data.map(({ name, id, parent }) => name ?? (parent && id)).filter((name) => name?.toLowerCase().includes(query.get("search").toLowerCase()));
  if (text !== chooser.model.value) return;
  find("#suggestions").replaceChildren(...names.slice(0, 20).map((name) => element("option", { value: first + name })));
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
  if (card.id) {
    offerPrompts(column, card);
    find(".as-chat", column).hidden = !card.classes;
  }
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
    if (!pooling || model === caller.base_model || hasChosenRoute) return;
    form.route.value = RERANK;
    showRoute();
  });
  return column;
}

// The route and the body. A name may have become another kind since the last run.
function requestFor(model, card, column, asked) {
  if (asked.route === RERANK) return rankingRequest(model, column, asked);
  const text = asked.prompt;
  const isChat = card.classes ? find(".as-chat input", column).checked : asked.route !== "completions";
  const messages = isChat && [{ role: "user", content: text }];
  if (card.classes) return [CLASSIFY, { model, ...(messages ? { messages } : { input: text }) }];
  const sampling = { max_tokens: Number(asked.tokens), temperature: Number(asked.temperature) };
  return [asked.route, { model, ...(messages ? { messages } : { prompt: text }), ...sampling }];
}

// The most likely labels first.
async function scores(versions, { probs }, signal) {
  const { classes } = await api.call(`models/${encodeURIComponent(versions)}`, { signal });
  const ranked = probs.map((value, at) => [value, classes.label_names[at]]).sort(([one], [other]) => other - one);
  return ranked.slice(0, MAX_LABELS).map(([value, label]) => `${label}: ${value.toFixed(3)}`).join("\n");
}

async function run(model, column) {
  runs.get(column)?.abort();
  const own = new AbortController();
  runs.set(column, own);
  setUsable(find("#stop"), true);
  for (const part of [".answer", ".ranking", ".refusal", ".timings", ".curl", ".copied"]) setText(find(part, column), "");
  offerRating(column, null);
  // The texts are read at the press, since the request may have to wait.
  const asked = typed();
  const onWait = () => setText(find(".timings", column), "waiting until an answer in another tab has ended");
  const failure = await withConnection(own.signal, onWait, () => answer(model, column, asked, own.signal)).catch((error) => error);
  if (runs.get(column) !== own) return;
  runs.delete(column);
  setUsable(find("#stop"), runs.size > 0);
  if (own.signal.aborted) setText(find(".timings", column), "stopped");
  else if (failure) setText(find(".refusal", column), failure.message);
}

async function answer(model, column, asked, signal) {
  setText(find(".timings", column), "");
  const card = await cardOf(model, column, signal);
  if (asked.route === RERANK) {
    // Most base models rank nothing, and their column cannot be dismissed. So that is said quietly.
    const quietly = (error) => (model === caller.base_model && error.status === 400 ? error.message : Promise.reject(error));
    return setText(find(".timings", column), await rank(model, card, column, asked, signal).catch(quietly));
  }
  const [route, body] = requestFor(model, card, column, asked);
  const started = performance.now();
  const elapsed = () => performance.now() - started;
  const streamed = route === CLASSIFY ? body : { ...body, stream: true, stream_options: { include_usage: true } };
  const reply = await api.request(route, { method: "POST", body: streamed, signal });
  const idle = reply.headers.get("X-Adapter-Activated") === "false" && "not activated: the prompt lacks the invocation";
  const versions = reply.headers.get("X-Adapter-Versions");
  const report = (...facts) => setText(find(".timings", column), [...facts, versions, idle].filter(Boolean).join(" · "));
  if (route === CLASSIFY) {
    const took = Math.round(elapsed());
    const { id, data: [classified] } = await reply.json();
    setText(find(".answer", column), await scores(versions, classified, signal));
    offerRating(column, id);
    return report(`classified ${body.messages ? "as a chat" : "as typed"} in ${took} ms`);
  }
  let firstToken;
  let end;
  let replyId;
  for await (const { id, choices: [choice], usage } of api.events(reply)) {
    signal.throwIfAborted();
    const text = choice?.text ?? choice?.delta.content ?? choice?.delta.reasoning;
    if (text || choice?.finish_reason) firstToken ??= elapsed();
    end ??= choice?.finish_reason;
    replyId = id;
    find(".answer", column).append(text ?? "");
    if (usage) {
      const length = `${usage.completion_tokens} tokens in ${(elapsed() / 1000).toFixed(2)} s`;
      report(`first token ${Math.round(firstToken)} ms`, length, end === "length" && "cut off at the token limit");
    }
  }
  if (!end || end === "abort") throw new Error("the answer is not complete, since the engine was paused or stopped it; run it again");
  offerRating(column, versions && replyId);
}

async function copyCurl(model, column) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  // The key itself stays out of clipboards and shell histories.
  const variable = caller.needs_key && (caller.prefix ? "ADAPTER_SERVER_KEY" : KEY_VARIABLES[caller.role]);
  const key = variable ? ` -H "Authorization: Bearer $${variable}"` : "";
  const hint = variable ? `. It takes your key from $${variable}.` : "";
  const [route, body] = requestFor(model, await cardOf(model, column), column, typed());
  const json = quoted(JSON.stringify(body));
  const line = `curl ${quoted(api.url(route))}${key} -H 'Content-Type: application/json' -d ${json}`;
  const isCopied = await copy(line, find(".curl", column));
  setText(find(".copied", column), `${isCopied ? "Copied" : "Press Ctrl+C"}${hint}`);
}
