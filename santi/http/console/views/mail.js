// Mail between agents, by project and thread. Reading here marks nothing read.

import { callMailVerb } from "../api.js";
import { pluralize } from "../format.js";
import { useLiveQuery, usePages } from "../hooks.js";
import { Markdown } from "../markdown.js";
import {
  DetailHeader, EmptyState, ErrorMessage, html, PagedList, RelativeTime, Row, SplitView,
} from "../ui.js";

const PAGE_SIZE = 50;
const POLL_OPTIONS = { everySeconds: 5 };
const HEADERS = ["id", "from", "to", "cc", "kind", "subject", "created"];

const getRows = (value) => (Array.isArray(value) ? value : []); // An empty list is a string.
const toIsoTimestamp = (created) => `${created.replace(" ", "T")}Z`;
const removeReplyPrefix = (subject) => subject.replace(/^re:\s*/i, "");
const formatAddresses = (list) => list.replaceAll(";", ", ");

export function Mail({ path: [chosen, id] }) {
  const { data, error } = useLiveQuery(() => callMailVerb("projects", {}), [], POLL_OPTIONS);
  const projects = getRows(data?.projects).map((each) => each.project);
  const project = chosen ?? projects[0];
  const selectProject = (event) => (location.hash = `#/mail/${event.target.value}`);
  const list = html`
    <header class="top">
      <h1>Mail</h1>
      ${project && html`<select aria-label="Project" value=${project} onChange=${selectProject}>
        ${projects.map((each) => html`<option value=${each}>${each}</option>`)}
      </select>`}
    </header>
    <div class="scroll">
      <${ErrorMessage} error=${error} />
      ${project && html`<${Threads} project=${project} open=${id} />`}
      ${data && !project && html`<${EmptyState} icon="mail" title="No mail projects">
        Agents in a project can write to each other. Create one with <code>santi-mail setup</code>.
      <//>`}
    </div>`;
  return html`<${SplitView} label="Mail" list=${list} open=${id}>
    ${id
      ? html`<${Thread} key="${project}/${id}" project=${project} id=${Number(id)} />`
      : project &&
        html`
          <${EmptyState} icon="mail" title="Choose a thread">Reading here marks nothing read.<//>`}
  <//>`;
}

function Threads({ project, open }) {
  async function load(offset = 0) {
    const query =
      { project_id: project, fields: [...HEADERS, "replies", "updated"], limit: PAGE_SIZE, offset };
    const { threads, more } = await callMailVerb("threads", query);
    return { rows: getRows(threads), next: more && offset + PAGE_SIZE };
  }
  const list = usePages(load, [project], POLL_OPTIONS);
  const empty =
    html`<${EmptyState} icon="mail" title="No mail yet">Threads appear as they begin.<//>`;
  const renderRow = ({ id, subject, from, updated, replies }) => html`
    <${Row} key=${id} href="#/mail/${project}/${id}" current=${String(id) === open}
      title=${subject} aside=${html`<${RelativeTime} at=${toIsoTimestamp(updated)} />`}>
      <span>${from}</span><span>${pluralize(replies + 1, "message")}</span>
    <//>`;
  return html`
    <${PagedList} list=${list} empty=${empty}>${(rows) => html`<ul>${rows.map(renderRow)}</ul>`}<//>`;
}

function Thread({ project, id }) {
  const fullThreadOptions = { fields: HEADERS, replies: true, full: true, all_bodies: true };
  const load = () =>
    callMailVerb("thread", { project_id: project, msg_id: id, ...fullThreadOptions });
  const { data, error } = useLiveQuery(load, [project, id], POLL_OPTIONS);
  const chain = getRows(data?.chain);
  return html`
    <${DetailHeader} back="#/mail/${project}" title=${chain[0]?.subject ?? "Thread"}
      meta=${data && pluralize(chain.length, "message")} />
    <div class="scroll" tabindex="0" role="region" aria-label="Thread">
      <div class="column">
        <${ErrorMessage} error=${error} />
        ${chain.map((each) => html`
          <${MailMessage} key=${each.id} ...${each} body=${data.bodies[each.id]}
            threadSubject=${chain[0].subject} />`)}
        ${(data?.incomplete || data?.withheld > 0) &&
        html`<p class="meta">Part of this thread is erased, or too long to show.</p>`}
      </div>
    </div>`;
}

function MailMessage({ from, to, cc, kind, subject, created, body, threadSubject }) {
  const hasOwnSubject = removeReplyPrefix(subject) !== removeReplyPrefix(threadSubject);
  return html`<article class="card mail-message">
    <header>
      <div class="line"><strong>${from}</strong><${RelativeTime} at=${toIsoTimestamp(created)} /></div>
      <p class="meta">
        ${to && html`<span>to ${formatAddresses(to)}</span>`}
        ${cc && html`<span>cc ${formatAddresses(cc)}</span>`}
        ${kind && html`<span>${kind}</span>`}
      </p>
    </header>
    ${body && hasOwnSubject && html`<h3>${subject}</h3>`}
    ${body ? html`<${Markdown} text=${body} />` : html`<p>${subject}</p>`}
  </article>`;
}
