// Requests and tokens by day, key and model.

import * as api from "./api.js";
import { counted, find, redraw, setText, tableRow } from "./dom.js";
import { refresh as refreshPage } from "./pages.js";

const COUNTS = ["requests", "prompt_tokens", "completion_tokens"];
const [since, until] = [find("#since"), find("#until")];
since.value = `${new Date().toISOString().slice(0, 8)}01`;
since.onchange = until.onchange = refreshPage;

export async function refresh(signal) {
  const days = [since, until].filter(({ value }) => value).map(({ id, value }) => [id, value]);
  const { data, has_more: hasMore } = await api.call(`usage?${new URLSearchParams(days)}`, { signal });
  redraw(find("#usage"), data, (rows) => rows.map((row) => tableRow(row.day, row.key, row.model, ...COUNTS.map((count) => row[count]))));
  const [requests, prompt, completion] = COUNTS.map((count) => data.reduce((sum, row) => sum + row[count], 0));
  const total = `${counted(requests, "request")}, ${counted(prompt, "prompt token")} and ${counted(completion, "completion token")}`;
  setText(find("#usage-total"), hasMore ? "These are only the first rows. Choose fewer days, or run `adapter-server usage`." : total);
}
