// One adapter: its versions side by side, the changes to them, and its history.

import * as api from "./api.js";
import { confirming, counted, element, find, formatCount, formatTime, kindLabel, redraw, setText, vectorFacts, versionNames } from "./dom.js";
import { refreshHistory } from "./history.js";
import { change } from "./pages.js";

const title = find("#details-title");

export function enter(name) {
  setText(title, name);
  find("#details").hidden = true;
  title.focus();
}

export async function refresh(signal, name) {
  const reply = await api.request(api.adapterRoute(name), { signal });
  const adapter = await reply.json();
  await refreshHistory(signal, name);
  const { warnings, error, versions, etag } = adapter;
  const replica = reply.headers.get("X-Adapter-Replica");
  setText(find("#facts"), facts(adapter));
  setText(find("#counted"), `Requests are counted since ${replica ? `replica ${replica}` : "the server"} started.`);
  redraw(find("#notes"), [warnings, error], () => [
    ...warnings.map((text) => element("p", { className: "warning" }, text)),
    ...(error ? [element("p", { className: "refusal" }, error)] : []),
  ]);
  // The controls are made for one state of one name, and their changes apply to no other.
  redraw(find("#versions"), [name, etag, adapter.digest], () => versions.toReversed().map((version) => card(adapter, version)));
  redraw(find("#release"), [name, etag, adapter.digest], () => (versions.length ? controls(adapter) : []));
  for (const { version, use } of versions) {
    const latency = use.first_token_ms === null ? "" : ` · first token ${Math.round(use.first_token_ms)}\u00a0ms`;
    setText(find(`#versions [data-version="${version}"] .use`), `${counted(use.requests, "request")} · ${counted(use.errors, "error")}${latency}`);
  }
  find("#details").hidden = false;
}

function button(text, ariaLabel, work, className = "") {
  const made = element("button", { type: "button", ariaLabel, className }, text);
  made.onclick = () => change(made, work);
  return made;
}

function dangerous(text, question, work) {
  const made = element("button", { type: "button", className: "danger" }, text);
  return confirming(made, question, () => change(made, work));
}

async function send({ name, etag }, method, ending, body) {
  const reply = await api.call(api.adapterRoute(name) + ending, { method, body, etag });
  title.focus();
  return reply;
}

function card(adapter, { version, kind, digest, created_at: createdAt, origin, staged, labels, source, added_by: addedBy }) {
  const { name, aliases, traffic } = adapter;
  const isCurrent = version === adapter.version;
  const isSplit = Object.keys(traffic).length > 0;
  const share = isSplit ? (traffic[version] ?? 0) : isCurrent ? 100 : 0;
  const own = Object.keys(aliases).filter((alias) => aliases[alias] === version);
  const tags = [isCurrent && "current", staged && "staged", ...own.map((alias) => `@${alias}`)].filter(Boolean);
  const now = (reply) => `${name} is now at version ${reply.version}.`;
  const promote = async () => now(await send(adapter, "PATCH", "", { current: version }));
  const rollBack = async () => now(await send(adapter, "POST", "/rollback", { version }));
  const retire = async () => {
    await send(adapter, "DELETE", `@${version}`);
    return `Retired ${name}@${version}.`;
  };
  const actions = [
    !isCurrent && !staged && version < adapter.version
      ? button("Roll back", `Roll back to version ${version}`, rollBack)
      : !isCurrent && button("Promote", `Promote version ${version}`, promote),
    ...(kind === "pair" ? ["weights", "prompt"] : [""]).map((part) =>
      button(`Export ${part}`, `Export version ${version} ${part}`.trim(), () => download(`${name}@${version}`, part)),
    ),
    !(isCurrent || share || own.length) && dangerous("Retire", `Confirm: retire version ${version}`, retire),
  ];
  const input = element("input", { type: "number", min: 0, max: 100, step: "any", value: share, ariaLabel: `Share of version ${version}` });
  const made = element(
    "article",
    { className: "card", ariaLabel: `Version ${version}` },
    element("div", { className: "bar" }, element("h3", {}, `Version ${version}`), ...tags.map((tag) => element("span", { className: `tag ${tag}` }, tag))),
    element("p", {}, element("strong", {}, `${share}% of the traffic`)),
    element("p", { className: "use" }),
    ...Object.entries(labels).map(([key, text]) => element("p", {}, element("span", { className: "quiet" }, `${key}: `), text)),
    element("p", { className: "quiet fill" }, `${kindLabel(kind)} ${digest.slice(0, 12)}, added ${formatTime(createdAt)} by ${addedBy ?? origin}${source ? ` from ${source}` : ""}`),
    ...(adapter.pooling || kind === "embedder" ? [] : [element("label", { className: "changes" }, "Share in a split, %", input)]),
    element("div", { className: "bar changes" }, ...actions.filter(Boolean)),
  );
  made.dataset.version = version;
  return made;
}

function controls(adapter) {
  const { name, traffic } = adapter;
  const split = async () => {
    const shares = [...find("#versions").querySelectorAll("input")].map((input) => [input.closest("article").dataset.version, input.valueAsNumber || 0]);
    const reply = await send(adapter, "PATCH", "", { traffic: Object.fromEntries(shares) });
    return Object.keys(reply.traffic).length ? `The traffic of ${name} is split.` : `Version ${reply.version} has all the traffic.`;
  };
  const endSplit = async () => `Version ${(await send(adapter, "PATCH", "", { traffic: null })).version} has all the traffic.`;
  const remove = async () => {
    const { dropped_versions: dropped } = await send(adapter, "DELETE", "");
    location.hash = "#adapters";
    return dropped.length ? `Removed ${name}. This deleted ${versionNames(name, dropped)}.` : `Removed ${name}.`;
  };
  const whyNoSplit = `An embedder is never split, since vectors of two versions must not share an index. Build a new index with ${name}@N, and then promote that version.`;
  return [
    ...(adapter.pooling ? [] : [button("Apply shares", null, split, "primary")]),
    ...(Object.keys(traffic).length ? [button("End split", null, endSplit)] : []),
    element("p", { className: "quiet fill" }, adapter.pooling ? whyNoSplit : ""),
    dangerous("Remove", "Confirm: remove every version", remove),
  ];
}

// A plain link could not send the key.
async function download(model, part) {
  const reply = await api.request(api.adapterRoute(model, "exports") + (part && `?part=${part}`));
  const href = URL.createObjectURL(await reply.blob());
  element("a", { href, download: `${[model.replace(/[/:]/g, "_").replace("@", "-"), part].filter(Boolean).join("-")}.zip` }).click();
  URL.revokeObjectURL(href);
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
    adapter.is_text_only && "for text alone",
    adapter.keep_loaded && "kept loaded",
    adapter.is_transient && "a transient load on one replica",
    parts && `made from ${parts}`,
  ]
    .filter(Boolean)
    .join(" · ");
}
