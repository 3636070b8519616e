// A strand's owner, and the tree of its sub-agents.

import { fetchAllRows } from "../api.js";
import { formatCost, formatCount, pluralize } from "../format.js";
import { useLiveQuery } from "../hooks.js";
import { ErrorMessage, html } from "../ui.js";
import { useState } from "../vendor/preact-hooks.js";
import { ChildStrand } from "./children.js";
import { StrandLink } from "./strand-name.js";

const QUERY_OPTIONS = { when: ({ type, beat }) => type === "turn" && beat !== "active" };

export function AgentTree({ strand }) {
  const [isOpen, setOpen] = useState(false);
  const { data: children = [] } = useSubagents(strand.id);
  const { descendant_usage: usage, owner } = strand;
  const activeCount = children.filter(({ state }) => state !== "idle").length;
  const summary = [
    pluralize(children.length, "direct sub-agent"),
    activeCount > 0 && `${activeCount} working`,
    `${formatCount(usage.input + usage.output)} tokens`,
    usage.cost_usd > 0 && formatCost(usage),
  ];
  return html`
    ${owner && html`<p class="agent-bar meta">Sub-agent of <${StrandLink} id=${owner.strand} /></p>`}
    ${children.length > 0 && html`
      <details class="agent-bar" onToggle=${({ target }) => setOpen(target.open)}>
        <summary>${summary.filter(Boolean).join(" · ")}</summary>
        ${isOpen && html`<${Branches} strands=${children} />`}
      </details>`}`;
}

const useSubagents = (owner) =>
  useLiveQuery(() => fetchAllRows("strands", { owner }), [owner], QUERY_OPTIONS);

/** To save a request for each leaf, an idle strand with no descendant usage is taken as one. */
function Branches({ strands }) {
  return strands.length > 0 && html`<ul class="tree">
    ${strands.map((strand) => html`<li key=${strand.id}>
      <${ChildStrand} strand=${strand} />
      ${(strand.state !== "idle" || strand.descendant_usage.input > 0) &&
      html`<${Subtree} id=${strand.id} />`}
    </li>`)}
  </ul>`;
}

function Subtree({ id }) {
  const { data = [], error } = useSubagents(id);
  return html`<${ErrorMessage} error=${error} /><${Branches} strands=${data} />`;
}
