// Dialogs, menus and form fields.

import { ActionFailure, useAction } from "./actions.js";
import { useDraft } from "./drafts.js";
import { ActionButton, html, Icon } from "./ui.js";
import { useId, useLayoutEffect, useRef, useState } from "./vendor/preact-hooks.js";

/**
 * The state of a form. `changes` has only the edited fields, and is stored as the draft `name`, so
 * the other fields follow `defaults`. `bindField(key)` returns the props of that field's control.
 */
export function useForm(name, defaults) {
  const [changes, setChanges] = useDraft(name, {});
  const values = { ...defaults, ...changes };
  const bindField = (key) => ({
    value: values[key] ?? "",
    onInput: ({ target }) => setChanges((old) => ({ ...old, [key]: target.value })),
  });
  return { values, changes, bindField, setChanges, reset: () => setChanges(undefined) };
}

/** Trim each value of a form, and replace a blank one with null. */
export const normalizeValues = (values) =>
  Object.fromEntries(Object.entries(values).map(([key, text]) => [key, text.trim() || null]));

/** A labelled control: a `select` if it has `options` (`[value, label]` pairs), or else `tag`. */
export function Field({ label, hint, options, tag = "input", ...props }) {
  const id = useId();
  const attributes = { id, "aria-describedby": hint && `${id}-hint`, ...props };
  return html`<div class="field">
    <label for=${id}>${label}</label>
    ${options
      ? html`<select ...${attributes}>
          ${options.map(([value, text]) => html`<option value=${value}>${text}</option>`)}
        </select>`
      : html`<${tag} autocomplete="off" ...${attributes} />`}
    ${hint && html`<p class="meta" id="${id}-hint">${hint}</p>`}
  </div>`;
}

/** A modal dialog, open while it is mounted. Closing it restores the focus. */
export function Dialog({ title, kind = "", onClose, children }) {
  const dialog = useRef();
  const titleId = useId();
  useLayoutEffect(() => {
    const element = dialog.current;
    element.showModal();
    return () => element.close();
  }, []);
  return html`<dialog ref=${dialog} class=${kind} aria-labelledby=${titleId} onClose=${onClose}>
    <h2 id=${titleId}>${title}</h2>
    ${children}
  </dialog>`;
}

/** A dialog that closes once `submit` succeeds. Escape keeps the draft, and Cancel deletes it. */
export function FormDialog({ title, form, submit, submitLabel, submitKind, onClose, children }) {
  const { run, busy } = useAction();
  function discard() {
    form?.reset();
    onClose();
  }
  function handleSubmit(event) {
    event.preventDefault();
    run(() => submit().then(discard));
  }
  return html`<${Dialog} title=${title} onClose=${onClose}>
    <form class="form" onSubmit=${handleSubmit}>
      ${children}
      <${ActionFailure} />
      <div class="actions">
        <button type="button" onClick=${discard}>Cancel</button>
        <button class=${submitKind ?? "primary"} aria-disabled=${busy}>${submitLabel}</button>
      </div>
    </form>
  <//>`;
}

/** A button that opens the dialog that `renderDialog(onClose)` returns. */
export function DialogButton({ renderDialog, children, ...props }) {
  const [isOpen, setOpen] = useState(false);
  return html`
    <button type="button" aria-haspopup="dialog" onClick=${() => setOpen(true)} ...${props}>
      ${children}
    </button>
    ${isOpen && renderDialog(() => setOpen(false))}`;
}

/** A button that opens a list of buttons. Each of `items` is `[label, onSelect, class]`. */
export function Menu({ label, items }) {
  const id = useId();
  const popover = useRef();
  function alignPopover({ currentTarget }) {
    const { bottom, right } = currentTarget.getBoundingClientRect();
    popover.current.style.inset = `${bottom + 4}px ${innerWidth - right}px auto auto`;
  }
  function selectItem(onSelect) {
    popover.current.hidePopover();
    onSelect();
  }
  return html`
    <button type="button" class="icon-button" popovertarget=${id} aria-label=${label} title=${label}
      onClick=${alignPopover}><${Icon} name="more" /></button>
    <div class="menu" id=${id} ref=${popover} popover="auto" role="group">
      ${items.map(([text, onSelect, kind]) => html`
        <button type="button" class=${kind} onClick=${() => selectItem(onSelect)}>${text}</button>`)}
    </div>`;
}

/** A section of a page with Save and Discard buttons, which are enabled while `isEdited`. */
export function SettingsForm({ title, isEdited, save, discard, children }) {
  const { run, busy } = useAction();
  const [isSaved, setSaved] = useState(false);
  function handleSubmit(event) {
    event.preventDefault();
    if (isEdited) run(() => save().then(() => setSaved(true)));
  }
  const status = isEdited ? "Not saved yet" : isSaved && "Saved";
  return html`<form class="form card" aria-label=${title} onSubmit=${handleSubmit}
    onInput=${() => setSaved(false)}>
    <h2>${title}</h2>
    ${children}
    <div class="actions">
      <p class="meta grow" role="status">${status}</p>
      ${isEdited && html`
        <${ActionButton} work=${() => (setSaved(false), discard())} confirm="Discard edits?">
          Discard
        <//>`}
      <button class=${isEdited ? "primary" : ""} aria-disabled=${busy || !isEdited}>Save</button>
    </div>
  </form>`;
}
