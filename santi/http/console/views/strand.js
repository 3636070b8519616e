// One strand: its state, its live transcript and the message input.

import { useAction } from "../actions.js";
import { fetchStrand, get, post, sendMutation, streamEvents } from "../api.js";
import { Feed } from "../feed.js";
import {
  formatCost, formatCount, formatHitRate, formatSoulName, getMessageText, pluralize,
} from "../format.js";
import { useLiveQuery, useWhileVisible } from "../hooks.js";
import {
  ActionButton, DetailHeader, EmptyState, ErrorMessage, ExpandableText, html, RelativeTime,
  StateBadge,
} from "../ui.js";
import { useMemo, useState } from "../vendor/preact-hooks.js";
import { AgentTree } from "./agent-tree.js";
import { getStrandState } from "./children.js";
import { Composer } from "./composer.js";
import {
  Cause, isTurnFailure, RetryButton, useFailedReceipts, WithdrawAllButton,
} from "./failures.js";
import { PauseNotice, StrandMenu } from "./strand-actions.js";
import { StrandName } from "./strand-name.js";
import { Transcript } from "./transcript.js";

const RENDER_INTERVAL_MS = 40;
const MAX_VISIBLE_QUEUED = 3;
const WAIT_LABELS = {
  approval: "Waiting for your approval",
  rate_limit: "Waiting out the provider's rate limit",
  agents: "Waiting for sub-agents",
  cost_cap: "Waiting: the soul has reached its cost cap for today",
  token_cap: "Waiting: the soul has used its tokens for today",
};
const ACTIVITY_LABELS = {
  requesting: "Waiting for the model",
  thinking: "Thinking",
  generating: "Writing",
  calling: "Preparing a call",
  running: "Running a call",
  compacting: "Compacting its history",
};

export function Strand({ id, targetSeq, query }) {
  const feed = useFeed(id, targetSeq);
  const failedReceipts = useFailedReceipts(id);
  const when = (event) => event.strand === id;
  const { data, error } = useLiveQuery(() => loadStrand(id), [id], { when, everySeconds: 5 });
  if (error?.status === 404) {
    return html`<${EmptyState} icon="strands" title="No such strand">
      It may have been ended. <a href="#/strands">See all strands</a>
    <//>`;
  }
  const waiting = feed.turn && data?.turn?.waiting;
  const isRetrying = data?.incident && isTurnFailure(data.incident) && !failedReceipts.length;
  const activityLabel = WAIT_LABELS[waiting?.reason] ?? ACTIVITY_LABELS[feed.activity] ?? "Working";
  return html`
    <${StrandHeader} id=${id} ...${data} />
    ${data && html`<${AgentTree} strand=${data.strand} />`}
    <${Transcript} id=${id} feed=${feed} query=${query} failedReceipts=${failedReceipts} />
    <div class="dock">
      <${ErrorMessage} error=${error} />
      ${data && feed.loaded && !feed.turn &&
      html`<${Blocker} ...${data} failedReceipts=${failedReceipts} entries=${feed.entries} />`}
      ${data && html`<${PauseNotice} strand=${data.strand} /><${QueuedMessages} ...${data} />`}
      <p class="activity meta" role="status">
        ${feed.turn &&
        html`<${StateBadge} name=${waiting ? "waiting" : "running"} label=${activityLabel} />`}
        ${feed.turn && isRetrying && html`<span>Retrying</span>`}
        ${waiting?.until && html`<span>resumes <${RelativeTime} at=${waiting.until} /></span>`}
      </p>
      <${Composer} id=${id} running=${Boolean(feed.turn)} onSent=${() => feed.loadLatest()} />
    </div>`;
}

function useFeed(id, targetSeq) {
  const [, rerender] = useState();
  const feed = useMemo(() => {
    let timer = null;
    function draw() {
      timer = null;
      rerender({});
    }
    return new Feed(id, targetSeq, () => void (timer ??= setTimeout(draw, RENDER_INTERVAL_MS)));
  }, []);
  useWhileVisible(
    (signal) => streamEvents(`strands/${id}/events`, signal, (e) => feed.handleEvent(e)), [],
  );
  return feed;
}

