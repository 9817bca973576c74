// The one session that this tab has on the server, and the stream of its events.

import { recall, remember, request, requestJson } from "./api.js";

export const KEPT_CHECKPOINTS = 20;
const RETRY_MS = 1500;

export class Session {
  /** What the server last said of the session, or null if there is none. */
  state = null;
  /** What the server offers, from its route /options. */
  server = null;
  isParked = false;
  /** Why the server cannot be heard, if it cannot. */
  loss = null;
  #source = null;
  #lastId = 0;
  #retry = null;
  #opening = null;

  /**
   * `onEvent` gets each event. `onChange` is called when the connection changes, and `onRefusal` with a refusal
   * that waiting will not cure. `onReconnect` returns whether it wants every event again.
   */
  constructor(listeners) {
    Object.assign(this, listeners);
  }

  /** Take up this browser's session, resuming it if it is parked, or else start one. */
  open() {
    return (this.#opening ??= this.#open().finally(() => (this.#opening = null)));
  }

  async #open() {
    if (!this.state || this.loss) this.server = await requestJson("GET", "options");
    const id = this.state?.id ?? recall("session");
    const earlier = id && (await requestJson("GET", `sessions/${id}`).catch((error) => {
      if (error.status !== 404) throw error;
      this.#take({ type: "session_closed" });
    }));
    if (!earlier || (this.loss && this.onReconnect())) this.#lastId = 0;
    const { recover, track_files } = this.server.session;
    this.state = earlier || (await requestJson("POST", "sessions", { recover: recover ?? true, track_files: track_files ?? true }));
    remember("session", this.state.id);
    [this.loss, this.isParked] = [null, false];
    this.listen();
  }

  request(method, path, body) {
    return request(method, `sessions/${this.state.id}${path}`, body);
  }

  /** Work goes on without its response, and its events come through `listen` like all others. */
  async send(path, body) {
    await (await this.request("POST", path, body)).body?.cancel();
  }

  async end() {
    await this.request("DELETE", "");
    if (this.state) this.#take({ type: "session_closed", reason: "requested" });
  }

  /** Take a checkpoint for Undo. If there can be none, or it leaves the files out, this gives the reason. */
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

  listen() {
    if (this.loss) return this.#reconnect();
    if (!this.state || this.isParked || this.#source) return;
    const { id, read_token } = this.state;
    const query = new URLSearchParams({ read_token, after: this.#lastId, full: true });
    this.#source = new EventSource(`sessions/${id}/events?${query}`);
    this.#source.onmessage = ({ data, lastEventId }) => {
      this.#lastId = Number(lastEventId);
      this.#take(JSON.parse(data));
    };
    this.#source.onerror = () => this.#lose("The connection to the server is lost.");
  }

  /** Browsers allow a server six connections, so a tab that is out of sight gives up its own. */
  pause() {
    clearTimeout(this.#retry);
    this.#source?.close();
    this.#source = null;
  }

  #take(event) {
    const isNew = this.#lastId > this.state?.last_event_id;
    if (event.type === "checkpoint_saved" && isNew) {
      this.state.checkpoints.push(event.checkpoint);
    } else if (event.type === "parked" && isNew) {
      this.pause();
      [this.isParked, this.state.checkpoints] = [true, []];
      if (event.reason === "shutdown") this.#lose("The server has shut down, and has saved this session.");
    } else if (event.type === "session_closed") {
      this.pause();
      remember("session", "");
      [this.state, this.loss, this.isParked] = [null, null, false];
    }
    this.onEvent(event);
  }

  #lose(reason) {
    this.pause();
    this.loss = reason;
    this.#retry = setTimeout(() => this.#reconnect(), RETRY_MS);
    this.onChange();
  }

  async #reconnect() {
    try {
      await this.open();
      this.onChange();
    } catch (error) {
      if (error.status === 401 || !this.loss) this.onRefusal(error);
      else this.#lose(error.status ? error.message : this.loss);
    }
  }
}
