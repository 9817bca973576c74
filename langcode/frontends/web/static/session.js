// This tab's session on the server. It opens the session, listens to its events, and reconnects when the server is lost.
// The tab's address names the session. An address that names none gets a new session at the first cell or upload.

import { request, requestJson } from "./api.js";

export const KEPT_CHECKPOINTS = 20;
const RETRY_MS = 1500;

export function addressOf(id) {
  return id ? `${location.pathname}?session=${id}` : location.pathname;
}

export class Session {
  /** The session's id, or null if there is none yet. Any other text in the address would change a request's path. */
  id = new URLSearchParams(location.search).get("session")?.replace(/[^0-9a-f]/g, "0") || null;
  /** The server's latest answer to GET /sessions/{id}, or null if no session is open. */
  state = null;
  /** The server's answer to GET /options. */
  server = null;
  isParked = false;
  /** Why the page is disconnected from the server, or null while it is connected. */
  connectionProblem = null;
  #source = null;
  #lastId = 0;
  #retry = null;
  #connecting = null;
  #creating = null;

  /**
   * `listeners` has four functions:
   * - `onEvent` is called with each event, which has its id as `eventId`.
   * - `onChange` is called when the connection is lost or comes back, and when `id` changes.
   * - `onError` is called with an error that retrying will not cure, such as a wrong token.
   * - `onReconnect` is called when the connection comes back, and returns whether to send all events again.
   */
  constructor(listeners) {
    Object.assign(this, listeners);
  }

  /** Connect to the server, and to the session that the address names, if any. That resumes a parked session. */
  connect() {
    return (this.#connecting ??= this.#connect().finally(() => (this.#connecting = null)));
  }

  /** Connect, and start a session if there is none. */
  async open() {
    await this.connect();
    if (!this.state) await (this.#creating ??= this.#create().finally(() => (this.#creating = null)));
  }

  async #connect() {
    if (!this.state || this.connectionProblem) this.server = await requestJson("GET", "options");
    if (!this.id) return;
    try {
      const state = await requestJson("GET", `sessions/${this.id}`);
      if (this.connectionProblem && this.onReconnect()) this.#lastId = 0;
      this.#follow(state);
    } catch (error) {
      if (error.status !== 404) throw error;
      this.#receive({ type: "session_closed", reason: this.state ? "requested" : "unknown" });
    }
  }

  async #create() {
    const { recover, track_files } = this.server.session;
    const state = await requestJson("POST", "sessions", { recover: recover ?? true, track_files: track_files ?? true });
    this.#setId(state.id);
    this.#lastId = 0;
    this.#follow(state);
  }

  #follow(state) {
    [this.state, this.connectionProblem, this.isParked] = [state, null, false];
    this.listen();
  }

  #setId(id) {
    this.id = id;
    history.replaceState(null, "", addressOf(id));
    this.onChange();
  }

  request(method, path, body) {
    return request(method, `sessions/${this.id}${path}`, body);
  }

  /** POST a request, and drop the response's body. The work goes on, and its events arrive through `listen`. */
  async send(path, body) {
    await (await this.request("POST", path, body)).body?.cancel();
  }

  /**
   * Take a checkpoint for Undo. If that fails, try again without files, and return the reason for the failure.
   * To make room, a checkpoint that is not among those `needed`, such as an undone step's, goes before the oldest.
   */
  async checkpoint(needed) {
    const { checkpoints, options } = this.state;
    const makeRoom = () => {
      const [number] = checkpoints.splice(Math.max(0, checkpoints.findIndex((each) => !needed.includes(each))), 1);
      // A chat page may have deleted it already, which no event says.
      return this.request("DELETE", `/checkpoints/${number}`).catch((error) => {
        if (error.status !== 404) throw error;
      });
    };
    const take = (body) => this.send("/checkpoints", body).catch(async (error) => {
      if (error.status !== 429 || !checkpoints.length) throw error;
      await makeRoom();
      await this.send("/checkpoints", body);
    });
    try {
      if (checkpoints.length >= KEPT_CHECKPOINTS) await makeRoom();
      await take();
    } catch (error) {
      if (options.track_files) await take({ files: false }).catch(() => {});
      return error.message;
    }
  }

  /** Start receiving events, from where they left off. */
  listen() {
    if (this.connectionProblem) return this.#reconnect();
    if (!this.state || this.isParked || this.#source) return;
    const { id, read_token } = this.state;
    const query = new URLSearchParams({ read_token, after: this.#lastId, full: true });
    this.#source = new EventSource(`sessions/${id}/events?${query}`);
    this.#source.onmessage = ({ data, lastEventId }) => {
      this.#lastId = Number(lastEventId);
      this.#receive({ ...JSON.parse(data), eventId: this.#lastId });
    };
    this.#source.onerror = () => this.#retryLater("The connection to the server is lost.");
  }

  /** Stop receiving events. Browsers allow only six connections to a server, so a hidden tab gives up its own. */
  pause() {
    clearTimeout(this.#retry);
    this.#source?.close();
    this.#source = null;
  }

  #receive(event) {
    // After a reload, old events are replayed. `state` already includes their effects.
    const isNew = this.#lastId > this.state?.last_event_id;
    if (event.type === "checkpoint_saved" && isNew) {
      this.state.checkpoints.push(event.checkpoint);
    } else if (event.type === "parked" && isNew) {
      this.pause();
      [this.isParked, this.state.checkpoints] = [true, []];
      if (event.reason === "shutdown") this.#retryLater("The server has shut down, and has saved this session.");
    } else if (event.type === "session_closed") {
      this.pause();
      [this.state, this.connectionProblem, this.isParked] = [null, null, false];
      this.#setId(null);
    }
    this.onEvent(event);
  }

  #retryLater(reason) {
    this.pause();
    this.connectionProblem = reason;
    this.#retry = setTimeout(() => this.#reconnect(), RETRY_MS);
    this.onChange();
  }

  async #reconnect() {
    try {
      await this.connect();
      this.onChange();
    } catch (error) {
      if (error.status === 401 || !this.connectionProblem) this.onError(error);
      else this.#retryLater(error.status ? error.message : this.connectionProblem);
    }
  }
}
