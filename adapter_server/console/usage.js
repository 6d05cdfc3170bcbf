// Requests and tokens by day, tenant, key and model.

import * as api from "./api.js";
import { counted, element, find, formatCount, isUsable, redraw, save, setText, setUsable, tableRow } from "./dom.js";
import { complain, complaintAbout } from "./forms.js";
import { fetching, refresh as refreshPage } from "./pages.js";

const PAGE_SIZE = 200;
const COUNTS = ["requests", "prompt_tokens", "completion_tokens"];
const COLUMNS = ["day", "prefix", "key", "model", ...COUNTS];
const [since, until, tenant] = ["#since", "#until", "#tenant"].map((id) => find(id));
const [previous, next, csv] = ["#usage-previous", "#usage-next", "#usage-csv"].map((id) => find(id));
let offset = 0;

since.value = `${new Date().toISOString().slice(0, 8)}01`;
since.onchange = until.onchange = tenant.onchange = () => go(0);
previous.onclick = () => isUsable(previous) && go(Math.max(offset - PAGE_SIZE, 0));
next.onclick = () => isUsable(next) && go(offset + PAGE_SIZE);
csv.onclick = () => fetching(csv, download);

function go(to) {
  offset = to;
  for (const button of [previous, next]) setUsable(button, false);
  refreshPage();
}

const tenantName = (prefix) => prefix || "(no tenant)";

// What is wrong with a day, or "".
function faultOf(day) {
  if (!day.validity.valid) return "give a whole date, whose year has four digits";
  return day === until && since.validity.valid && day.value && day.value < since.value ? "this day comes before the first one" : "";
}

function read(options, signal) {
  const days = [since, until].filter(({ value }) => value).map(({ id, value }) => [id, value]);
  const chosen = tenant.value === "*" ? {} : { tenant: tenant.value };
  return api.call(`usage?${new URLSearchParams({ ...Object.fromEntries(days), ...chosen, ...options })}`, { signal });
}

export async function refresh(signal) {
  for (const day of [since, until]) if (Boolean(faultOf(day)) !== day.hasAttribute("aria-invalid")) complain(day, faultOf(day));
  const isValid = ![since, until].some(faultOf);
  const { data, totals, has_more: hasMore } = isValid ? await read({ offset, limit: PAGE_SIZE, totals: true }, signal) : { data: [], totals: [] };
  redraw(find("#usage"), data, (rows) => rows.map((row) => tableRow(...COLUMNS.map((column) => row[column]))));
  redraw(find("#subtotals"), totals, (rows) => rows.map((row) => tableRow(tenantName(row.prefix), ...COUNTS.map((count) => row[count]))));
  // A choice is never taken away, so that the one that was made stays.
  const offered = new Set([...tenant.options].map(({ value }) => value));
  tenant.append(...totals.filter(({ prefix }) => !offered.has(prefix)).map(({ prefix }) => element("option", { value: prefix }, tenantName(prefix))));
  const [requests, prompt, completion] = COUNTS.map((count) => totals.reduce((sum, row) => sum + row[count], 0));
  const total = `${counted(requests, "request")}, ${counted(prompt, "prompt token")} and ${counted(completion, "completion token")}`;
  setText(find("#usage-total"), isValid ? total : "Correct the days to see their usage.");
  setText(find("#usage-count"), data.length ? `Rows ${formatCount(offset + 1)} to ${formatCount(offset + data.length)}` : "");
  setUsable(previous, offset > 0);
  setUsable(next, Boolean(hasMore));
}

async function download() {
  for (const day of [since, until].filter(faultOf)) throw complaintAbout(day, faultOf(day));
  // A row that is new meanwhile shifts the pages, so one may come twice.
  const rows = new Map();
  for (let [at, hasMore] = [0, true]; hasMore; ) {
    const page = await read({ offset: at });
    for (const row of page.data) rows.set(JSON.stringify([row.day, row.prefix, row.key, row.model]), row);
    [at, hasMore] = [at + page.data.length, page.has_more];
  }
  const lines = [...rows.values()].map((row) => [row.day, ...[row.prefix, row.key, row.model].map(textCell), ...COUNTS.map((count) => row[count])]);
  const text = [["day", "tenant", "key", "model", ...COUNTS], ...lines].map((cells) => `${cells.join(",")}\r\n`).join("");
  save(new Blob(["\ufeff", text], { type: "text/csv" }), "usage.csv");
}

// A spreadsheet would run a cell that starts like a formula, and rewrite one that looks like a
// number or a date. An apostrophe in front keeps it a text.
function textCell(text) {
  const isMisread = /^\s*[=+\-@]|^[\t\r]|^\d[\d.,:/eE+-]*$|^(true|false)$/i.test(text);
  return `"${isMisread ? "'" : ""}${text.replaceAll('"', '""')}"`;
}
