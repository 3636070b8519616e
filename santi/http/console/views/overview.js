// The overview: items that need operator action, then recent strands.

import { fetchPage, fetchStrand, get, MAX_PAGE_SIZE, post } from "../api.js";
import { formatSoulName, getMessageText, pluralize } from "../format.js";
import { matchEventTypes, useLiveQuery } from "../hooks.js";
import {
  ActionButton, EmptyState, ErrorMessage, ExpandableText, html, Icon, RelativeTime, StateBadge,
} from "../ui.js";
import { useState } from "../vendor/preact-hooks.js";
import { Call, isAwaitingApproval } from "./effect.js";
import { Cause, isTurnFailure, RetryButton, WithdrawAllButton } from "./failures.js";
import { NewStrand } from "./new-strand.js";
import { StrandLink } from "./strand-name.js";
import { StrandRow } from "./strands.js";

const PAGE_SIZE = 10;
const MAX_QUOTED_MESSAGES = 3;
const MAX_RETRY_LOOKUPS = 100;

/** Also loaded in a hidden tab, whose title shows the count. */
export function usePendingActions() {
  const when = ({ type, beat, effect }) =>
    type === "effect"
      ? effect.approval || effect.state === "unknown" || effect.state.startsWith("resolved")
      : type === "transition" || type === "receipt" || beat === "failed" || beat === "started";
  return useLiveQuery(loadPendingActions, [], { when, everySeconds: 15, hidden: true });
}

async function loadPendingActions() {
  const limit = MAX_PAGE_SIZE;
  const prepared = await fetchPage("effects", { state: "prepared", limit });
  const unknown = await fetchPage("effects", { state: "unknown", limit });
  const failed = await fetchPage("receipts/failed", { limit });
  const errors = await fetchPage("errors", { limit });
  const failedIds = new Set(failed.rows.map(({ strand }) => strand));
  // Incidents of failed turns and pending approvals are displayed in those sections instead.
  const standalone = errors.rows.filter((incident) =>
    incident.code !== "runtime.effect.approval_pending" &&
    !(isTurnFailure(incident) && failedIds.has(incident.scope.id)));
  const retrying = await findRetryingIds(standalone);
  // The oldest first, so that a new one never moves a button under the pointer.
  const approvals = prepared.rows.filter(({ effect }) => isAwaitingApproval(effect)).reverse();
  const incidents = standalone.filter((each) => !(isTurnFailure(each) && retrying.has(each.scope.id)));
  const sections = {
    approvals: { ...prepared, rows: approvals },
    unknown: { ...unknown, rows: unknown.rows.reverse() },
    failed,
    incidents: { ...errors, rows: incidents },
  };
  const pages = Object.values(sections);
  const all = { rows: pages.flatMap(({ rows }) => rows), next: pages.some(({ next }) => next) };
  const effectStrandIds = [...approvals, ...unknown.rows].map(({ effect }) => effect.strand);
  return {
    ...sections,
    retrying: { rows: [...retrying] },
    pendingStrandIds: new Set([...effectStrandIds, ...failedIds]),
    count: all.rows.length ? formatRowCount(all) : "",
  };
}

/** A failure's incident stays active during a retry, although it needs no action then. */
async function findRetryingIds(incidents) {
  const ids = new Set();
  for (const { scope } of incidents.filter(isTurnFailure).slice(0, MAX_RETRY_LOOKUPS)) {
    const strand = await fetchStrand(scope.id).catch(() => null); // It may have ended.
    if (strand?.turn) ids.add(scope.id);
  }
  return ids;
}

const formatRowCount = ({ rows, next }) => `${rows.length}${next ? "+" : ""}`;

export function Overview({ pendingActions: { data, error } }) {
  const effect = (each) => html`<${EffectCard} key=${each.effect.id} ...${each} />`;
  return html`<div class="page">
    <header class="top"><h1>Overview</h1><${NewStrand} /></header>
    <${ErrorMessage} error=${error} />
    ${data && !data.count && html`<div class="card clear">
      <${Icon} name="check" />
      <div>
        <h2>Nothing needs you</h2>
        <p class="meta">Approvals, unknown effects, failed messages and incidents appear here.</p>
      </div>
    </div>`}
    <${Group} title="Waiting for approval" page=${data?.approvals} renderRow=${effect}
      hint="These calls have not run." />
    <${Group} title="Outcome unknown" page=${data?.unknown} renderRow=${effect}
      hint="These were interrupted and will not run again. Check whether they took effect." />
    <${Group} title="Not answered" page=${data?.failed}
      renderRow=${(each) => html`<${FailedCard} key=${each.strand} ...${each} />`}
      hint="The turn failed. The messages are kept until you retry or withdraw them." />
    <${Group} title="Incidents" page=${data?.incidents}
      renderRow=${(each) => html`<${IncidentCard} key=${each.id} incident=${each} />`}
      hint="Each one closes when its cause has cleared." />
    <${Group} title="Retrying" page=${data?.retrying}
      renderRow=${(strand) => html`<${RetryingCard} key=${strand} strand=${strand} />`}
      hint="These failed, and are running again." />
    ${data && html`<${Activity} />`}
  </div>`;
}

