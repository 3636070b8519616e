// Child strands, shown live under the calls that spawned them.

import { fetchAllRows } from "../api.js";
import { formatCount, shortenId } from "../format.js";
import { useLiveQuery } from "../hooks.js";
import { html, RelativeTime, StateBadge } from "../ui.js";

export function getStrandState({ held, paused, state }) {
  if (held) return "held";
  return paused && state === "idle" ? "paused" : state;
}

/** Return the children of strand `ownerId` by call id. It makes no request without spawn calls. */
export function useChildren(ownerId, entries) {
  const hasSpawnCall = entries.some(({ call }) => call?.tool === "spawn_agent");
  const load = async () => (hasSpawnCall ? fetchAllRows("strands", { owner: ownerId }) : []);
  const { data = [] } = useLiveQuery(load, [ownerId, hasSpawnCall], {
    when: () => hasSpawnCall,
    everySeconds: hasSpawnCall ? 5 : 0,
  });
  return new Map(data.map((child) => [child.owner.call, child]));
}

export function ChildStrand({ strand }) {
  const { id, name, usage, descendant_usage: descendantUsage, created } = strand;
  const tokenCount = usage.input + usage.output + descendantUsage.input + descendantUsage.output;
  return html`<p class="child meta">
    <a class="clip" href="#/strands/${id}">${name ?? shortenId(id)}</a>
    <${StateBadge} name=${getStrandState(strand)} />
    <span>${formatCount(tokenCount)} tokens</span>
    <${RelativeTime} at=${created} />
  </p>`;
}
