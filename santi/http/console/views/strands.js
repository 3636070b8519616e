// Strands by soul, and the search over their labels and transcripts.

import { fetchPage, get } from "../api.js";
import { formatCount, formatSoulName } from "../format.js";
import { matchEventTypes, useList, usePages } from "../hooks.js";
import { findMatches } from "../matches.js";
import {
  EmptyState, html, PagedList, RelativeTime, Row, SoulPicker, SplitView, StateBadge,
} from "../ui.js";
import { createContext } from "../vendor/preact.js";
import { useContext, useEffect, useMemo, useState } from "../vendor/preact-hooks.js";
import { NewStrand } from "./new-strand.js";
import { StrandName } from "./strand-name.js";
import { getStrandState } from "./children.js";
import { Strand } from "./strand.js";

const DEBOUNCE_MS = 250;
const SEARCH_PAGE_SIZE = 20;
const PROGRESS_INTERVAL_SECONDS = 0.5;

/** The ids of the strands that need operator action. */
export const PendingStrandIds = createContext();

export function Strands({ path: [id, targetSeq] }) {
  const [soul, setSoul] = useState("");
  const [typed, setTyped] = useState("");
  const [query, setQuery] = useState("");
  useEffect(() => {
    const timer = setTimeout(() => setQuery(typed.trim()), DEBOUNCE_MS);
    return () => clearTimeout(timer);
  }, [typed]);
  const list = html`
    <header class="top"><h1>Strands</h1><${NewStrand} soul=${soul} /></header>
    <div class="filters">
      <input type="search" aria-label="Search strands" placeholder="Search"
        value=${typed} onInput=${(event) => setTyped(event.target.value)} />
      <${SoulPicker} value=${soul} onChange=${setSoul} />
    </div>
    <div class="scroll">
      <${query ? SearchResults : LatestStrands} soul=${soul} query=${query} open=${id} />
    </div>`;
  return html`<${SplitView} label="Strands" list=${list} open=${id}>
    ${id
      ? html`<${Strand} key="${id}/${targetSeq}" id=${id} targetSeq=${Number(targetSeq) || 0}
          query=${query} />`
      : html`<${EmptyState} icon="strands" title="Choose a strand">
          Watch it work, steer it or stop it.
        <//>`}
  <//>`;
}

export function StrandRow({ strand, current, withSoul }) {
  const { id, usage, pending } = strand;
  const isPending = useContext(PendingStrandIds)?.has(id) && strand.state !== "running";
  const state = isPending ? "needs_you" : getStrandState(strand);
  return html`<${Row} href="#/strands/${id}" current=${current}
    title=${html`<${StrandName} id=${id} strand=${strand} />`}
    aside=${state !== "idle" && html`<${StateBadge} name=${state} />`}>
    ${withSoul && html`<span>${formatSoulName(strand.soul)}</span>`}
    ${strand.owner && html`<span>sub-agent</span>`}
    <${RelativeTime} at=${strand.updated} />
    ${usage.input > 0 && html`<span>${formatCount(usage.input + usage.output)} tokens</span>`}
    ${pending > 0 && html`<span>${pending} queued</span>`}
  <//>`;
}

function LatestStrands({ soul, open }) {
  const list = useList("strands", { soul }, { when: matchEventTypes("turn", "strand") });
  const empty = html`<${EmptyState} icon="strands" title="No strands yet">
    Choose New strand to start one.
  <//>`;
  const groupBySoul = (rows) =>
    [...Map.groupBy(rows, (strand) => strand.soul)].sort(([a], [b]) =>
      formatSoulName(a).localeCompare(formatSoulName(b)),
    );
  return html`<${PagedList} list=${list} empty=${empty}>
    ${(rows) => groupBySoul(rows).map(([owner, strands]) => html`
      <${Section} key=${owner} title=${formatSoulName(owner)}>${renderStrandRows(strands, open)}<//>`)}
  <//>`;
}

/** Labels and transcripts load separately, since a transcript search may wait for its index. */
function SearchResults({ soul, query, open }) {
  const labelMatches = usePages(
    (cursor) => searchStrands(soul, query, cursor), [soul, query], { when: matchEventTypes("turn") },
  );
  const [hits, indexingPercent] = useTranscriptHits(soul, query);
  const empty = labelMatches.data?.rows.length === 0 && html`
    <${EmptyState} icon="search" title="Nothing found">
    Try words from a conversation, the start of a label, or a strand's name or id.
  <//>`;
  const renderHit = ({ strand, seq, snippet, created }) => html`
    <${Row} key="${strand}/${seq}" href="#/strands/${strand}/${seq}"
      title=${html`
        <${StrandName} id=${strand} />`} aside=${html`<${RelativeTime} at=${created} />`}>
      <span class="snippet">${highlightMatches(snippet, query)}</span>
    <//>`;
  return html`
    <${PagedList} list=${{ ...labelMatches, error: null }}>
      ${(rows) => html`<${Section} title="Strands">${renderStrandRows(rows, open)}<//>`}
    <//>
    ${!hits.data && !hits.error && html`<p class="label" role="status">
      ${indexingPercent === null ? "Searching transcripts…" : `Indexing transcripts: ${indexingPercent}%`}
    </p>`}
    <${PagedList} list=${hits} empty=${empty}>
      ${(rows) => html`<${Section} title="In transcripts">${rows.map(renderHit)}<//>`}
    <//>`;
}

/** Find the strand whose name or id is `query`, and those whose label starts with it. */
async function searchStrands(soul, query, cursor) {
  const page = await fetchPage("strands", { soul, label: query, cursor, limit: SEARCH_PAGE_SIZE });
  const path = `strands/${encodeURIComponent(query)}`;
  const { strand } = cursor ? {} : await get(path, { limit: 1 }).catch(() => ({}));
  if (strand && !page.rows.some(({ id }) => id === strand.id)) page.rows.unshift(strand);
  return page;
}

/** Return the pages of hits, and the progress of an index build that delays them, or null. */
function useTranscriptHits(soul, query) {
  const [indexingPercent, setIndexingPercent] = useState(null);
  const search = useMemo(() => ({ isActive: true }), [soul, query]);
  useEffect(() => () => { search.isActive = false; }, [search]);
  async function fetchHits(offset = 0) {
    const parameters = { soul, query, plain: true, offset, limit: SEARCH_PAGE_SIZE };
    while (true) {
      const { hits, total, indexing_percent: percent = null } =
        await get("search", { ...parameters, wait_seconds: PROGRESS_INTERVAL_SECONDS });
      if (search.isActive) setIndexingPercent(percent);
      if (percent === null || !search.isActive) {
        return { rows: hits, next: offset + SEARCH_PAGE_SIZE < total && offset + SEARCH_PAGE_SIZE };
      }
    }
  }
  return [usePages(fetchHits, [soul, query], { everySeconds: 0 }), indexingPercent];
}

/** Highlight matches. `snippet` brackets them, but may also contain literal brackets. */
function highlightMatches(snippet, query) {
  return snippet.split(/(\[[^[\]]*\])/).map((part, index) => {
    const isMatch = index % 2 && findMatches(part, query)[0]?.[0] === 1;
    return isMatch ? html`<mark>${part.slice(1, -1)}</mark>` : part;
  });
}

function renderStrandRows(strands, open) {
  return strands.map((each) => html`
    <${StrandRow} key=${each.id} strand=${each} current=${each.id === open} />`);
}

function Section({ title, children }) {
  return children.length > 0 && html`<h2 class="label">${title}</h2><ul>${children}</ul>`;
}
