// A strand's display name: its name, or else its label, or else the start of its first message.

import { bus, get } from "../api.js";
import { escapeControls, shortenId } from "../format.js";
import { useLiveQuery } from "../hooks.js";
import { html } from "../ui.js";

const CACHE_LIFETIME_MS = 20_000;
const MAX_TITLE_CHARS = 100;
const lookups = new Map(); // Promises of display names, by strand id.
let queue = Promise.resolve(); // Serializes lookups, so a long list sends one request at a time.
bus.addEventListener("change", ({ detail }) => detail.type === "resync" && lookups.clear());

/** `strand` is the record, if the caller has it. Only a list's records have a `title`. */
export function StrandName({ id, strand }) {
  const knownName = strand && formatStrandName(strand, strand.title);
  const load = async () => (knownName ? null : lookUpName(id));
  const { data } = useLiveQuery(load, [id, Boolean(knownName)]);
  return escapeControls(knownName ?? data ?? shortenId(id));
}

export function StrandLink({ id }) {
  return html`<a class="clip" href="#/strands/${id}"><${StrandName} id=${id} /></a>`;
}

export function formatStrandName({ name, label, parent, next }, title) {
  if (name || label) return name || label;
  if (title) return parent ? `Fork: ${title}` : title;
  return next === 1 ? "New strand" : null;
}

function lookUpName(id) {
  if (!lookups.has(id)) {
    lookups.set(id, (queue = queue.then(() => fetchName(id)).catch(() => null)));
    setTimeout(() => lookups.delete(id), CACHE_LIFETIME_MS);
  }
  return lookups.get(id);
}

async function fetchName(id) {
  const { strand, messages } = await get(`strands/${id}`, { limit: 1 });
  const text = messages[0]?.text.trim().slice(0, 10 * MAX_TITLE_CHARS).replace(/\s+/g, " ");
  const isTruncated = text?.length > MAX_TITLE_CHARS;
  return formatStrandName(strand, isTruncated ? `${text.slice(0, MAX_TITLE_CHARS - 1)}…` : text);
}
