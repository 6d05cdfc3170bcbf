// One page of adapters. The server searches and pages, so the catalog's size does not matter here.

import * as api from "./api.js";
import { element, find, focusOn, formatCount, isUsable, kindLabel, setText, setUsable, shares, vectorFacts } from "./dom.js";
import { adapterLink, refresh } from "./pages.js";

const PAGE_SIZE = 50;
const TYPING_MS = 120;
const NUMBER_COLUMNS = [2, 4, 5, 6, 7];
const body = find("#rows");
// The name that each page up to the visible one starts after.
let starts = [""];
let rows = new Map();
let typing;

function go(pages) {
  starts = pages;
  // Until the page has come, which `refreshTable` says.
  for (const button of ["#previous", "#next"]) setUsable(find(button), false);
  refresh();
}

find("#search").oninput = find("#loaded-only").onchange = () => {
  starts = [""];
  clearTimeout(typing);
  typing = setTimeout(go, TYPING_MS, starts);
};
find("#previous").onclick = ({ target }) => isUsable(target) && go(starts.length > 1 ? starts.slice(0, -1) : [""]);
find("#next").onclick = ({ target }) => isUsable(target) && go([...starts, [...rows.keys()].at(-1) ?? ""]);

export async function refreshTable(signal) {
  const search = find("#search").value.trim();
  const loaded = find("#loaded-only").checked;
  const query = new URLSearchParams({ limit: PAGE_SIZE, after: starts.at(-1), search, loaded });
  const reply = await api.request(`adapters?${query}`, { signal });
  const { data, offset, total, has_more: hasMore } = await reply.json();
  if (!data.length && starts.length > 1) {
    starts.pop();
    return refreshTable(signal);
  }
  // Behind Ray Serve, each reply has the counts of one replica.
  const replica = reply.headers.get("X-Adapter-Replica");
  show(data, replica);
  const range = `${formatCount(offset + 1)} to ${formatCount(offset + data.length)} of ${formatCount(total)}`;
  const nothing = search || loaded ? "No adapter matches." : "No adapters yet. Drop a folder here to add one.";
  setText(find("#count"), (total ? range : nothing) + (replica ? ` · traffic of replica ${replica}` : ""));
  offerHistory(data.some(({ name }) => name === search) ? "" : search);
  setUsable(find("#previous"), offset > 0);
  setUsable(find("#next"), hasMore);
}

// A name that was removed is in no list, and still has its history.
function offerHistory(name) {
  Object.assign(find("#to-history"), { href: adapterLink(name), hidden: !name });
  setText(find("#to-history"), `History of “${name}”, if it was removed`);
}

// Rows that stay are not made again or moved, so that they keep the focus.
function show(adapters, replica) {
  const earlier = rows;
  rows = new Map(adapters.map(({ name }) => [name, earlier.get(name) ?? newRow(name)]));
  for (const [name, { line }] of earlier) {
    if (rows.has(name)) continue;
    if (line.contains(document.activeElement)) focusOn(find("#adapters"));
    line.remove();
  }
  adapters.forEach((adapter, at) => {
    const row = rows.get(adapter.name);
    if (body.children[at] !== row.line) body.insertBefore(row.line, body.children[at] ?? null);
    const { requests, active, waiting } = adapter.use;
    const place = adapter.residency ?? "refused";
    const texts = [
      kindLabel(adapter.kind) + (adapter.pooling ? ` (${adapter.pooling}, ${adapter.dimensions})` : "") + (adapter.shared ? ", shared" : ""),
      (adapter.is_transient ? "transient" : shares(adapter.traffic)) || (adapter.version ?? (adapter.kind ? "staged" : "")),
      adapter.error && adapter.kind ? `${place}, has an error` : place,
      formatCount(requests),
      rate(row.samples, replica, requests),
      active - waiting || "",
      waiting || "",
    ];
    texts.forEach((text, column) => setText(row.line.cells[column + 1], text));
    row.line.cells[1].title = vectorFacts(adapter).join(" · ");
    row.line.cells[3].dataset.place = adapter.error ? "refused" : place;
  });
}

function newRow(name) {
  const cells = Array.from({ length: 8 }, (_, at) => element("td", { className: NUMBER_COLUMNS.includes(at) ? "number" : "" }));
  cells[0].append(element("a", { href: adapterLink(name) }, name));
  return { line: element("tr", {}, ...cells), samples: new Map() };
}

// Over the replica's last few replies.
function rate(samples, replica, requests) {
  const now = performance.now();
  const recent = [...(samples.get(replica) ?? []).slice(-3), { requests, now }];
  samples.set(replica, recent);
  const perSecond = (1000 * (requests - recent[0].requests)) / (now - recent[0].now);
  return perSecond > 0 ? perSecond.toFixed(1) : "";
}
