// The session so far, built from its events alone, so that a reload gives the same page.

import { CellCard, QuestionCard } from "./cards.js";
import { count, make } from "./dom.js";

const CLOSINGS = {
  idle: "The session was closed for being idle",
  shutdown: "The server was shut down",
};

export class Feed {
  /** The card whose work is going on. */
  running = null;
  /** The cards that the kernel's state comes from, oldest first. */
  live = [];
  #cards = [];
  #saved = new Map();
  #lastSaved = null;

  constructor(element, actions) {
    this.element = element;
    this.actions = actions;
  }

  add(event) {
    switch (event.type) {
      case "cell_started":
        return this.#begin(new CellCard(event.code, this.actions));
      case "question_started":
        return this.#begin(new QuestionCard(event.question, event.mode, this.actions));
      case "checkpoint_saved":
        this.#lastSaved = event.checkpoint;
        return this.#saved.set(event.checkpoint, [...this.live]);
      case "restored":
        return this.#goBack(this.#saved.get(event.checkpoint) ?? []);
      case "restarted":
        this.#lastSaved = null;
        return this.#divide("Restarted with a fresh kernel");
      case "session_closed":
        this.#cutShort();
        this.#cards = [];
        this.#lastSaved = null;
        for (const card of this.live.splice(0)) card.rewind.hidden = true;
        return this.#divide(`${CLOSINGS[event.reason] ?? "The session has ended"}. The next run starts a new one`);
      case "gap":
        this.#cutShort();
        return this.#divide(`${count(event.missed, "event")} could no longer be fetched`);
      default:
        return this.#continue(event);
    }
  }

  /** Offer undo where the server still has the checkpoint. */
  offerUndo(checkpoints) {
    for (const card of this.#cards) card.rewind.hidden = !(this.live.includes(card) && checkpoints.includes(card.checkpoint));
  }

  #begin(card) {
    card.checkpoint = this.#lastSaved;
    this.#lastSaved = null;
    this.running = card;
    this.#cards.push(card);
    this.live.push(card);
    this.element.append(card.element);
  }

  #continue(event) {
    // After a gap, the event that began the work is missing.
    if (!this.running) this.#begin(new CellCard("", this.actions));
    if (event.type === "failed") this.running.fail(event.message);
    else this.running.add(event);
    if (["cell_finished", "run_finished", "failed"].includes(event.type)) this.#cutShort();
  }

  #cutShort() {
    if (this.running?.element.dataset.state === "running") this.running.mark("stopped", "Incomplete");
    this.running = null;
  }

  #goBack(cards) {
    this.live = [...cards];
    this.#lastSaved = null;
    for (const card of this.#cards) card.element.classList.toggle("undone", !cards.includes(card));
  }

  #divide(text) {
    this.element.append(make("p", "divider", text));
  }
}
