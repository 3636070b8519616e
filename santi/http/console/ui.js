// Components shared by the views.

import { useAction } from "./actions.js";
import { escapeControls, formatEnum, formatRelativeTime, formatSoulName } from "./format.js";
import htm from "./vendor/htm.js";
import { createContext, h } from "./vendor/preact.js";
import { useContext, useState } from "./vendor/preact-hooks.js";

function escapeChildren(child) {
  if (Array.isArray(child)) return child.map(escapeChildren);
  return typeof child === "string" ? escapeControls(child) : child;
}

export const html =
  htm.bind((type, props, ...children) => h(type, props, ...escapeChildren(children)));

/** The records of all souls, which the application shell loads. */
export const AllSouls = createContext([]);

const MAX_SHORT_TEXT_CHARS = 24; // Fits on one line at any width.
const MAX_SUMMARY_CHARS = 300;
const ICONS = {
  overview: "M3 13h5l1.5 3h5l1.5-3h5M3 13l3-8h12l3 8v6H3z",
  strands: "M4 5h16v11H10l-4 4v-4H4z",
  souls: "M12 4a4 4 0 1 0 0 8 4 4 0 0 0 0-8M4.5 20a7.5 5 0 0 1 15 0",
  jobs: "M3 5h18v14H3zM7 10l3 2.5L7 15M13 15h4",
  schedules: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18M12 7v5l3 2",
  mail: "M3 5h18v14H3zM3 7l9 6 9-6",
  usage: "M5 20v-8M12 20V4M19 20V9",
  back: "M15 5l-7 7 7 7",
  lock: "M5 11h14v9H5zM8 11V8a4 4 0 0 1 8 0v3",
  more: "M5 11v2M12 11v2M19 11v2",
  close: "M7 7l10 10M17 7L7 17",
  attach: "M20 11l-8 8a5 5 0 0 1-7-7l8-8a3.5 3.5 0 0 1 5 5l-8 8a1.5 1.5 0 0 1-2-2l7-7",
  file: "M6 3h8l4 4v14H6zM14 3v4h4",
  directory: "M3 5h6l2 3h10v11H3zM12 11v5M9.5 13.5h5",
  check: "M5 13l4 4L19 7",
  search: "M11 4a7 7 0 1 0 0 14 7 7 0 0 0 0-14M16 16l4 4",
};

const TONES = {
  live: ["running", "dispatching", "submitting", "accepted", "cancelling"],
  good: ["confirmed", "succeeded", "resolved_applied"],
  warn: ["waiting", "held", "unknown", "needs_approval", "needs_you"],
  bad: ["failed", "timed_out", "denied"],
};

export function Icon({ name }) {
  return html`<svg class="icon" viewBox="0 0 24 24" aria-hidden="true">
    <path d=${ICONS[name]} />
  </svg>`;
}

export function StateBadge({ name, label = formatEnum(name) }) {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(name)) ?? "";
  return html`<span class="state ${tone}">${label}</span>`;
}

export function RelativeTime({ at }) {
  return html`
    <time dateTime=${at} title=${new Date(at).toLocaleString()}>${formatRelativeTime(at)}</time>`;
}

/** One line of `text`, which opens to all of it. */
export function ExpandableText({ text }) {
  if (text.length <= MAX_SHORT_TEXT_CHARS) return html`<div class="plain grow">${text}</div>`;
  return html`<details class="expandable grow">
    <summary class="clip"><span>${text.slice(0, MAX_SUMMARY_CHARS)}</span></summary>
    <div class="plain excerpt">${text}</div>
  </details>`;
}

/** Display a failed load. `ActionFailure` displays a failed action. */
export function ErrorMessage({ error }) {
  const kind = error?.isConnectionError ? "connection" : "";
  return error && html`<p class="error-message ${kind}" role="alert">${error.message}</p>`;
}

export function EmptyState({ icon, title, children }) {
  return html`<div class="empty">
    <${Icon} name=${icon} />
    <h2>${title}</h2>
    <p>${children}</p>
  </div>`;
}

/** A button that runs `work`. With `confirm`, the first click shows that prompt instead. */
export function ActionButton({ work, kind = "", confirm, children }) {
  const { run, busy } = useAction();
  const [isConfirming, setConfirming] = useState(false);
  function handleClick() {
    setConfirming(Boolean(confirm) && !isConfirming);
    if (!confirm || isConfirming) run(work);
  }
  return html`
    <button type="button" class=${isConfirming ? "danger" : kind} aria-disabled=${busy}
      onClick=${handleClick}
      onBlur=${() => setConfirming(false)}>${isConfirming ? confirm : children}</button>`;
}

/** Render the rows of `usePages`, or `empty`, with pagination buttons. */
export function PagedList({ list, empty, children }) {
  const { data, error, back, forward } = list;
  return html`
    <${ErrorMessage} error=${error} />
    ${data && (data.rows.length ? children(data.rows) : empty)}
    ${(back || forward) && html`<nav class="pager" aria-label="Pages">
      <button disabled=${!back} onClick=${back || null}>Previous</button>
      <button disabled=${!forward} onClick=${forward || null}>Next</button>
    </nav>`}`;
}

/** A list beside the selected item. A narrow screen shows only one of them. */
export function SplitView({ label, list, open, children }) {
  return html`<div class="split ${open ? "open" : ""}">
    <section class="list" aria-label=${label}>${list}</section>
    <div class="detail">${children}</div>
  </div>`;
}

export function Row({ href, current, title, aside, children }) {
  return html`<li>
    <a class="row" href=${href} aria-current=${current ? "page" : null}>
      <span class="line"><span class="title">${title}</span>${aside}</span>
      <span class="meta">${children}</span>
    </a>
  </li>`;
}

export function DetailHeader({ back, title, meta, children }) {
  return html`<header class="head">
    <a class="back" href=${back} aria-label="Back to the list"><${Icon} name="back" /></a>
    <div class="grow"><h2>${title}</h2><div class="meta">${meta}</div></div>
    ${children}
  </header>`;
}

export function SoulPicker({ value, onChange }) {
  const souls = useContext(AllSouls);
  return souls.length > 1 && html`
    <select aria-label="Soul" value=${value} onChange=${(event) => onChange(event.target.value)}>
      <option value="">All souls</option>
      ${souls.map(({ id }) => html`<option value=${id}>${formatSoulName(id)}</option>`)}
    </select>`;
}
