// Messages whose turn failed: their cause, and the Retry and Withdraw actions.

import { fetchAllRows, get, post } from "../api.js";
import { formatEnum, pluralize } from "../format.js";
import { useLiveQuery } from "../hooks.js";
import { ActionButton, html, RelativeTime, StateBadge } from "../ui.js";

const EFFECT_ID = /\beffect_[0-9a-f]{32}\b/;
const RETRY_ERRORS = {
  idle: "Nothing is left to retry. Send a new message.",
  running: "Nothing was retried, since a turn is in progress. Retry when it has ended.",
  paused: "Nothing was retried, since the strand is paused or waiting. Retry when it has resumed.",
};

/** A strand's incidents with these codes stay active until one of its turns completes. */
export const isTurnFailure = ({ code }) => /\.turn\.|^context\.budget\.exceeded$/.test(code);

export function useFailedReceipts(strand) {
  const when = (event) =>
    event.strand === strand && (event.type === "receipt" || event.beat === "started");
  return useLiveQuery(() => fetchAllRows("receipts", { strand }), [strand], { when }).data ?? [];
}

export function RetryButton({ strand, kind }) {
  async function retry() {
    const { state } = await post(`strands/${strand}/drive`);
    if (state !== "started") throw new Error(RETRY_ERRORS[state]);
  }
  return html`<${ActionButton} kind=${kind} work=${retry}>Retry<//>`;
}

/** Withdraws the strand's `count` failed messages. */
export function WithdrawAllButton({ strand, count }) {
  async function withdraw() {
    for (const { inbox_id } of await fetchAllRows("receipts", { strand })) {
      await post(`receipts/${inbox_id}/withdraw`);
    }
  }
  const confirm = `Withdraw ${count > 1 ? `${pluralize(count, "message")} ` : ""}for good?`;
  return html`<${ActionButton} work=${withdraw} confirm=${confirm}>Withdraw<//>`;
}

/** A stored cause can name an effect whose outcome the operator has recorded since. */
export function Cause({ text }) {
  const [id] = text.match(EFFECT_ID) ?? [];
  const when = (event) => id && event.effect?.id === id;
  const { data } = useLiveQuery(async () => id && get(`effects/${id}`), [id], { when });
  const outcome = data?.effect.state.match(/^resolved_(.+)/)?.[1];
  return html`<p class="cause">
    ${outcome ? `A call was interrupted. It is recorded as ${formatEnum(outcome)}.` : text}
  </p>`;
}

export function FailedTurn({ failure: { message, model, created } }) {
  return html`<div class="notice failed-turn">
    <p class="meta">
      <strong>Turn failed</strong>${model && html`<span>${model}</span>`}
      <${RelativeTime} at=${created} />
    </p>
    <${Cause} text=${message} />
  </div>`;
}

/** Displayed under a failed message in a transcript. */
export function FailureMarker({ receipt: { inbox_id, strand, error } }) {
  return html`<div class="unanswered">
    <${StateBadge} name="failed" label="Not answered" />
    ${error && html`<${Cause} text=${error} />`}
    <div class="actions">
      <${ActionButton} work=${() => post(`receipts/${inbox_id}/withdraw`)}
        confirm="Withdraw for good?">Withdraw<//>
      <${RetryButton} strand=${strand} />
    </div>
  </div>`;
}
