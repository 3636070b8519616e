// The form that prompts for the operator key.

import { ActionFailure, useAction } from "../actions.js";
import { get, storeKey } from "../api.js";
import { html } from "../ui.js";
import { useEffect } from "../vendor/preact-hooks.js";

const INVALID_KEY_ERROR = new Error("That is not this server's key. Copy it again.");

export function Unlock({ isRejected, done }) {
  const { run, busy } = useAction();
  useEffect(() => void (isRejected && run(() => Promise.reject(INVALID_KEY_ERROR))), []);
  function submit(event) {
    event.preventDefault();
    const key = event.target.querySelector("input").value.trim();
    run(async () => {
      if (!/^[!-~]+$/.test(key)) throw INVALID_KEY_ERROR;
      storeKey(key);
      await get("status").catch((error) =>
        Promise.reject(error.status === 401 ? INVALID_KEY_ERROR : error),
      );
      done();
    });
  }
  return html`<main class="unlock">
    <form class="card" onSubmit=${submit}>
      <h1 class="brand"><img src="console/icon.svg" alt="" />santi</h1>
      <p>This server needs its operator key. Run <code>santi-api key</code> on its host to see it.</p>
      <label>Operator key<input type="password" autocomplete="off" required autofocus /></label>
      <${ActionFailure} />
      <button class="primary" aria-disabled=${busy}>Unlock</button>
      <p class="meta">The key is forgotten when this tab closes.</p>
    </form>
  </main>`;
}
