// A browser opens six connections to a server, for all its tabs together. The answers of all tabs
// leave one free, so that the pages stay fresh and no timing includes a wait for a connection.

import { pause } from "./dom.js";

const CONNECTIONS = 6;
const REPLY_MS = 40;
const RETRY_MS = 300;
const channel = new BroadcastChannel("adapter-server-answers");
const tallies = new Map();
let own = 0;

channel.onmessage = ({ data: { question, count } }) => {
  if (count === undefined) channel.postMessage({ question, count: own });
  else tallies.get(question)?.push(count);
};

async function inOtherTabs() {
  const question = Math.random();
  tallies.set(question, []);
  channel.postMessage({ question });
  await pause(REPLY_MS);
  const count = tallies.get(question).reduce((sum, each) => sum + each, 0);
  tallies.delete(question);
  return count;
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
  own += 1;
  try {
    return await work();
  } finally {
    own -= 1;
  }
}
