// Texts that will be delivered to strands later.

import { sendMutation } from "../api.js";
import { formatDateTime, formatDuration } from "../format.js";
import { useList } from "../hooks.js";
import { ActionButton, EmptyState, html, PagedList } from "../ui.js";
import { NewSchedule } from "./schedule-form.js";
import { StrandLink } from "./strand-name.js";

const NEXT_TIME_OPTIONS = { weekday: "short", timeZoneName: "short" };

export function Schedules() {
  const list = useList("schedules", {}, { everySeconds: 5 });
  const empty = html`<${EmptyState} icon="schedules" title="No schedules">
    A schedule sends a text to a strand later, once or repeatedly. Agents can add their own.
  <//>`;
  return html`<div class="page">
    <header class="top"><h1>Schedules</h1><${NewSchedule} /></header>
    <${PagedList} list=${list} empty=${empty}>
      ${(rows) => rows.map((each) => html`<${Schedule} key=${each.id} ...${each} />`)}
    <//>
  </div>`;
}

function Schedule({ id, strand, text, next, every_seconds, cron, tz, deliveries }) {
  const every = every_seconds ? `Every ${formatDuration(every_seconds, true)}` : "Once";
  const remainingSeconds = (Date.parse(next) - Date.now()) / 1000;
  const remove = () => sendMutation("DELETE", `schedules/${id}`);
  return html`<article class="card schedule line">
    <div class="grow">
      <p class="plain excerpt">${text}</p>
      <p class="meta">
        <strong>${cron ? html`<code>${cron}</code> ${tz}` : every}</strong>
        <span>
          next <time dateTime=${next}>${formatDateTime(next, NEXT_TIME_OPTIONS)}</time>
          ${remainingSeconds >= 1 && `, in ${formatDuration(remainingSeconds)}`}
        </span>
        <span>${deliveries} delivered</span>
        <${StrandLink} id=${strand} />
      </p>
    </div>
    <${ActionButton} work=${remove} confirm="Remove for good?">Remove<//>
  </article>`;
}
