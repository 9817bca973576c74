// The server's API, and the one session that this tab has on it.

const KEPT_CHECKPOINTS = 20;
const RETRY_MS = 2000;

// Two apps may be mounted on one origin.
const stored = (name) => `langcode:${location.pathname}:${name}`;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export class Connection {
  /** What the server last said of the session, or null if there is none. */
  state = null;
  isLost = false;
  #source = null;
  #lastId = 0;

  constructor(onEvent, onChange) {
    this.onEvent = onEvent;
    this.onChange = onChange;
  }

  get hasToken() {
    return sessionStorage.getItem(stored("token")) !== null;
  }

  set token(token) {
    sessionStorage.setItem(stored("token"), token);
  }

  async #fetch(method, path, body) {
    const headers = { Authorization: `Bearer ${sessionStorage.getItem(stored("token"))}` };
    if (body) headers["Content-Type"] = "application/json";
    const response = await fetch(path, { method, headers, body: body && JSON.stringify(body) }).catch(() => {
      throw new Refusal(0, "The server cannot be reached.");
    });
    if (response.ok) return response;
    const fallback = response.status === 413 ? "This is more than the server takes at once." : response.statusText;
    throw new Refusal(response.status, (await response.json().catch(() => ({}))).detail ?? fallback);
  }

  /** Take up the session that this tab had before a reload, or else start one. */
  async open() {
    if (this.state) return;
    const id = sessionStorage.getItem(stored("session"));
    const earlier = id && (await this.#fetch("GET", `sessions/${id}`).catch((error) => {
      if (error.status !== 404) throw error;
    }));
    this.state = await (earlier || (await this.#fetch("POST", "sessions"))).json();
    sessionStorage.setItem(stored("session"), this.state.id);
    this.#lastId = 0;
    this.listen();
  }

  /** Work goes on without its response, and its events come through `listen` like all others. */
  async send(path, body) {
    const response = await this.#fetch("POST", `sessions/${this.state.id}/${path}`, body);
    await response.body?.cancel();
  }

  /** Gives the reason if there can be no checkpoint now. */
  async checkpoint() {
    const { id, checkpoints } = this.state;
    const dropOldest = () => this.#fetch("DELETE", `sessions/${id}/checkpoints/${checkpoints.shift()}`);
    try {
      if (checkpoints.length >= KEPT_CHECKPOINTS) await dropOldest();
      await this.send("checkpoints").catch(async (error) => {
        if (error.status !== 429 || !checkpoints.length) throw error;
        await dropOldest();
        await this.send("checkpoints");
      });
    } catch (error) {
      return error.message;
    }
  }

  listen() {
    if (!this.state || this.#source) return;
    const { id, read_token } = this.state;
    const source = new EventSource(`sessions/${id}/events?${new URLSearchParams({ read_token, after: this.#lastId })}`);
    source.onopen = () => this.#setLost(false);
    source.onmessage = ({ data, lastEventId }) => {
      this.#lastId = Number(lastEventId);
      this.#take(JSON.parse(data));
    };
    source.onerror = () => {
      this.#setLost(true);
      // The browser reconnects by itself after a broken connection, but not after a refusal.
      if (source.readyState === EventSource.CLOSED) this.#learnWhy(id);
    };
    this.#source = source;
  }

  /** Browsers allow a server six connections, so a tab that is out of sight gives up its own. */
  pause() {
    this.#source?.close();
    this.#source = null;
  }

  #take(event) {
    if (event.type === "checkpoint_saved" && this.#lastId > this.state.last_event_id) {
      this.state.checkpoints.push(event.checkpoint);
    } else if (event.type === "session_closed") {
      this.pause();
      this.state = null;
      this.isLost = false;
    }
    this.onEvent(event);
  }

  async #learnWhy(id) {
    this.pause();
    const status = await this.#fetch("GET", `sessions/${id}`).then(() => 200, (error) => error.status);
    if (status === 404 || status === 401) this.#take({ type: "session_closed" });
    else setTimeout(() => this.listen(), RETRY_MS);
  }

  #setLost(isLost) {
    this.isLost = isLost;
    this.onChange();
  }
}
