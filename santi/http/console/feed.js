// A bounded window on one strand's timeline, kept current by the strand's event stream.

import { fetchPage } from "./api.js";

const PAGE_SIZE = 60;
const MAX_ENTRIES = 240;

export class Feed {
  entries = []; // Consecutive `seq` values.
  effects = new Map();
  latestSeq = 0; // The strand's last `seq`.
  loaded = false;
  following = true; // Scrolled to the end, so the oldest entries may be evicted.
  turn = null;
  activity = null;
  text = ""; // Streamed, and not stored yet.
  thinking = "";
  isThinkingUnfolded = false; // Carried over to the entry that replaces the streamed thinking.

  /** `targetSeq` is the `seq` to open at, instead of the end. */
  constructor(strand, targetSeq, onChange) {
    Object.assign(this, { strand, targetSeq, onChange, following: !targetSeq });
    this.queue = Promise.resolve();
  }

  get firstSeq() {
    return this.entries[0]?.seq ?? 1;
  }

  get lastSeq() {
    return this.entries.at(-1)?.seq ?? 0;
  }

  get hasLatestEntry() {
    return this.lastSeq >= this.latestSeq;
  }

  handleEvent(event) {
    return this.#enqueue(
      () => (event.type === "open" ? this.#handleOpen(event) : this.#applyEvent(event)),
    );
  }

  loadEarlier() {
    return this.#enqueue(async () => {
      const fetched = await this.#fetchEntries({ order: "desc", to: this.firstSeq - 1 || 1 });
      const older = fetched.filter((entry) => entry.seq < this.firstSeq);
      this.#setEntries([...older, ...this.entries].slice(0, MAX_ENTRIES));
    });
  }

  loadLater() {
    return this.#enqueue(async () => {
      this.#setEntries(
        [...this.entries, ...(await this.#fetchEntries({ from: this.lastSeq + 1 }))]
          .slice(-MAX_ENTRIES),
      );
    });
  }

  loadLatest() {
    return this.#enqueue(async () => {
      if (!this.hasLatestEntry) this.#setEntries(await this.#fetchEntries({ order: "desc" }));
      this.following = true;
    });
  }

  // Events and page loads are serialized, so that neither sees the other's partial update.
  #enqueue(step) {
    const done = this.queue.then(step).then(this.onChange);
    this.queue = done.catch(() => {});
    return done;
  }

  /** Unless the stream `resumed`, reload the window, since effects may also have changed. */
  async #handleOpen({ resumed, next, turn, text }) {
    if (resumed) return;
    const size = Math.max(this.entries.length, PAGE_SIZE);
    const start = this.loaded ? this.firstSeq : Math.max(this.targetSeq - PAGE_SIZE / 2, 1);
    const keepPosition = !this.following && start < next;
    const query = keepPosition
      ? { from: start, limit: Math.min(size + PAGE_SIZE, MAX_ENTRIES) }
      : { order: "desc" };
    this.#setEntries(await this.#fetchEntries({ limit: size, ...query }));
    this.latestSeq = Math.max(next - 1, this.lastSeq);
    Object.assign(this, { turn, text, thinking: "", activity: null, loaded: true });
  }

  async #applyEvent(event) {
    const { type, beat } = event;
    if (event.seq) this.#appendEntry(event);
    else if (type === "effect") this.#updateEffect(event.effect);
    else if (type === "thinking") this.thinking += event.text;
    else if (type === "message" && beat === "delta") this.text += event.text;
    else if (type === "message" && beat === "reset") this.text = this.thinking = "";
    else if (type === "turn" && beat === "active") this.activity = event.activity.state;
    else if (type === "turn" && beat === "started") this.turn = event.turn.id;
    else if (type === "turn" && (beat === "completed" || beat === "failed")) {
      Object.assign(this, { turn: null, activity: null, text: "", thinking: "" });
      if (beat === "failed") await this.#loadFailure();
    }
  }

  #appendEntry({ seq, message, thinking, call, result }) {
    if (thinking) this.thinking = "";
    if (message?.message.role === "soul") this.text = this.thinking = "";
    this.latestSeq = Math.max(this.latestSeq, seq);
    const hasCapacity = this.following || this.entries.length < MAX_ENTRIES;
    if (seq !== this.lastSeq + 1 || !hasCapacity) return;
    const entry = { seq, message: message?.message, thinking, call, result };
    if (thinking) [entry.isUnfolded, this.isThinkingUnfolded] = [this.isThinkingUnfolded, false];
    this.#setEntries([...this.entries, entry].slice(-MAX_ENTRIES));
  }

  #updateEffect(effect) {
    const known = this.effects.get(effect.id);
    if (!known || known.updated <= effect.updated) this.effects.set(effect.id, effect);
  }

  #setEntries(entries) {
    this.entries = entries;
    if (this.effects.size < 2 * MAX_ENTRIES) return;
    // An effect is published before its call, so `prepared` effects are retained too.
    const visibleEffectIds = new Set(entries.map((entry) => entry.call?.effect));
    for (const [id, effect] of this.effects) {
      if (!visibleEffectIds.has(id) && effect.state !== "prepared") this.effects.delete(id);
    }
  }

  /** The failure of a turn is not an event of the timeline, so reread the turn's last entry. */
  async #loadFailure() {
    if (!this.hasLatestEntry || !this.lastSeq) return;
    const [entry] = await this.#fetchEntries({ from: this.lastSeq, to: this.lastSeq });
    const { failure } = entry ?? {};
    if (failure) this.entries = this.entries.with(-1, { ...this.entries.at(-1), failure });
  }

  /** Return entries in ascending order. A failure's row is merged into the entry of its `seq`. */
  async #fetchEntries({ limit = PAGE_SIZE, ...query }) {
    const isAscending = query.order !== "desc";
    // An ascending page can end between an entry and its failure, so it has one row of lookahead.
    const path = `strands/${this.strand}/timeline`;
    const { rows, next } = await fetchPage(path, { ...query, limit: limit + isAscending });
    if (!isAscending) rows.reverse();
    else if (next && rows.length > 1 && !rows.at(-1).failure) rows.pop();
    for (const { effect } of rows) if (effect) this.#updateEffect(effect);
    return rows.flatMap((row, index) =>
      row.failure ? [] : { ...row, failure: rows[index + 1]?.failure });
  }
}
