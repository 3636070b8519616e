// A tool call: its arguments, its effect's state, and the approval or resolution form.

import { get, post } from "../api.js";
import { useDraft } from "../drafts.js";
import { escapeInvisible, stripTerminalCodes } from "../format.js";
import { useLiveQuery } from "../hooks.js";
import { ActionButton, html, StateBadge } from "../ui.js";
import { ChildStrand } from "./children.js";
import { FileChange, highlightDiff, parseFileChange } from "./file-changes.js";
import { ResultImages } from "./images.js";

const MAX_EXPANDED_LINES = 12;
const LABELS = {
  dispatching: "running",
  not_dispatched: "not run",
  resolved_applied: "resolved: applied",
  resolved_not_applied: "resolved: not applied",
};

export const isAwaitingApproval = (effect) =>
  effect.state === "prepared" && effect.approval === "pending";

export function Call({ call, effect, result, child }) {
  const change = parseFileChange(call);
  return html`<div class="call">
    <div class="line">
      <${Command} call=${call} change=${change} />
      ${effect && html`<${EffectState} effect=${effect} exit=${result?.output?.exit_code} />`}
    </div>
    ${change && html`<${FileChange} ...${change} result=${result}
      isExpanded=${effect && isAwaitingApproval(effect)} />`}
    ${child && html`<${ChildStrand} strand=${child} />`}
    ${result && html`<${Output} result=${result} />`}
    ${effect && html`<${Decision} effect=${effect} />`}
  </div>`;
}

export function Output({ result }) {
  return html`
    <${OutputText} ...${result} />
    ${result.image_count > 0 && html`<${ResultImages} result=${result} />`}`;
}

function OutputText({ output, error }) {
  const parts = [["stderr", error]];
  if (typeof output?.stdout === "string") {
    parts.push(["", output.stdout], ["stderr", output.stderr], ["note", output.note]);
  } else if (output != null) {
    parts.push(["", typeof output === "string" ? output : JSON.stringify(output, null, 2)]);
  }
  const visibleParts = parts.filter(([, text]) => typeof text === "string" && text.trim());
  if (!visibleParts.length) return null;
  const lines = visibleParts.reduce((sum, [, text]) => sum + text.trimEnd().split("\n").length, 0);
  const body = visibleParts.map(([kind, text]) => html`
    <pre class=${kind}>${highlightDiff(stripTerminalCodes(text).trimEnd())}</pre>`);
  return lines <= MAX_EXPANDED_LINES
    ? html`<div class="output">${body}</div>`
    : html`<details class="output"><summary>${lines} lines of output</summary>${body}</details>`;
}

/** Render every argument untruncated, since the operator approves what is displayed. */
function Command({ call: { tool, arguments: callArguments }, change }) {
  const isShell = tool === "shell" && typeof callArguments.command === "string";
  const { command, ...rest } = isShell ? callArguments : {};
  const text =
    isShell ? command : `${tool} ${change?.path ?? JSON.stringify(callArguments, null, 2)}`;
  const options = Object.entries(change?.options ?? rest)
    .map(([name, value]) => `${name}: ${JSON.stringify(value)}`);
  return html`<div class="grow">
    <pre class=${isShell ? "command" : ""}>${escapeInvisible(text)}</pre>
    ${options.length > 0 && html`<pre class="note">${escapeInvisible(options.join("  "))}</pre>`}
  </div>`;
}

function EffectState({ effect, exit }) {
  if (isAwaitingApproval(effect)) return html`<${StateBadge} name="needs_approval" />`;
  if (effect.approval === "denied") return html`<${StateBadge} name="denied" />`;
  if (exit) return html`<${StateBadge} name="failed" label="${effect.state}, exit ${exit}" />`;
  return html`<${StateBadge} name=${effect.state} label=${LABELS[effect.state]} />`;
}

function Decision({ effect }) {
  if (isAwaitingApproval(effect)) return html`<${ApprovalForm} id=${effect.id} />`;
  if (effect.state === "unknown") return html`<${ResolutionForm} id=${effect.id} />`;
  const evidence = effect.state.startsWith("resolved") && effect.transitions.at(-1).evidence;
  return evidence && html`<p class="decision meta">Evidence: ${evidence}</p>`;
}

function ApprovalForm({ id }) {
  const [reason, setReason] = useDraft(`reason.${id}`);
  const { data: status } = useLiveQuery(() => get(`effects/${id}`), [id]);
  async function decide(verb, body) {
    await post(`effects/${id}/${verb}`, body);
    setReason("");
  }
  const deny = () => decide("deny", { reason: reason.trim() || null });
  return html`<div class="decision actions">
    <input aria-label="Reason for denying" placeholder="If you deny it, tell the agent why"
      value=${reason} onInput=${(event) => setReason(event.target.value)} />
    <${ActionButton} work=${deny}>Deny<//>
    <${ActionButton} kind="primary" work=${() => decide("approve")}>Approve<//>
  </div>
  ${status?.unconfined &&
    html`<p class="decision" role="note"><strong>This call runs outside the sandbox.</strong></p>`}`;
}

function ResolutionForm({ id }) {
  const [evidence, setEvidence] = useDraft(`evidence.${id}`);
  async function resolveEffect(outcome) {
    if (!evidence.trim()) throw new Error("First say what you checked. It is kept as evidence.");
    await post(`effects/${id}/resolve`, { outcome, evidence });
    setEvidence("");
  }
  return html`<div class="decision actions">
    <input aria-label="Evidence" placeholder="What did you check?" maxlength="10000"
      value=${evidence} onInput=${(event) => setEvidence(event.target.value)} />
    <${ActionButton} work=${() => resolveEffect("not_applied")}>Not applied<//>
    <${ActionButton} work=${() => resolveEffect("applied")}>Applied<//>
  </div>`;
}
