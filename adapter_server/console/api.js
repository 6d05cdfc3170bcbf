// The server's public routes.

const KEY = "adapter-server-key";
// In place of an `etag`, for a name that must not exist yet.
export const NEW_NAME = Symbol();
export const NO_ANSWER = "the server does not answer; check that it runs";

export const url = (route) => new URL(`../v1/${route}`, import.meta.url).href;

// Keeps the key only if the server knows it.
export async function useKey(key) {
  const { name } = await call("caller", { key }).catch((error) => {
    if (error.status !== 401 || error.message.startsWith("this key")) throw error;
    return { name: "anonymous" };
  });
  if (name === "anonymous") throw Object.assign(new Error("that is not this server's key"), { status: 401 });
  keepKey(key);
}

export const keepKey = (key) => sessionStorage.setItem(KEY, key);

export function adapterRoute(name, kind = "adapters") {
  // A browser would resolve these, and so send the request to another name.
  if (name.split("/").some((part) => /^\.*$/.test(part))) {
    throw Object.assign(new Error("this cannot name an adapter; put a letter or digit first and after each /"), { status: 400 });
  }
  return `${kind}/${name.split("/").map(encodeURIComponent).join("/")}`;
}

function headersFor({ key = sessionStorage.getItem(KEY), etag }) {
  const bearer = key && `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const condition = etag === NEW_NAME ? { "If-None-Match": "*" } : etag && { "If-Match": etag };
  return { ...(key && { Authorization: bearer }), ...condition };
}

// An error without a `status` means that no server answered.
function refusal(status, body) {
  const message = body?.error?.message;
  if (!message && status >= 500) return new Error(`the server does not answer, and a proxy gives status ${status}`);
  const { param: field, complaint } = body?.error ?? {};
  return Object.assign(new Error(message ?? `the server answered with status ${status}`), { status, field, complaint });
}

// `body` is sent as JSON. With `etag`, a change is made only to the state that the user saw.
export async function request(route, { method = "GET", body, signal, ...options } = {}) {
  const headers = { ...headersFor(options), ...(body && { "Content-Type": "application/json" }) };
  const reply = await fetch(url(route), { method, headers, body: JSON.stringify(body), signal }).catch(brokenOff);
  if (!reply.ok) throw refusal(reply.status, await reply.json().catch(() => null));
  return reply;
}

export const call = async (route, options) => (await request(route, options)).json().catch(brokenOff);

function brokenOff(error) {
  throw ["AbortError", "TimeoutError"].includes(error.name) ? error : new Error(NO_ANSWER);
}

// Only XMLHttpRequest tells how far an upload is.
export function upload(route, form, { signal, onProgress, onSent, ...options }) {
  return new Promise((resolve, reject) => {
    const sent = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    sent.open("PUT", url(route));
    for (const header of Object.entries(headersFor(options))) sent.setRequestHeader(...header);
    sent.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
    sent.upload.onload = onSent;
    sent.onload = () => (sent.status === 200 ? resolve(sent.response) : reject(refusal(sent.status, sent.response)));
    // A browser will not upload a file that has changed since it was chosen.
    sent.onerror = () => reject(new Error(`${NO_ANSWER}, or give the folder again`));
    sent.onabort = () => reject(signal.reason);
    signal.onabort = () => sent.abort();
    signal.throwIfAborted();
    sent.send(form);
  });
}

// The events of a streamed reply. Throws if it reports an error or breaks off.
export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(brokenOff);
  let unfinished = "";
  for (let part = await next(); !part.done; part = await next()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("the answer broke off; run it again");
}
