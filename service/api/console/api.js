// The page's address, and calls to the service.

// Without a password that the page's own address may hold, which fetch refuses.
export const ROOT = new URL("./", location.origin + location.pathname);
export const query = Object.fromEntries(new URLSearchParams(location.search));
export const pool = query.pool || "default";

const TIMEOUT_MS = 20000;

export class Refusal extends Error {
  constructor(status, { code, detail }) {
    super(detail);
    Object.assign(this, { status, code });
  }
}

function search(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return `?${new URLSearchParams(given)}`;
}

// The address of a view of this pool.
export const address = (parameters = {}) => search({ pool, ...parameters });

// The path of one workflow or machine. A browser would read "." and ".." as steps in a path.
export const pathOf = (kind, id) =>
  /^\.\.?$/.test(id) ? `${kind}%2F${id}` : `${kind}/${encodeURIComponent(id)}`;

async function call(path, parameters, options) {
  const answer = await fetch(new URL(path + address(parameters), ROOT), {
    ...options,
    redirect: "manual",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (answer.type === "opaqueredirect") {
    throw new Refusal(307, { code: "pool_elsewhere", detail: "Another replica has this pool now." });
  }
  const body = await answer.json();
  if (!answer.ok) throw new Refusal(answer.status, body);
  return body;
}

export const get = (path, parameters) => call(path, parameters);

// Sends one event, and returns why the service ignored it, if it did.
export async function report(event, key) {
  const headers = { "Content-Type": "application/json" };
  // A header is bytes, and the service compares a key in UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  // A browser forgets the page's password at any 401, so the key is first tried without it. That
  // also leaves out the cookies that a proxy may need, so any other failure is passed over.
  if (key) {
    await call("access", {}, { headers, credentials: "omit" }).catch((error) => {
      if (error.code === "unauthorized") throw error;
    });
  }
  const body = JSON.stringify({ events: [event] });
  return (await call("events", {}, { method: "POST", headers, body })).ignored[0]?.reason;
}
