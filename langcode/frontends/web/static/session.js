// This tab's session on the server. It opens the session, listens to its events, and reconnects when the server is lost.

import { recall, remember, request, requestJson } from "./api.js";

export const KEPT_CHECKPOINTS = 20;
const RETRY_MS = 1500;

export class Session {
  /** The server's latest answer to GET /sessions/{id}, or null if there is no session. */
  state = null;
  /** The server's answer to GET /options. */
  server = null;
  isParked = false;
  /** Why the page is disconnected from the server, or null while it is connected. */
  connectionProblem = null;
  #source = null;
  #lastId = 0;
  #retry = null;
  #opening = null;

  /**
   * `listeners` has four functions:
   * - `onEvent` is called with each event.
   * - `onChange` is called when the connection is lost or comes back.
   * - `onError` is called with an error that retrying will not cure, such as a wrong token.
   * - `onReconnect` is called when the connection comes back, and returns whether to send all events again.
   */
  constructor(listeners) {
    Object.assign(this, listeners);
  }

  /** Connect to the session that this browser used last, resuming it if it is parked. If there is none, start one. */
  open() {
    return (this.#opening ??= this.#open().finally(() => (this.#opening = null)));
  }

  async #open() {
    if (!this.state || this.connectionProblem) this.server = await requestJson("GET", "options");
    const id = this.state?.id ?? recall("session");
    const earlier = id && (await requestJson("GET", `sessions/${id}`).catch((error) => {
      if (error.status !== 404) throw error;
      this.#receive({ type: "session_closed" });
    }));
    if (!earlier || (this.connectionProblem && this.onReconnect())) this.#lastId = 0;
    const { recover, track_files } = this.server.session;
    this.state = earlier || (await requestJson("POST", "sessions", { recover: recover ?? true, track_files: track_files ?? true }));
    remember("session", this.state.id);
    [this.connectionProblem, this.isParked] = [null, false];
    this.listen();
  }

  request(method, path, body) {
    return request(method, `sessions/${this.state.id}${path}`, body);
  }

  /** POST a request, and drop the response's body. The work goes on, and its events arrive through `listen`. */
  async send(path, body) {
    await (await this.request("POST", path, body)).body?.cancel();
  }

  async end() {
    await this.request("DELETE", "");
    if (this.state) this.#receive({ type: "session_closed", reason: "requested" });
  }

  /** Take a checkpoint for Undo. If that fails, try again without files, and return the reason for the failure. */
  async checkpoint() {
    const { checkpoints, options } = this.state;
    const dropOldest = () => this.request("DELETE", `/checkpoints/${checkpoints.shift()}`);
    const take = (body) => this.send("/checkpoints", body).catch(async (error) => {
      if (error.status !== 429 || !checkpoints.length) throw error;
      await dropOldest();
      await this.send("/checkpoints", body);
    });
    try {
      if (checkpoints.length >= KEPT_CHECKPOINTS) await dropOldest();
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
      this.#receive(JSON.parse(data));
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
      remember("session", "");
      [this.state, this.connectionProblem, this.isParked] = [null, null, false];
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
      await this.open();
      this.onChange();
    } catch (error) {
      if (error.status === 401 || !this.connectionProblem) this.onError(error);
      else this.#retryLater(error.status ? error.message : this.connectionProblem);
    }
  }
}
