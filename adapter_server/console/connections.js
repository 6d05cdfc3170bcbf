// A browser opens six connections to a server, for all its tabs together. The answers of all tabs
// leave one free, so that the pages stay fresh and no timing includes a wait for a connection.

import { pause } from "./dom.js";

const CONNECTIONS = 6;
const REPLY_MS = 40;
const RETRY_MS = 300;
// A busy tab replies late, and keeps its last count. One that is silent for this long has crashed.
const SILENCE_MS = 5000;
const channel = new BroadcastChannel("adapter-server-answers");
const id = Math.random();
// By id, each other tab's count, and since when it owes a reply.
const others = new Map();
let own = 0;

const tell = (count, asks = false) => channel.postMessage({ id, count, asks });

channel.onmessage = ({ data }) => {
  others.set(data.id, { count: data.count });
  if (data.asks) tell(own);
};
addEventListener("pagehide", () => tell(0));
tell(own, true);

async function inOtherTabs() {
  for (const tab of others.values()) tab.askedAt ??= performance.now();
  tell(own, true);
  await pause(REPLY_MS);
  for (const [key, { askedAt }] of others) if (performance.now() - askedAt > SILENCE_MS) others.delete(key);
  return [...others.values()].reduce((sum, { count }) => sum + count, 0);
}

// Two tabs may have taken the last ones at the same moment.
export const areAllBusy = async () => (await inOtherTabs()) + own >= CONNECTIONS;

export async function withConnection(signal, onWait, work) {
  while ((await inOtherTabs()) + own >= CONNECTIONS - 1) {
    signal.throwIfAborted();
    onWait();
    await pause(RETRY_MS);
  }
  signal.throwIfAborted();
  tell((own += 1));
  try {
    return await work();
  } finally {
    tell((own -= 1));
  }
}
