// A strand's menu: its settings, scheduling, pausing, forking and ending.

import { useAction } from "../actions.js";
import { post, sendMutation } from "../api.js";
import { FormDialog, Menu, normalizeValues, useForm } from "../forms.js";
import { ActionButton, AllSouls, html } from "../ui.js";
import { useContext, useState } from "../vendor/preact-hooks.js";
import { discardAttachments } from "./attachments.js";
import { openStrand } from "./new-strand.js";
import { ScheduleDialog } from "./schedule-form.js";
import { DirectoryField, ModelField, NameField } from "./setting-fields.js";
import { StrandName } from "./strand-name.js";

const togglePause = ({ id, paused }) => post(`strands/${id}/${paused ? "resume" : "pause"}`);

export function StrandMenu({ strand }) {
  const { run } = useAction();
  const [OpenDialog, setOpenDialog] = useState(null);
  const buildOpener = (dialog) => () => setOpenDialog(() => dialog);
  const items = [
    ["Rename or configure…", buildOpener(SettingsDialog)],
    ["Add a schedule…", buildOpener(ScheduleDialog)],
    [strand.paused ? "Resume" : "Pause", () => run(() => togglePause(strand))],
    ["Fork", () => run(() => post(`strands/${strand.id}/fork`).then(openStrand))],
    ["End strand…", buildOpener(EndDialog), "danger"],
  ];
  return html`
    <${Menu} label="Strand actions" items=${items} />
    ${OpenDialog && html`<${OpenDialog} strand=${strand} onClose=${() => setOpenDialog(null)} />`}`;
}

export function PauseNotice({ strand }) {
  return strand.paused && html`<div class="blocker line">
    <p class="grow">Paused. Messages are queued, and no new turn starts.</p>
    <${ActionButton} work=${() => togglePause(strand)}>Resume<//>
  </div>`;
}

function SettingsDialog({ strand, onClose }) {
  const soul = useContext(AllSouls).find(({ id }) => id === strand.soul);
  const form = useForm(`strand.${strand.id}`, strand);
  const save = () => sendMutation("PATCH", `strands/${strand.id}`, normalizeValues(form.changes));
  return html`<${FormDialog} title="Strand settings" form=${form} submit=${save} submitLabel="Save"
    onClose=${onClose}>
    <${NameField} form=${form} placeholder="Its first message" />
    <${DirectoryField} form=${form} fallback=${soul?.directory} />
    <${ModelField} form=${form} fallback=${soul?.provider} />
  <//>`;
}

function EndDialog({ strand, onClose }) {
  async function endStrand() {
    await sendMutation("DELETE", `strands/${strand.id}`);
    discardAttachments(strand.id);
    location.hash = "#/strands";
  }
  return html`<${FormDialog} title="End this strand?" submit=${endStrand} submitLabel="End strand"
    submitKind="danger" onClose=${onClose}>
    <blockquote><${StrandName} id=${strand.id} strand=${strand} /></blockquote>
    <p>
      Its transcript, workspace, jobs, schedules and sub-agents are deleted permanently. Its forks
      and its project directory are kept.
    </p>
  <//>`;
}