async function loadStrand(id) {
  const strand = await fetchStrand(id);
  const incidents = await get(`strands/${id}/errors`, { limit: 10 });
  const soul = await get(`souls/${strand.soul}`);
  return {
    strand,
    directory: strand.directory ?? soul.directory,
    approvalsEnabled: strand.approvals ?? soul.approvals,
    turn: strand.state === "waiting" ? await get(`turns/${strand.turn}`) : null,
    queued: strand.pending ? await get(`strands/${id}/inbox`, { limit: MAX_VISIBLE_QUEUED }) : [],
    incident: incidents.find((each) => each.status === "active"),
  };
}

function StrandHeader({ id, strand, approvalsEnabled, directory }) {
  const { run } = useAction();
  const toggleApprovals = () =>
    run(() => sendMutation("PATCH", `strands/${id}`, { approvals: !approvalsEnabled }));
  const meta = strand && html`
    <${StateBadge} name=${getStrandState(strand)} />
    <span>${formatSoulName(strand.soul)}</span>
    <span>${formatCount(strand.usage.input + strand.usage.output)} tokens</span>
    ${strand.usage.input > 0 && html`
      <span>${formatHitRate(strand.usage)} cached</span><span>${formatCost(strand.usage)}</span>`}
    ${directory && html`<span class="directory">${directory}</span>`}
    <span class="id">${id}</span>`;
  const title = strand ? html`<${StrandName} id=${id} strand=${strand} />` : "Strand";
  return html`<${DetailHeader} back="#/strands" title=${title} meta=${meta}>
    ${strand &&
    html`<button class="switch" role="switch" aria-checked=${approvalsEnabled}
      onClick=${toggleApprovals}
      title="Hold each new tool call until you approve it">Approvals</button>`}
    ${strand && html`<${StrandMenu} strand=${strand} />`}
  <//>`;
}

/** Render what blocks an idle strand, unless the transcript's failure markers already show it. */
function Blocker({ strand: { id, held }, incident, failedReceipts, entries }) {
  if (held) {
    return html`<div class="blocker line">
      <p class="grow">
        This strand had work pending at a restore or a host crash. It is held until you drive it.
      </p>
      <${ActionButton} work=${() => post(`strands/${id}/drive`)}>Drive<//>
    </div>`;
  }
  const failedCount = failedReceipts.length;
  const messageIds = new Set(entries.map(({ message }) => message?.id));
  if (failedReceipts.some(({ message }) => !messageIds.has(message.id))) {
    return html`<div class="blocker line">
      <div class="grow">
        <p>${pluralize(failedCount, "message")} not answered</p>
        <${Cause} text=${failedReceipts.at(-1).error ?? ""} />
      </div>
      <${WithdrawAllButton} strand=${id} count=${failedCount} /><${RetryButton} strand=${id} />
    </div>`;
  }
  return incident && !(failedCount && isTurnFailure(incident)) && html`<div class="blocker line">
    <div class="grow"><${Cause} text=${incident.latest.message} /></div>
    <${RetryButton} strand=${id} />
  </div>`;
}

function QueuedMessages({ strand, queued }) {
  const hiddenCount = strand.pending - queued.length;
  return html`
    ${queued.map(({ inbox_id, message }) => html`<div class="queued line" key=${inbox_id}>
      <span class="meta">Queued</span>
      <${ExpandableText} text=${getMessageText(message) || "An image"} />
      <${ActionButton} kind="quiet" work=${() => post(`receipts/${inbox_id}/withdraw`)}>Withdraw<//>
    </div>`)}
    ${hiddenCount > 0 && html`<p class="meta">and ${hiddenCount} more</p>`}`;
}
