// Formatting of values for display.

const UNITS = [["d", 86_400], ["h", 3600], ["min", 60], ["s", 1]];
const TERMINAL_CODES = /\x1b(\[[0-9;?]*[A-Za-z]|\][^\x07\x1b\n]*(\x07|\x1b\\)|\(B)/g;
const CONTROL_CHARACTERS = /[\0-\x08\v\f\x0e-\x1f\x7f-\x9f\u202d\u202e]/g;
const INVISIBLE_CHARACTERS = /(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const compactFormat =
  new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
let soulNames = new Map();

/** Set the names that `formatSoulName` returns. */
export function setSoulNames(souls) {
  soulNames = new Map(souls.map(({ id, name }) => [id, name]));
}

export const formatCount = (number) => compactFormat.format(number);
export const formatHitRate = ({ input, cached }) => `${Math.round((100 * cached) / (input || 1))}%`;
export const pluralize = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
export const formatEnum = (name) => name.replaceAll("_", " ");
export const shortenId = (id) => id.replace(/_[0-9a-f]{26}(?=[0-9a-f]{6}$)/, " ");
export const formatSoulName = (id) =>
  soulNames.get(id) ?? (id === "soul_default" ? "default soul" : shortenId(id));
export const getMessageText = (message) =>
  message.content.parts.flatMap((p) => p.text ?? []).join("\n");

export function formatCost({ cost_usd: costUsd, cost_partial: isPartial }) {
  if (costUsd === null) return isPartial ? "cost unknown" : "$0.00";
  const amount = costUsd > 0 && costUsd < 0.0001
    ? "<$0.0001" : `$${costUsd.toFixed(costUsd > 0 && costUsd < 0.1 ? 4 : 2)}`;
  return isPartial ? `${amount} (partial)` : amount;
}

/** Round down to the two largest units or, with `exact`, use the largest that divides `seconds`. */
export function formatDuration(seconds, exact = false) {
  const isSuitableUnit = ([, size]) => seconds >= size && !(exact && seconds % size);
  const index = UNITS.findIndex(isSuitableUnit);
  if (index < 0) return "0 s";
  return UNITS.slice(index, index + 2)
    .map(([unit, size], n) => [Math.floor((n ? seconds % UNITS[index][1] : seconds) / size), unit])
    .flatMap(([count, unit]) => (count ? [count, unit] : []))
    .join(" ");
}

/** Format in the browser's locale and time zone. The year is omitted if it is the current one. */
export function formatDateTime(timestamp, options) {
  const date = new Date(timestamp);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  const fields = { year, month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
  return date.toLocaleString(undefined, { ...fields, ...options });
}

/** Return the distance from now if it is under an hour, or else the date and time. */
export function formatRelativeTime(timestamp) {
  const seconds = (Date.parse(timestamp) - Date.now()) / 1000;
  if (Math.abs(seconds) >= 3600) return formatDateTime(timestamp);
  if (seconds >= 5) return `in ${formatDuration(seconds)}`;
  return seconds > -60 ? "now" : `${Math.floor(-seconds / 60)} min ago`;
}

/** Normalize newlines. Escape controls (invisible) and direction overrides (they reverse text). */
export const escapeControls = (text) =>
  text.replace(/\r\n?/g, "\n").replace(CONTROL_CHARACTERS, formatCodePoint);

/** Escape all that could hide or reorder text, so that a reviewed command displays as it runs. */
export function escapeInvisible(text) {
  const collapseBlankLines = (run) => `\n⟨${run.split("\n").length - 2} blank lines⟩\n`;
  return text
    .replace(INVISIBLE_CHARACTERS, formatCodePoint)
    .replace(/\n([ \t]*\n){3,}/g, collapseBlankLines);
}

export const stripTerminalCodes = (text) => text.replace(TERMINAL_CODES, "");

function formatCodePoint(character) {
  return `⟨U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}⟩`;
}
