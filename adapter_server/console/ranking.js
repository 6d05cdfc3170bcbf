// The playground's view of embedders and rerankers: texts in their order of fit to one query.

import * as api from "./api.js";
import { counted, element, find, redraw } from "./dom.js";

export const RERANK = "../rerank";
const EMBED = "embeddings";

// A column's choice of saved prompts. Each choice is named after the prompt that it starts with.
export function offerPrompts(column, card) {
  const names = (card.pooling && card.prompt_names) || [];
  find(".prompts", column).hidden = !names.length;
  for (const choice of column.querySelectorAll(".prompts select")) {
    redraw(choice, names, () => [
      element("option", { value: "" }, "(default)"),
      ...names.map((name) => element("option", { value: name, selected: name === choice.name }, name)),
    ]);
  }
}

const promptOf = (column, side) => find(`.prompts [name="${side}"]`, column).value || undefined;

// The route and the body. With a choice of prompts it is the one for the texts, and the query follows.
export function rankingRequest(model, column, { prompt, texts }) {
  const lines = texts.split("\n").filter((line) => line.trim());
  if (find(".prompts", column).hidden) return [RERANK, { model, query: prompt, documents: lines }];
  return [EMBED, { model, input: lines, prompt_name: promptOf(column, "document") }];
}

// Draws the ranking, and gives the facts to report with it.
export async function rank(model, card, column, asked, signal) {
  const [route, body] = rankingRequest(model, column, asked);
  const query = { input: asked.prompt, prompt_name: promptOf(column, "query") };
  const reply = await api.call(route, { method: "POST", body, signal });
  // From the version that read the texts, whatever has been promoted since.
  const embedQuery = async () => (await api.call(EMBED, { method: "POST", body: { model: reply.model, ...query }, signal })).data[0].embedding;
  const vector = card.classes ? null : await embedQuery();
  const scored =
    route === RERANK
      ? reply.results.map(({ index, relevance_score: score }) => [score, body.documents[index]])
      : reply.data.map(({ index, embedding }) => [cosine(vector, embedding), body.input[index]]);
  signal.throwIfAborted();
  const item = ([score, text]) => element("li", {}, element("strong", { className: "number" }, score.toFixed(3)), element("span", {}, text));
  find(".ranking", column).replaceChildren(...scored.sort(([one], [other]) => other - one).map(item));
  return [...(vector ? ["cosine similarity", counted(vector.length, "dimension")] : ["relevance"]), reply.model].join(" · ");
}

function cosine(one, other) {
  const dot = (left, right) => left.reduce((sum, value, at) => sum + value * right[at], 0);
  return dot(one, other) / (Math.sqrt(dot(one, one) * dot(other, other)) || 1);
}
