// A feed's entries, with scroll anchoring that preserves the visible position.

import { getMessageText } from "../format.js";
import { Markdown } from "../markdown.js";
import { revealMatches } from "../matches.js";
import { useFollowing } from "../scrolling.js";
import { ActionButton, EmptyState, html, RelativeTime } from "../ui.js";
import { useLayoutEffect, useMemo, useRef } from "../vendor/preact-hooks.js";
import { MessageContent } from "./attachments.js";
import { useChildren } from "./children.js";
import { Call, Output } from "./effect.js";
import { FailedTurn, FailureMarker } from "./failures.js";

/** `query` is highlighted in the feed's target entry. */
export function Transcript({ id, feed, query, failedReceipts }) {
  const scrollerProps = useScrolling(feed, query);
  const failedByMessage = new Map(failedReceipts.map((each) => [each.message.id, each]));
  const { entries, hasLatestEntry } = feed;
  const results = new Map(entries.map(({ result }) => [result?.call, result]));
  const childByCall = useChildren(id, entries);
  const calls = new Set(entries.flatMap(({ call }) => call?.id ?? []));
  // A result is shown with its call, unless that is outside the window.
  const visibleEntries = omitMarkedFailures(entries, failedByMessage).flatMap((entry) => {
    if (!calls.has(entry.result?.call)) return entry;
    return entry.failure ? { seq: entry.seq, failure: entry.failure } : [];
  });
  const isTargetEntry = ({ seq, call }) =>
    seq === feed.targetSeq ||
    (call && entries[feed.targetSeq - feed.firstSeq]?.result?.call === call.id);
  const loadEarlier = () => ((feed.following = false), feed.loadEarlier());
  return html`<div class="transcript scroll" ...${scrollerProps} tabindex="0"
    role="region" aria-label="Transcript">
    <div class="column">
      ${feed.loaded && !feed.latestSeq &&
      html`<${EmptyState} icon="strands" title="Nothing said yet">
        Send a message to start the first turn.
      <//>`}
      ${feed.firstSeq > 1 &&
      html`<div class="more"><${ActionButton} work=${loadEarlier}>Show earlier<//></div>`}
      <div class="entries" role="log" aria-live=${feed.following ? "polite" : "off"}>
        ${visibleEntries.map((entry) => html`<${Entry} key=${entry.seq} entry=${entry}
          isTarget=${isTargetEntry(entry)} effect=${feed.effects.get(entry.call?.effect)}
          child=${childByCall.get(entry.call?.id)}
          failedReceipt=${failedByMessage.get(entry.message?.id)}
          result=${entry.call && results.get(entry.call.id)} />`)}
      </div>
      ${hasLatestEntry && feed.thinking &&
      html`<${Thinking} text=${feed.thinking} title="Thinking…" open=${feed.isThinkingUnfolded}
        onToggle=${(event) => (feed.isThinkingUnfolded = event.target.open)} />`}
      ${hasLatestEntry && feed.text &&
      html`<div class="streaming"><${Markdown} text=${feed.text} /></div>`}
      ${!hasLatestEntry &&
      html`<div class="more"><${ActionButton} work=${() => feed.loadLater()}>Show later<//></div>`}
    </div>
    ${feed.loaded && !feed.following && html`<div class="jump">
      <${ActionButton} work=${() => feed.loadLatest()}>Jump to latest<//>
    </div>`}
  </div>`;
}

/** Omit each failure whose cause is already displayed under the message that it left unanswered. */
function omitMarkedFailures(entries, failedByMessage) {
  let markedCause = null;
  return entries.map((entry) => {
    markedCause = failedByMessage.get(entry.message?.id)?.error ?? markedCause;
    return entry.failure?.message === markedCause ? { ...entry, failure: null } : entry;
  });
}

function useScrolling(feed, query) {
  const { scroller, onScroll, scrollBy, setFollowing, followOnlyIfAtEnd } =
    useFollowing(feed, feed.onChange, feed.hasLatestEntry);
  const isOpened = useRef(false);
  // Measured before the DOM update, since not every browser has native scroll anchoring.
  const anchor = !feed.following && scroller.current && findFirstVisibleEntry(scroller.current);
  const anchorTop = anchor && anchor.getBoundingClientRect().top;
  useLayoutEffect(() => {
    if (anchor && anchor.isConnected) scrollBy(anchor.getBoundingClientRect().top - anchorTop);
  });
  useLayoutEffect(() => {
    if (!feed.loaded || !feed.targetSeq) return;
    const target = scroller.current.querySelector(".target");
    const match = target && revealMatches(target, query);
    const destination = match ?? (!isOpened.current && target);
    if (destination) {
      const { top, height } = scroller.current.getBoundingClientRect();
      scrollBy(destination.getBoundingClientRect().top - top - height / 3);
    }
    isOpened.current = true;
    followOnlyIfAtEnd();
    return () => CSS.highlights?.clear();
  }, [feed.loaded, query]);
  // Unfolding adds content without a scroll event, and its `toggle` event is asynchronous.
  const onClick = ({ target }) => target.closest("summary") && setFollowing(false);
  return { ref: scroller, onScroll, onClick, onToggleCapture: followOnlyIfAtEnd };
}

function findFirstVisibleEntry(container) {
  const { top } = container.getBoundingClientRect();
  return [...container.querySelectorAll(".entry")].find((e) => e.getBoundingClientRect().bottom > top);
}

function Entry({ entry, effect, result, child, failedReceipt, isTarget }) {
  const minute = Math.floor(Date.now() / 60_000); // Refreshes relative times.
  return useMemo(() => {
    const { message, thinking, call } = entry;
    return html`<div class="entry ${isTarget ? "target" : ""}" data-seq=${entry.seq}>
      ${message && html`<${Message} message=${message} />`}
      ${failedReceipt && html`<${FailureMarker} receipt=${failedReceipt} />`}
      ${thinking?.summary &&
      html`<${Thinking} text=${thinking.summary} title="Thinking" open=${entry.isUnfolded} />`}
      ${call && html`<${Call} call=${call} effect=${effect} result=${result} child=${child} />`}
      ${entry.result && html`<div class="call"><${Output} result=${entry.result} /></div>`}
      ${entry.failure && html`<${FailedTurn} failure=${entry.failure} />`}
    </div>`;
  }, [entry, effect, result, child, failedReceipt, isTarget, minute]);
}

function Message({ message }) {
  if (message.role === "soul") {
    return html`<div class="reply">
      <span class="visually-hidden">Agent:</span>
      <${Markdown} text=${getMessageText(message)} />
      ${message.state === "aborted" && html`<p class="meta">Cut short</p>`}
    </div>`;
  }
  return html`<div class=${message.source === "santi" ? "notice" : "incoming"}>
    <p class="meta">
      <strong>${message.source ?? "You"}</strong><${RelativeTime} at=${message.created} />
    </p>
    <${MessageContent} parts=${message.content.parts} />
  </div>`;
}

function Thinking({ title, text, ...detailsProps }) {
  return html`<details class="thinking" ...${detailsProps}>
    <summary>${title}</summary>
    <div class="plain">${text}</div>
  </details>`;
}
