// A card for each version of an adapter. The oldest comes first, so that a new one moves no other.

import * as api from "./api.js";
import { button, dangerous } from "./buttons.js";
import { counted, element, find, formatTime, kindLabel, save, setText } from "./dom.js";
import { fetching } from "./pages.js";
import { send } from "./shown.js";

export const notes = ({ warnings, error }) => [
  ...warnings.map((text) => element("p", { className: "warning" }, text)),
  ...(error ? [element("p", { className: "refusal" }, error)] : []),
];

export function versionCard(adapter, described) {
  const { version, kind, digest, created_at: createdAt, origin, staged, source, added_by: addedBy } = described;
  const { aliases, traffic } = adapter;
  const isCurrent = version === adapter.version;
  const share = Object.keys(traffic).length ? (traffic[version] ?? 0) : isCurrent ? 100 : 0;
  const own = Object.keys(aliases).filter((alias) => aliases[alias] === version);
  const states = [isCurrent && "current", staged && "staged"].filter(Boolean).map((state) => element("span", { className: `tag ${state}` }, state));
  const input = element("input", { type: "number", min: 0, max: 100, step: "any", defaultValue: share, ariaLabel: `Share of version ${version}` });
  input.setAttribute("form", "release");
  const made = element(
    "article",
    { className: "card", ariaLabel: `Version ${version}` },
    element("div", { className: "bar" }, element("h3", {}, `Version ${version}`), ...states),
    element("p", {}, element("strong", {}, `${share}% of the traffic`)),
    element("p", { className: "use" }),
    ...notes(described),
    ...own.map((alias) => element("p", {}, element("span", { className: "tag" }, `@${alias}`), aliasRemover(alias))),
    ...Object.entries(described.labels).map(([key, text]) => element("p", {}, element("span", { className: "quiet" }, `${key}: `), text, labelRemover(version, key))),
    element("p", { className: "quiet fill" }, `${kindLabel(kind)} ${digest.slice(0, 12)}, added ${formatTime(createdAt)} by ${addedBy ?? origin}${source ? ` from ${source}` : ""}`),
    ...(adapter.pooling || kind === "embedder" ? [] : [element("label", { className: "changes" }, "Share in a split, %", input)]),
    element("div", { className: "bar changes" }, ...actions(adapter, described, !(isCurrent || share || own.length))),
  );
  made.dataset.version = version;
  return made;
}

// These change with every request, so they are written into the cards that are there.
export function showUse({ versions }, replica) {
  for (const { version, use, feedback } of versions) {
    const line = find(`#versions [data-version="${version}"] .use`);
    const rated = feedback?.count ? ` · feedback ${Number(feedback.mean.toPrecision(3))} from ${counted(feedback.count, "score")}` : "";
    if (!line) continue;
    setText(line, `${counted(use.requests, "request")} · ${counted(use.errors, "error")} since ${replica ? `replica ${replica}` : "the server"} started${rated}`);
  }
}

function actions({ name, version: current }, { version, kind, staged }, mayRetire) {
  const now = (reply) => `${name} is now at version ${reply.version}.`;
  const retire = async () => {
    await send("DELETE", `@${version}`);
    return `Retired ${name}@${version}.`;
  };
  const release =
    !staged && version < current
      ? button(`Roll back to version ${version}`, async () => now(await send("POST", "/rollback", { version })))
      : button(`Promote version ${version}`, async () => now(await send("PATCH", "", { current: version })));
  return [
    ...(version === current ? [] : [release]),
    ...(kind === "pair" ? ["weights", "prompt"] : [""]).map((part) => exporter(name, version, part)),
    ...(mayRetire ? [dangerous("Retire", `Confirm: retire version ${version}`, retire)] : []),
  ];
}

// Requests that name the alias fail once it is gone, so it takes a second press.
function aliasRemover(alias) {
  const made = dangerous("Remove alias", `Confirm: remove the alias ${alias}`, () => send("PATCH", "", { aliases: { [alias]: null } }).then(() => `Removed the alias ${alias}.`));
  made.classList.add("small", "changes");
  return made;
}

function labelRemover(version, key) {
  const ariaLabel = `Remove the label ${key} of version ${version}`;
  const remove = () => send("PATCH", `@${version}`, { labels: { [key]: null } }).then(() => `Removed the label ${key}.`);
  return button("×", remove, { ariaLabel, title: ariaLabel, className: "small changes" });
}

// A plain link could not send the key.
function exporter(name, version, part) {
  const made = element("button", { type: "button", ariaLabel: `Export version ${version} ${part}`.trim() }, `Export ${part}`);
  made.onclick = () =>
    fetching(made, async () => {
      const reply = await api.request(api.adapterRoute(`${name}@${version}`, "exports") + (part && `?part=${part}`));
      save(await reply.blob(), `${[name.replace(/[/:]/g, "_"), version, part].filter(Boolean).join("-")}.zip`);
    });
  return made;
}
