// The application shell: authentication, routing, the overview stream and navigation.

import { ActionFailure, clearConnectionFailure, clearFailure } from "./actions.js";
import { bus, clearKey, fetchAllRows, hasKey, publishChange, streamEvents } from "./api.js";
import { setSoulNames } from "./format.js";
import { useListener, useLiveQuery, useWhileVisible } from "./hooks.js";
import { AllSouls, html, Icon } from "./ui.js";
import { render } from "./vendor/preact.js";
import { useEffect, useRef, useState } from "./vendor/preact-hooks.js";
import { Jobs } from "./views/jobs.js";
import { Mail } from "./views/mail.js";
import { Overview, usePendingActions } from "./views/overview.js";
import { Schedules } from "./views/schedules.js";
import { Souls } from "./views/souls.js";
import { PendingStrandIds, Strands } from "./views/strands.js";
import { Unlock } from "./views/unlock.js";
import { Usage } from "./views/usage.js";

const VIEWS = {
  overview: ["Overview", Overview],
  strands: ["Strands", Strands],
  souls: ["Souls", Souls],
  jobs: ["Jobs", Jobs],
  schedules: ["Schedules", Schedules],
  mail: ["Mail", Mail],
  usage: ["Usage", Usage],
};

function App() {
  const [lock, setLock] = useState(null);
  useListener(bus, "locked", () => {
    const isRejected = hasKey();
    setLock((old) => old ?? { isRejected });
    clearKey();
  });
  if (lock) return html`<${Unlock} isRejected=${lock.isRejected} done=${() => setLock(null)} />`;
  return html`<${Console} />`;
}

function Console() {
  const [view, ...path] = useRoute();
  const [title, View] = VIEWS[view];
  const online = useOverviewStream();
  const pendingActions = usePendingActions();
  const pendingCount = pendingActions.data?.count;
  const { data: souls = [] } = useLiveQuery(() => fetchAllRows("souls"), [], { everySeconds: 60 });
  setSoulNames(souls);
  const main = useRef();
  useListener(window, "hashchange", clearFailure);
  useEffect(() => {
    document.title = `${pendingCount ? `(${pendingCount}) ` : ""}${title} · santi`;
  }, [title, pendingCount]);
  return html`
    <button class="skip" onClick=${() => main.current.focus()}>Skip to content</button>
    <${Navigation} view=${view} pendingCount=${pendingCount} online=${online} />
    <main ref=${main} tabindex="-1">
      <div role="status">
        ${online === false && html`<p class="offline">The connection is lost. Reconnecting…</p>`}
      </div>
      <${ActionFailure} />
      <${AllSouls.Provider} value=${souls}>
        <${PendingStrandIds.Provider} value=${pendingActions.data?.pendingStrandIds}>
          <${View} path=${path} pendingActions=${pendingActions} />
        <//>
      <//>
    </main>`;
}

function Navigation({ view, pendingCount, online }) {
  function lockConsole() {
    clearKey();
    location.reload();
  }
  return html`<nav class="sidebar" aria-label="Views">
    <span class="brand"><img src="console/icon.svg" alt="" />santi</span>
    ${Object.entries(VIEWS).map(([name, [title]]) => html`
      <a href="#/${name}" aria-current=${name === view ? "page" : null}>
        <${Icon} name=${name} />${title}
        ${name === "overview" && pendingCount && html`<span class="badge">
          ${pendingCount}<span class="visually-hidden"> to decide</span>
        </span>`}
      </a>`)}
    ${hasKey() && html`<button onClick=${lockConsole}><${Icon} name="lock" />Lock</button>`}
    <footer>
      <span class="state ${online ? "good" : ""}">${online ? "Connected" : "Connecting"}</span>
    </footer>
  </nav>`;
}

/** Parse `#/VIEW/PART/…`. Parts are used in API paths, so only identifiers are accepted. */
function useRoute() {
  const [hash, setHash] = useState(location.hash);
  useListener(window, "hashchange", () => setHash(location.hash));
  useEffect(() => setHash(location.hash), []);
  const parts = hash.split("/").slice(1);
  const isValid = parts.every((part) => /^\w[\w.-]*$/.test(part));
  return isValid && Object.hasOwn(VIEWS, parts[0]) ? parts : ["overview"];
}

function useOverviewStream() {
  const [online, setOnline] = useState(null);
  function handleEvent(event) {
    if (event.type !== "open") return publishChange(event);
    setOnline(true);
    clearConnectionFailure();
    publishChange({ type: "resync" });
  }
  useWhileVisible(
    (signal) => streamEvents("events", signal, handleEvent, () => setOnline(false)), [],
  );
  return online;
}

render(html`<${App} />`, document.body);
