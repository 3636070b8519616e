// Line-based comparison and merging of texts.

const MAX_TABLE_CELLS = 4_000_000;

/** Return `[sign, line]` pairs, where `sign` is " " (in both), "-" (removed) or "+" (added). */
export function diffLines(before, after) {
  const maxCommon = Math.min(before.length, after.length);
  let [prefix, suffix] = [0, 0];
  while (prefix < maxCommon && before[prefix] === after[prefix]) prefix++;
  while (prefix + suffix < maxCommon && before.at(-1 - suffix) === after.at(-1 - suffix)) suffix++;
  const sliceMiddle = (lines) => lines.slice(prefix, lines.length - suffix);
  return [
    ...signLines(" ", before.slice(0, prefix)),
    ...alignLines(sliceMiddle(before), sliceMiddle(after)),
    ...signLines(" ", before.slice(before.length - suffix)),
  ];
}

export const splitLines = (text) => (text ? text.replace(/\n$/, "").split("\n") : []);

/**
 * Apply the edits of both `ours` and `theirs` to `base`. Every line that either added is kept, so
 * a line that both changed appears in both versions.
 */
export function mergeTexts(base, ours, theirs) {
  const baseLines = splitLines(base);
  const [ourEdits, theirEdits] = [ours, theirs].map((text) => indexEdits(baseLines, text));
  return ourEdits.flatMap(({ added, isRemoved }, index) => {
    const other = theirEdits[index];
    const isKept = index < baseLines.length && !isRemoved && !other.isRemoved;
    const isSameAddition = JSON.stringify(added) === JSON.stringify(other.added);
    return [...added, ...(isSameAddition ? [] : other.added), ...(isKept ? [baseLines[index]] : [])];
  }).map((line) => `${line}\n`).join("");
}

/** For each base line, and for the end: the lines added before it, and whether it is removed. */
function indexEdits(baseLines, text) {
  const edits = [{ added: [] }];
  for (const [sign, line] of diffLines(baseLines, splitLines(text))) {
    if (sign === "+") {
      edits.at(-1).added.push(line);
    } else {
      edits.at(-1).isRemoved = sign === "-";
      edits.push({ added: [] });
    }
  }
  return edits;
}

const signLines = (sign, lines) => lines.map((line) => [sign, line]);

/** Align by longest common subsequence. Over `MAX_TABLE_CELLS`, no line counts as common. */
function alignLines(before, after) {
  const rows = [];
  let [i, j] = [0, 0];
  if (before.length * after.length <= MAX_TABLE_CELLS) {
    const lengths = buildLengthTable(before, after);
    while (i < before.length && j < after.length) {
      if (before[i] === after[j]) {
        rows.push([" ", before[i++]]);
        j++;
      } else {
        rows.push(lengths[i + 1][j] >= lengths[i][j + 1] ? ["-", before[i++]] : ["+", after[j++]]);
      }
    }
  }
  return [...rows, ...signLines("-", before.slice(i)), ...signLines("+", after.slice(j))];
}

/** `table[i][j]` is the length of the longest common subsequence from `before[i]`, `after[j]`. */
function buildLengthTable(before, after) {
  const table = Array.from({ length: before.length + 1 }, () => new Uint16Array(after.length + 1));
  for (let i = before.length - 1; i >= 0; i--) {
    for (let j = after.length - 1; j >= 0; j--) {
      table[i][j] = before[i] === after[j]
        ? table[i + 1][j + 1] + 1 : Math.max(table[i + 1][j], table[i][j + 1]);
    }
  }
  return table;
}
