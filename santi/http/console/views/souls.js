// The list of souls, and one soul's settings.

import { get, post, sendMutation } from "../api.js";
import { formatCost, formatCount, formatSoulName } from "../format.js";
import {
  DialogButton, Field, FormDialog, normalizeValues, SettingsForm, useForm,
} from "../forms.js";
import { useList, useLiveQuery } from "../hooks.js";
import { DetailHeader, EmptyState, ErrorMessage, html, PagedList, Row, SplitView } from "../ui.js";
import { MemoryEditor } from "./memory.js";
import { NewStrand } from "./new-strand.js";
import { DirectoryField, ModelField, NameField } from "./setting-fields.js";

const SANDBOX_MODES = {
  workspace: ["Workspace", "Reads most of the host. Writes its own directories and /tmp."],
  isolated: ["Isolated", "Has no network, and writes only its strand's workspace."],
  off: ["Off", "Commands run unconfined, with all of the operator's access."],
};
const APPROVAL_OPTIONS = [["false", "Run without asking"], ["true", "Wait for my approval"]];
const NUMBER_FIELDS = ["daily_tokens", "daily_cost_usd"];

export function Souls({ path: [id] }) {
  const souls = useList("souls");
  const renderRow = (soul) => html`
    <${Row} key=${soul.id} href="#/souls/${soul.id}" current=${soul.id === id}
      title=${soul.name ?? formatSoulName(soul.id)}>
      <span>${soul.provider ?? "default model"}</span><span>sandbox: ${soul.sandbox}</span>
    <//>`;
  const list = html`
    <header class="top">
      <h1>Souls</h1>
      <${DialogButton} renderDialog=${(onClose) => html`<${NewSoulDialog} onClose=${onClose} />`}>
        New soul
      <//>
    </header>
    <div class="scroll">
      <${PagedList} list=${souls}>${(rows) => html`<ul>${rows.map(renderRow)}</ul>`}<//>
    </div>`;
  return html`<${SplitView} label="Souls" list=${list} open=${id}>
    ${id
      ? html`<${Soul} key=${id} id=${id} />`
      : html`<${EmptyState} icon="souls" title="Choose a soul">
          A soul is one agent: its model, its permissions, and the memory that its strands share.
        <//>`}
  <//>`;
}

function NewSoulDialog({ onClose }) {
  const form = useForm("new-soul", { name: "", sandbox: "workspace" });
  async function createSoul() {
    location.hash = `#/souls/${(await post("souls", normalizeValues(form.values))).id}`;
  }
  return html`<${FormDialog} title="New soul" form=${form} submit=${createSoul}
    submitLabel="Create soul" onClose=${onClose}>
    <${NameField} form=${form} required />
    <${SandboxField} form=${form} />
  <//>`;
}

function SandboxField({ form }) {
  const options = Object.entries(SANDBOX_MODES).map(([mode, [label]]) => [mode, label]);
  return html`<${Field} label="Sandbox" options=${options}
    hint=${SANDBOX_MODES[form.values.sandbox][1]} ...${form.bindField("sandbox")} />`;
}

function Soul({ id }) {
  const { data: soul, error, setData } = useLiveQuery(() => get(`souls/${id}`), [id]);
  if (!soul || error?.status === 404) {
    return html`<${DetailHeader} back="#/souls" title="Soul" /><${ErrorMessage} error=${error} />`;
  }
  return html`
    <${DetailHeader} back="#/souls" title=${soul.name ?? formatSoulName(soul.id)}
      meta=${html`<${TodayUsage} id=${soul.id} /><span class="id">${soul.id}</span>`}>
      <${NewStrand} soul=${soul.id} />
    <//>
    <div class="scroll">
      <div class="column">
        <${SoulSettings} soul=${soul} onSaved=${setData} /><${MemoryEditor} soul=${soul.id} />
      </div>
    </div>`;
}

function TodayUsage({ id }) {
  const { data } = useLiveQuery(() => get("usage", { soul: id, limit: 1 }), [id]);
  const today = data?.find(({ day }) => new Date().toISOString().startsWith(day))?.tokens;
  return data && html`<span>
    ${today
      ? `${formatCount(today.input + today.output)} tokens today, ${formatCost(today)}`
      : "No usage today"}
  </span>`;
}

/** Only edited fields are sent, so a concurrent change to another field is kept. */
function SoulSettings({ soul, onSaved }) {
  const form = useForm(`soul.${soul.id}`, { ...soul, approvals: String(soul.approvals) });
  async function saveSettings() {
    const changes = normalizeValues(form.changes);
    for (const key of NUMBER_FIELDS) if (changes[key]) changes[key] = Number(changes[key]);
    changes.approvals &&= changes.approvals === "true";
    onSaved(await sendMutation("PATCH", `souls/${soul.id}`, changes));
    // Retain what was typed during the request. `form.changes` is what was submitted.
    form.setChanges((latest) => Object.fromEntries(
      Object.entries(latest).filter(([key, text]) => text !== form.changes[key])));
  }
  const capProps = { type: "number", min: 0, placeholder: "No cap" };
  return html`<${SettingsForm} title="Settings" save=${saveSettings} discard=${form.reset}
    isEdited=${Object.keys(form.changes).length > 0}>
    <div class="field-grid">
      <${NameField} form=${form} />
      <${ModelField} form=${form} />
      <${SandboxField} form=${form} />
      <${Field} label="Tool calls" options=${APPROVAL_OPTIONS} ...${form.bindField("approvals")} />
      <${Field} label="Daily cost cap (USD)" step="any" ...${capProps}
        hint="At a cap, turns wait until midnight UTC." ...${form.bindField("daily_cost_usd")} />
      <${Field} label="Daily token cap" ...${capProps} ...${form.bindField("daily_tokens")} />
    </div>
    <${DirectoryField} form=${form} />
  <//>`;
}
