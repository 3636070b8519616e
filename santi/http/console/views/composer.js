// The message input, with the Send, Steer and Stop buttons.

import { useAction } from "../actions.js";
import { post } from "../api.js";
import { useDraft } from "../drafts.js";
import { ActionButton, html } from "../ui.js";
import { useEffect, useRef } from "../vendor/preact-hooks.js";
import { AttachmentControls, useAttachments } from "./attachments.js";

/** `request` is an idempotency key, so a resend after a lost response cannot deliver twice. */
const createDraft = (text) =>
  text && { text, request: crypto.getRandomValues(new Uint32Array(4)).join("-") };

export function Composer({ id, running, onSent }) {
  const [{ text, request }, setDraft] = useDraft(`message.${id}`, { text: "" });
  const { run, busy } = useAction();
  const attachments = useAttachments(id);
  const textarea = useRef();
  const hasKeyboard = matchMedia("(pointer: fine)").matches;
  useEffect(() => void (hasKeyboard && textarea.current.focus()), []);

  function submit(event) {
    event.preventDefault();
    const { files, isLoading, removeFiles } = attachments;
    if (isLoading || !(text.trim() || files.length)) return;
    const content = files.map(({ part }) => part);
    if (text.trim()) content.unshift({ type: "text", text });
    const requestKey = [request, ...files.map(({ key }) => key)].join("+");
    run(async () => {
      await post(`strands/${id}/send`, { content, request: requestKey });
      removeFiles(files);
      // Retain what was typed during the request.
      setDraft((draft) =>
        draft.text.startsWith(text) ? createDraft(draft.text.slice(text.length)) : draft);
      await onSent();
    });
  }

  function handleKeyDown(event) {
    if (event.key === "Enter" && hasKeyboard && !event.shiftKey && !event.isComposing) submit(event);
  }

  return html`<form class="composer" onSubmit=${submit} ...${attachments.formProps}>
    <${AttachmentControls} ...${attachments} />
    <textarea ref=${textarea} rows="1" aria-label="Message" value=${text}
      placeholder=${running ? "Steer this turn" : "Send a message"}
      onInput=${(event) => setDraft(createDraft(event.target.value))} onKeyDown=${handleKeyDown} />
    ${running &&
    html`<${ActionButton} kind="danger" work=${() => post(`strands/${id}/stop`)}>Stop<//>`}
    <button class="primary" aria-disabled=${busy}>${running ? "Steer" : "Send"}</button>
  </form>`;
}
