// The dialog that adds a schedule.

import { fetchAllRows, get, post } from "../api.js";
import { shortenId } from "../format.js";
import { DialogButton, Field, FormDialog, useForm } from "../forms.js";
import { useLiveQuery } from "../hooks.js";
import { html } from "../ui.js";
import { formatStrandName } from "./strand-name.js";

const MAX_STRAND_OPTIONS = 100;
const TIMINGS = [
  ["in_seconds", "Once, after a delay"],
  ["at", "Once, at a date and time"],
  ["every_seconds", "At an interval"],
  ["cron", "On a cron rule"],
];
const UNITS = [["60", "minutes"], ["3600", "hours"], ["86400", "days"]];
const { timeZone } = Intl.DateTimeFormat().resolvedOptions();
const DEFAULTS = { timing: "in_seconds", amount: "1", unit: "3600", tz: timeZone };

export function NewSchedule() {
  const renderDialog = (onClose) => html`<${ScheduleDialog} onClose=${onClose} />`;
  return html`<${DialogButton} renderDialog=${renderDialog}>New schedule<//>`;
}

/** Without `strand`, the dialog offers the latest strands. */
export function ScheduleDialog({ strand, onClose }) {
  const form = useForm(`schedule.${strand?.id ?? ""}`, { ...DEFAULTS, strand: strand?.id });
  async function addSchedule() {
    await createScheduleOnce(form);
    location.hash = "#/schedules";
  }
  return html`<${FormDialog} title="New schedule" form=${form} submit=${addSchedule}
    submitLabel="Add schedule" onClose=${onClose}>
    ${!strand && html`<${StrandField} form=${form} />`}
    <${Field} label="Text to deliver" tag="textarea" required ...${form.bindField("text")} />
    <${Field} label="When" options=${TIMINGS} ...${form.bindField("timing")} />
    <${TimingFields} key=${form.values.timing} form=${form} />
  <//>`;
}

/**
 * The API has no idempotency key for a schedule. The draft's `attempt` records the request and the
 * newest schedule before it, so that a retry after a lost response finds the one that was stored.
 */
async function createScheduleOnce({ values, setChanges }) {
  const request = buildRequest(values);
  const requestJson = JSON.stringify(request);
  const schedules = await fetchAllRows("schedules", { strand: request.strand });
  const attempt = values.attempt?.requestJson === requestJson
    ? values.attempt : { requestJson, previousId: schedules.at(-1)?.id ?? "" };
  if (schedules.some(({ id, text }) => id > attempt.previousId && text === request.text)) return;
  setChanges((old) => ({ ...old, attempt }));
  await post("schedules", request);
}

function buildRequest({ strand, text, timing, amount, unit, at, cron, tz }) {
  if (timing === "cron") return { strand, text, cron, tz };
  const value = timing === "at" ? new Date(at).toISOString() : Math.round(amount * unit);
  return { strand, text, [timing]: value };
}

function StrandField({ form }) {
  const { data, error } = useLiveQuery(() => get("strands", { limit: MAX_STRAND_OPTIONS }), []);
  const options = (data ?? []).map((strand) =>
    [strand.id, formatStrandName(strand, strand.title) ?? shortenId(strand.id)]);
  const hint = error?.message ?? (data?.length === 0 ? "There is none yet. Start one first." : null);
  return html`<${Field} label="Strand" required options=${[["", "Choose…"], ...options]}
    hint=${hint} ...${form.bindField("strand")} />`;
}

function TimingFields({ form: { values: { timing }, bindField } }) {
  if (timing === "at") {
    return html`<${Field} label="Date and time" type="datetime-local" required
      max="9999-12-31T23:59" hint="In ${timeZone}." ...${bindField("at")} />`;
  }
  return html`<div class="field-pair">
    ${timing === "cron"
      ? html`
        <${Field} label="Cron rule" required placeholder="0 9 * * MON-FRI" autocapitalize="off"
          hint="Minute, hour, day, month, weekday" ...${bindField("cron")} />
        <${Field} label="Time zone" required ...${bindField("tz")} />`
      : html`
        <${Field} label=${timing === "in_seconds" ? "Delay" : "Interval"} type="number" min="1"
          step="any" required ...${bindField("amount")} />
        <${Field} label="Unit" options=${UNITS} ...${bindField("unit")} />`}
  </div>`;
}
