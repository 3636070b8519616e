// The editor of a soul's MEMORY.md, which its agents may write at any time.

import { get, sendMutation } from "../api.js";
import { diffLines, mergeTexts, splitLines } from "../diff.js";
import { useDraft } from "../drafts.js";
import { Field, SettingsForm } from "../forms.js";
import { useLiveQuery } from "../hooks.js";
import { ErrorMessage, html } from "../ui.js";
import { renderDiffLines } from "./file-changes.js";

const normalizeNewlines = (text) => text.replace(/\r\n?/g, "\n"); // As a textarea does.

/** A draft has the edited `text`, its `base` memory, and the lines last merged into it. */
export function MemoryEditor({ soul }) {
  const path = `souls/${soul}/memory`;
  const { data: stored, error, setData } = useLiveQuery(() => get(path), [soul], { everySeconds: 5 });
  const [draft, setDraft] = useDraft(`memory.${soul}`, null);
  if (!stored) return html`<${ErrorMessage} error=${error} />`;

  async function saveMemory() {
    const { text, base } = draft;
    let saved;
    try {
      saved = await sendMutation("PUT", path, { text, expected_version: base.version });
    } catch (error) {
      if (error.status !== 409) throw error;
      saved = await get(path);
      if (saved.version === base.version) throw error;
      // Equal texts mean that an earlier request succeeded, and its response was lost.
      if (saved.text !== text) return setDraft((latest) => latest && rebaseDraft(latest, saved));
    }
    setData(saved);
    // Retain what was typed during the request.
    setDraft((latest) =>
      latest && latest.text !== text ? { text: latest.text, base: saved } : undefined);
  }

  const editText = ({ target }) => setDraft({ base: stored, ...draft, text: target.value });
  return html`<${SettingsForm} title="Memory" isEdited=${Boolean(draft)} save=${saveMemory}
    discard=${() => setDraft(undefined)}>
    <${ErrorMessage} error=${error} />
    <${Field} label="MEMORY.md" tag="textarea" class="code" value=${(draft ?? stored).text}
      onInput=${editText} placeholder="What this soul should always know"
      hint="It is in the prompt of each of this soul's strands, and the agent also edits it." />
    ${draft?.mergedLines && html`<div class="merge" role="alert">
      <p>
        The memory changed while you were editing, so nothing was saved. These changes are now
        merged into your text. Review it, and save again.
      </p>
      <pre tabindex="0">${renderDiffLines(draft.mergedLines)}</pre>
    </div>`}
  <//>`;
}

function rebaseDraft({ text, base }, current) {
  const [before, after] = [base.text, current.text].map(normalizeNewlines);
  const changes = diffLines(splitLines(before), splitLines(after)).filter(([sign]) => sign !== " ");
  const mergedLines = changes.map((row) => row.join(""));
  return { text: mergeTexts(before, text, after), base: current, mergedLines };
}
