// Coloured diffs: of a file tool's arguments, and in a call's output.

import { diffLines, splitLines } from "../diff.js";
import { escapeInvisible, pluralize } from "../format.js";
import { html } from "../ui.js";
import { useMemo } from "../vendor/preact-hooks.js";

const MAX_EXPANDED_LINES = 16;
const HUNK_HEADER = /^@@ -\d+(,\d+)? \+\d+(,\d+)? @@/m;
const LINE_CLASSES = { "+": "added", "-": "removed", "@": "note" };

/** Return what a file tool's call replaces, with its other arguments, or null for another call. */
export function parseFileChange({ tool, arguments: callArguments }) {
  let before, after, path, options;
  if (tool === "edit_file") ({ path, old_text: before, new_text: after, ...options } = callArguments);
  if (tool === "write_file") [before, { path, content: after, ...options }] = ["", callArguments];
  const isValid = [path, before, after].every((value) => typeof value === "string");
  return isValid && (before || after) ? { path, before, after, options } : null;
}

/** Display every line of a change. It is omitted once `result` has the complete diff. */
export function FileChange({ before, after, result, isExpanded }) {
  const lines = useMemo(() => {
    // A final newline is displayed, as an empty line, only if the change adds or removes it.
    const isEndChanged = before && after && before.endsWith("\n") !== after.endsWith("\n");
    const rows = diffLines(
      ...[before, after].map((text) => (isEndChanged ? text.split("\n") : splitLines(text))),
    );
    return rows.map(([sign, line]) => sign + escapeInvisible(line));
  }, [before, after]);
  const hasResultDiff = HUNK_HEADER.test(result?.output);
  if (!lines.length || (hasResultDiff && !result.output.includes("[...]"))) return null;
  const body = html`<pre>${renderDiffLines(lines)}</pre>`;
  return isExpanded || (lines.length <= MAX_EXPANDED_LINES && !hasResultDiff)
    ? html`<div class="output">${body}</div>`
    : html`<details class="output">
        <summary>Diff of ${pluralize(lines.length, "line")}</summary>${body}
      </details>`;
}

/** Colour the unified diff in `text`, if it has one. */
export function highlightDiff(text) {
  const start = text.search(HUNK_HEADER);
  return start < 0 ? text : [text.slice(0, start), renderDiffLines(text.slice(start).split("\n"))];
}

/** Render one element for each run of lines with the same sign. */
export function renderDiffLines(lines) {
  const runs = [];
  for (const line of lines) {
    const kind = LINE_CLASSES[line[0]] ?? "";
    if (runs.at(-1)?.kind !== kind) runs.push({ kind, text: "" });
    runs.at(-1).text += `${line}\n`;
  }
  return runs.map(({ kind, text }) => html`<span class="diff-run ${kind}">${text}</span>`);
}
