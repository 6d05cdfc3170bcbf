// The server's public routes.

const KEY = "adapter-server-key";

export const url = (route) => new URL(`../v1/${route}`, import.meta.url).href;
export const hasKey = () => sessionStorage.getItem(KEY) !== null;

// Keeps the key only if the admin routes take it.
export async function useKey(key) {
  await request("slots", { key });
  sessionStorage.setItem(KEY, key);
}

export function adapterRoute(name) {
  // A browser would resolve these, and so send the request to another name.
  if (name.split("/").some((part) => /^\.*$/.test(part))) {
    throw new Error("this cannot name an adapter; put a letter or digit first and after each /");
  }
  return `adapters/${name.split("/").map(encodeURIComponent).join("/")}`;
}

// `body` is a form, or is sent as JSON. A refusal is thrown, with its `status`.
export async function request(route, { method = "GET", body, signal, key = sessionStorage.getItem(KEY) } = {}) {
  const headers = {};
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const reply = await fetch(url(route), { method, headers, body, signal }).catch((error) => {
    throw signal?.aborted ? error : new Error("the server does not answer; check that it runs");
  });
  if (reply.ok) return reply;
  const refusal = await reply.json().catch(() => null);
  const message = refusal?.error?.message ?? `the server answered with status ${reply.status}`;
  throw Object.assign(new Error(message), { status: reply.status });
}

export const call = async (route, options) => (await request(route, options)).json();

// The events of a streamed reply. Throws if it reports an error or breaks off.
export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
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
