// Creating a strand: at once, or with a name and a directory.

import { post } from "../api.js";
import { formatSoulName } from "../format.js";
import { DialogButton, Field, FormDialog, normalizeValues, useForm } from "../forms.js";
import { ActionButton, AllSouls, html, Icon } from "../ui.js";
import { useContext } from "../vendor/preact-hooks.js";
import { DirectoryField, NameField } from "./setting-fields.js";

const DIALOG_LABEL = "Start a strand in a directory";

export const openStrand = ({ strand }) => void (location.hash = `#/strands/${strand.id}`);
const createStrand = (fields) => post("strands", normalizeValues(fields)).then(openStrand);

export function NewStrand({ soul = "" }) {
  const renderDialog = (onClose) => html`<${NewStrandDialog} soul=${soul} onClose=${onClose} />`;
  return html`<div class="button-group">
    <${ActionButton} work=${() => createStrand({ soul })}>New strand<//>
    <${DialogButton} class="icon-button" aria-label=${DIALOG_LABEL} title=${DIALOG_LABEL}
      renderDialog=${renderDialog}><${Icon} name="directory" /><//>
  </div>`;
}

function NewStrandDialog({ soul, onClose }) {
  const souls = useContext(AllSouls);
  const form = useForm(`new-strand.${soul}`, { soul: soul || "soul_default" });
  return html`<${FormDialog} title="New strand" form=${form} submitLabel="Start strand"
    submit=${() => createStrand(form.values)} onClose=${onClose}>
    <${DirectoryField} form=${form}
      fallback=${souls.find(({ id }) => id === form.values.soul)?.directory} />
    <${NameField} form=${form} placeholder="Optional" />
    <${Field} label="Soul" options=${souls.map(({ id }) => [id, formatSoulName(id)])}
      ...${form.bindField("soul")} />
  <//>`;
}
