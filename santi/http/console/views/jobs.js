// The jobs of all souls, and one job's live log.

import { get, post } from "../api.js";
import {
  escapeInvisible, formatDuration, formatEnum, formatSoulName, stripTerminalCodes,
} from "../format.js";
import { matchEventTypes, useList, useLiveQuery, useWhileVisible } from "../hooks.js";
import { useFollowing } from "../scrolling.js";
import {
  ActionButton, DetailHeader, EmptyState, ErrorMessage, html, PagedList, RelativeTime, Row,
  SplitView, StateBadge,
} from "../ui.js";
import { useRef, useState } from "../vendor/preact-hooks.js";
import { StrandLink } from "./strand-name.js";

const POLL_MS = 700;
const PAGE_BYTES = 262_144;
const MAX_LOG_CHARS = 200_000;

export function Jobs({ path: [soul, id] }) {
  const jobs = useList("jobs", { all: true }, { when: matchEventTypes("job") });
  const empty = html`<${EmptyState} icon="jobs" title="No jobs">
    An agent starts a long command with <code>santi job create</code>, and is woken when it ends.
  <//>`;
  const renderRow = (job) => html`
    <${Row} key=${job.id} href="#/jobs/${job.origin.soul}/${job.id}" current=${job.id === id}
      title=${job.description} aside=${html`<${StateBadge} name=${job.state} />`}>
      <span>${formatSoulName(job.origin.soul)}</span><${RelativeTime} at=${job.created} />
      ${job.acknowledged && html`<span>acknowledged</span>`}
    <//>`;
  const list = html`
    <header class="top"><h1>Jobs</h1></header>
    <div class="scroll">
      <${PagedList} list=${jobs} empty=${empty}>${(rows) => html`
        <ul>${rows.map(renderRow)}</ul>`}<//>
    </div>`;
  return html`<${SplitView} label="Jobs" list=${list} open=${id}>
    ${id
      ? html`<${Job} key=${id} soul=${soul} id=${id} />`
      : jobs.data?.rows.length > 0 &&
        html`
          <${EmptyState} icon="jobs" title="Choose a job">Its log appears here as it is written.<//>`}
  <//>`;
}

function Job({ soul, id }) {
  const when = (event) => event.job?.id === id;
  const { data: job, error } = useLiveQuery(() => get(`jobs/${id}`, {}, { soul }), [id], { when });
  const [stream, setStream] = useState("stdout");
  if (!job || error?.status === 404) {
    return html`<${DetailHeader} back="#/jobs" title="Job" /><${ErrorMessage} error=${error} />`;
  }
  const createJobAction = (verb) => () => post(`jobs/${id}/${verb}`, {}, { soul });
  const ended = Boolean(job.finished);
  const seconds = (Date.parse(job.finished) - Date.parse(job.started)) / 1000;
  const meta = html`
    <${StateBadge} name=${job.state} />
    ${job.exit_code != null && html`<span>exit ${job.exit_code}</span>`}
    ${job.reason && job.reason !== "exit_code" && html`<span>${formatEnum(job.reason)}</span>`}
    ${seconds >= 0 && html`<span>took ${formatDuration(seconds)}</span>`}
    ${job.acknowledged && html`<span>acknowledged <${RelativeTime} at=${job.acknowledged} /></span>`}
    <${StrandLink} id=${job.origin.strand} />`;
  return html`
    <${DetailHeader} back="#/jobs" title=${job.description} meta=${meta}>
      ${!ended &&
      html`<${ActionButton} work=${createJobAction("cancel")} confirm="End this job?">Cancel<//>`}
      ${ended && !job.acknowledged &&
      html`<${ActionButton} work=${createJobAction("ack")}>Acknowledge<//>`}
    <//>
    <div class="job">
      <pre class="command" tabindex="0">${escapeInvisible(job.command)}</pre>
      <div class="tabs" role="group" aria-label="Stream">
        ${["stdout", "stderr"].map((name) => html`
          <button aria-pressed=${name === stream} onClick=${() => setStream(name)}>${name}</button>`)}
      </div>
      <${Log} key=${stream} soul=${soul} id=${id} stream=${stream} ended=${ended} />
    </div>`;
}

function Log({ soul, id, stream, ended }) {
  const tail = useTail(soul, id, stream, ended);
  const [, rerender] = useState();
  const view = useRef({ following: true }).current;
  const { scroller, onScroll, setFollowing } = useFollowing(view, () => rerender({}));
  // The tail drops its oldest text as it grows, so a reader who scrolled up keeps a snapshot.
  if (view.following) view.snapshot = { ...tail };
  const { text, truncated, read } = view.snapshot;
  const placeholder =
    read && html`<span class="note">Nothing on ${stream}${ended ? "" : " yet"}.</span>`;
  return html`
    <${ErrorMessage} error=${tail.error} />
    ${truncated &&
    html`<p class="meta">This is the end of the log. For all of it, use santi job logs.</p>`}
    <div class="log scroll" ref=${scroller} onScroll=${onScroll} tabindex="0" role="region"
      aria-label="Log">
      <pre>${text ? stripTerminalCodes(text) : placeholder}</pre>
      ${!view.following && html`<div class="jump">
        <button onClick=${() => setFollowing(true)}>Jump to latest</button>
      </div>`}
    </div>`;
}

function useTail(soul, id, stream, ended) {
  const [, rerender] = useState();
  const tail = useRef({ text: "", cursor: 0 }).current;
  async function poll(signal) {
    while (!signal.aborted) {
      try {
        const query = { stream, cursor: tail.cursor, limit: PAGE_BYTES };
        const { data, next, eof } = await get(`jobs/${id}/logs`, query, { soul, signal });
        if (signal.aborted) return;
        const text = tail.text + data;
        tail.truncated ||= text.length > MAX_LOG_CHARS;
        Object.assign(
          tail, { text: text.slice(-MAX_LOG_CHARS), cursor: next, error: null, read: true },
        );
        if (data && !eof) continue;
      } catch (error) {
        if (signal.aborted) return;
        tail.error = error;
      }
      rerender({});
      if (ended && !tail.error) return;
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  }
  useWhileVisible(poll, [ended]);
  return tail;
}