function Group({ title, hint, page, renderRow }) {
  const [visibleCount, setVisibleCount] = useState(PAGE_SIZE);
  return page?.rows.length > 0 && html`<section class="group" aria-label=${title}>
    <h2>${title} <span class="count">${formatRowCount(page)}</span></h2>
    <p class="meta">${hint}${page.next && " More appear as you settle these."}</p>
    ${page.rows.slice(0, visibleCount).map(renderRow)}
    ${page.rows.length > visibleCount &&
    html`<button onClick=${() => setVisibleCount(visibleCount + PAGE_SIZE)}>Show more</button>`}
  </section>`;
}

function EffectCard({ effect, call }) {
  return html`<article class="card">
    <div class="line">
      <${StrandLink} id=${effect.strand} /><${RelativeTime} at=${effect.updated} />
    </div>
    <${Call} call=${call} effect=${effect} />
  </article>`;
}

function FailedCard({ strand, count }) {
  const load = () => get("receipts", { strand, limit: MAX_QUOTED_MESSAGES });
  const when = (event) => event.strand === strand && event.type === "receipt";
  const { data: receipts = [] } = useLiveQuery(load, [strand], { when });
  const causes = new Set(receipts.flatMap(({ error }) => error ?? []));
  return html`<article class="card">
    <div class="line">
      <${StrandLink} id=${strand} /><span class="meta">${pluralize(count, "message")}</span>
    </div>
    ${receipts.map(({ inbox_id, message }) => html`<blockquote key=${inbox_id}>
      <${ExpandableText} text=${getMessageText(message)} />
    </blockquote>`)}
    ${[...causes].map((text) => html`<${Cause} key=${text} text=${text} />`)}
    <div class="actions">
      <${WithdrawAllButton} strand=${strand} count=${count} />
      <${RetryButton} strand=${strand} kind="primary" />
    </div>
  </article>`;
}

function RetryingCard({ strand }) {
  return html`<article class="card">
    <div class="line"><${StrandLink} id=${strand} /><${StateBadge} name="running" /></div>
  </article>`;
}

function IncidentCard({ incident: { code, scope, latest, occurrences, remedy } }) {
  const { soul } = latest.context;
  const acknowledge = () => post(`jobs/${scope.id}/ack`, {}, { soul });
  return html`<article class="card">
    <div class="line">
      ${scope.kind === "strand"
        ? html`<${StrandLink} id=${scope.id} />`
        : html`<strong>${formatScope(scope)}</strong>`}
      <${RelativeTime} at=${latest.seen} />
    </div>
    <${Cause} text=${latest.message} />
    <p class="meta">${code}${occurrences > 1 && `, ${occurrences} times`}</p>
    <p class="remedy">Remedy: <code>${remedy}</code></p>
    ${scope.kind === "job" && html`<div class="actions">
      <a class="button" href="#/jobs/${soul}/${scope.id}">Logs</a>
      <${ActionButton} kind="primary" work=${acknowledge}>Acknowledge<//>
    </div>`}
  </article>`;
}

function formatScope({ kind, id }) {
  if (kind === "runtime") return "This server";
  return kind === "soul" || kind === "job" ? formatSoulName(id) : `${kind} ${id}`;
}

function Activity() {
  const load =
    async () => ({ strands: await get("strands", { limit: 8 }), ...(await get("status")) });
  const { data } = useLiveQuery(load, [], { when: matchEventTypes("turn", "strand") });
  if (!data) return null;
  if (!data.strands.length) {
    return html`<${EmptyState} icon="strands" title="No strands yet">
      A strand is one conversation with an agent. Choose New strand to start one.
    <//>`;
  }
  return html`<section class="group" aria-label="Recent strands">
    <h2>Recent strands</h2>
    <p class="meta">
      ${pluralize(data.turns, "turn")} in progress. Default provider: ${data.provider}.
    </p>
    <ul class="card rows">
      ${data.strands.map((each) => html`<${StrandRow} key=${each.id} strand=${each} withSoul />`)}
    </ul>
  </section>`;
}
