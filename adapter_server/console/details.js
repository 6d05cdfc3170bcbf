// An adapter's page: its controls, the evidence on its versions, and its history.

import * as api from "./api.js";
import { element, find, formatCount, setText, vectorFacts } from "./dom.js";
import { showEvidence } from "./evidence.js";
import { refreshHistory } from "./history.js";
import { nameAliasButton } from "./naming.js";
import { releaseControls, rolloutCard } from "./release.js";
import { follow, forget, showWith, shown } from "./shown.js";
import { notes, showUse, versionCard } from "./versions.js";

const title = find("#details-title");

showWith((adapter) => [
  element("p", { id: "facts", className: "quiet" }, facts(adapter)),
  // The name's own notes are those of its current version, but for a watched folder's refusal.
  element("div", { id: "notes" }, ...notes({ warnings: [], error: !adapter.versions.some(({ error }) => error === adapter.error) && adapter.error })),
  ...(adapter.rollout ? [rolloutCard(adapter)] : []),
  element("div", { id: "versions" }, ...adapter.versions.map((version) => versionCard(adapter, version))),
  ...(adapter.versions.length ? [releaseControls(adapter)] : []),
]);

export const leave = forget;

export function enter(name) {
  setText(title, name);
  setText(find("#gone"), "");
  find("#details").hidden = find("#adapter-history").hidden = true;
  title.focus();
}

export async function refresh(signal, name) {
  const route = api.adapterRoute(name);
  const reply = await api.request(route, { signal }).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
  const adapter = await reply?.json() ?? null;
  const timeline = adapter?.etag ? await api.call(api.adapterRoute(name, "figures"), { signal }) : { data: [] };
  const hasHistory = await refreshHistory(signal, name);
  signal.throwIfAborted();
  follow(adapter);
  nameAliasButton();
  if (adapter) {
    showUse(adapter, reply.headers.get("X-Adapter-Replica"));
    showEvidence(adapter, timeline);
  }
  setText(find("#gone"), shown ? "" : hasHistory ? "This name has been removed or unloaded." : "No adapter has this name, and there is no history of one.");
  if (!shown && find("#details").contains(document.activeElement)) title.focus();
  find("#details").hidden = !shown;
  find("#naming").hidden = !shown?.etag;
  find("#adapter-history").hidden = !hasHistory;
}

function facts(adapter) {
  const { peft_type: type, rank, virtual_tokens: tokens, size_bytes: size, made_from: parts } = adapter;
  return [
    type,
    rank && `rank ${rank}`,
    tokens && `${tokens} virtual tokens`,
    size && `${formatCount(Math.ceil(size / 1024))} KiB`,
    adapter.has_chat_template && "its own chat template",
    adapter.has_tokenizer && "its own tokenizer",
    adapter.vocabulary && `${formatCount(adapter.vocabulary)} token ids`,
    adapter.label_names && `labels: ${adapter.label_names.join(", ")}`,
    ...vectorFacts(adapter),
    adapter.invocation_tokens && `activated by the tokens ${adapter.invocation_tokens.join(", ")}`,
    adapter.has_tower && "a trained vision tower",
    adapter.is_text_only && "for text alone",
    adapter.shared && "shared with every tenant",
    adapter.keep_loaded && "kept loaded",
    adapter.is_transient && "a transient load on one replica",
    parts && `made from ${parts}`,
  ]
    .filter(Boolean)
    .join(" · ");
}
