// The public API: requests, pages and event streams. Paths are relative, to work behind a proxy.

export const MAX_PAGE_SIZE = 1000;
const STORAGE_KEY = "santi.key";
const IDLE_TIMEOUT_MS = 45_000; // The server sends a keep-alive every 15 s.
const RETRY_DELAYS_MS = [200, 500, 1000, 2000, 4000];
const GATEWAY_STATUSES = [502, 503, 504]; // A proxy's responses while the server is down.

/** Emits `locked` on a 401 response, and `change` when data may have changed. */
export const bus = new EventTarget();
export const publishChange = (event) =>
  bus.dispatchEvent(new CustomEvent("change", { detail: event }));

export const hasKey = () => sessionStorage.getItem(STORAGE_KEY) !== null;
export const storeKey = (key) => sessionStorage.setItem(STORAGE_KEY, key);
export const clearKey = () => sessionStorage.removeItem(STORAGE_KEY);

export async function get(path, query, options) {
  return (await sendRequest(path, { query, ...options })).json();
}

/** Fetch one page of a list. `next` is the cursor of the next page, if any. */
export async function fetchPage(path, query) {
  const response = await sendRequest(path, { query });
  const next = response.headers.get("Link")?.match(/[?&]cursor=([\w-]+)/)?.[1];
  return { rows: await response.json(), next };
}

export async function fetchAllRows(path, query) {
  const rows = [];
  for (let cursor = ""; cursor !== undefined; ) {
    const page = await fetchPage(path, { limit: MAX_PAGE_SIZE, ...query, cursor });
    rows.push(...page.rows);
    cursor = page.next;
  }
  return rows;
}

/** Fetch a strand's record without any of its messages. */
export async function fetchStrand(id) {
  return (await get(`strands/${id}`, { limit: 1, from: Number.MAX_SAFE_INTEGER })).strand;
}

export async function sendMutation(method, path, body, options) {
  const result = await (await sendRequest(path, { method, body, ...options })).json();
  publishChange({ type: "resync" });
  return result;
}

export const post = (path, body = {}, options) => sendMutation("POST", path, body, options);

export async function callMailVerb(verb, body) {
  return (await (await sendRequest(`mail/${verb}`, { method: "POST", body })).json()).axi;
}

/**
 * Pass a stream's events to `handle` serially until `signal` aborts. If `handle` throws, the event
 * is requested again. EventSource is unsuitable: it cannot send an Authorization header.
 */
export async function streamEvents(path, signal, handle, onDisconnect = () => {}) {
  let lastId = "";
  let failureCount = 0;
  while (!signal.aborted) {
    try {
      for await (const event of readEvents(path, lastId, signal)) {
        await handle({ ...event.payload, strand: event.strand });
        [lastId, failureCount] = [event.id, 0];
      }
    } catch (error) {
      if (error.status === 404) return onDisconnect(error);
    }
    if (signal.aborted) return;
    onDisconnect();
    const delay = RETRY_DELAYS_MS[Math.min(failureCount++, RETRY_DELAYS_MS.length - 1)];
    await new Promise((resolve) => setTimeout(resolve, delay));
  }
}

async function* readEvents(path, lastId, signal) {
  const connection = new AbortController();
  const disconnect = () => connection.abort();
  signal.addEventListener("abort", disconnect);
  let watchdog = setTimeout(disconnect, IDLE_TIMEOUT_MS);
  try {
    const headers = lastId ? { "Last-Event-ID": lastId } : {};
    const response = await sendRequest(path, { headers, signal: connection.signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let pending = "";
    for (let chunk; !(chunk = await reader.read()).done; ) {
      clearTimeout(watchdog);
      watchdog = setTimeout(disconnect, IDLE_TIMEOUT_MS);
      const lines = chunk.value.split("\n");
      lines[0] = pending + lines[0];
      pending = lines.pop();
      for (const line of lines) {
        if (signal.aborted) return;
        if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
      }
    }
  } finally {
    clearTimeout(watchdog);
    signal.removeEventListener("abort", disconnect);
    disconnect();
  }
}

async function sendRequest(path, { method = "GET", query = {}, body, soul, headers = {}, signal }) {
  const parameters = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const url = `api/v1/${path}${parameters.length ? "?" : ""}${new URLSearchParams(parameters)}`;
  if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(STORAGE_KEY)}`;
  if (soul) headers["x-santi-soul-id"] = soul;
  if (body) headers["Content-Type"] = "application/json";
  const options = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
  const response = await fetch(url, options).catch(() => {
    throw createConnectionError();
  });
  if (response.ok) return response;
  const { status } = response;
  if (status === 401) bus.dispatchEvent(new Event("locked"));
  const fault = await response.json().catch(() => ({}));
  if (!fault.message && GATEWAY_STATUSES.includes(status)) throw createConnectionError();
  throw Object.assign(new Error(fault.message ?? `The server answered ${status}.`), { status });
}

function createConnectionError() {
  const message = "The server cannot be reached. Check that it is running, then try again.";
  return Object.assign(new Error(message), { isConnectionError: true });
}
