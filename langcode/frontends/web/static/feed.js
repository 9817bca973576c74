// The session so far, built from its events alone, so that a reload gives the same page.

import { CellCard, PreviewCard, QuestionCard, Step } from "./cards.js";
import { button, count, make, size, warning } from "./dom.js";
import { isComplete, leftBehind, showReport } from "./report.js";

const CLOSINGS = {
  idle: "The session was closed for being idle",
  shutdown: "The server was shut down",
};

export class Feed {
  constructor(element, actions) {
    this.element = element;
    this.actions = actions;
    this.clear();
  }

  /** The card whose work is going on. */
  running;
  /** The steps that the kernel's state comes from, oldest first. */
  live;
  /** Set before a step is sent, if its checkpoint could not be taken whole. */
  checkpointProblem;
  #steps;
  #saved;
  #lastSaved;
  #preview;

  clear() {
    this.element.replaceChildren();
    this.#forgetSteps();
  }

  add(event) {
    switch (event.type) {
      case "cell_started":
        return this.live.push(this.#begin(new CellCard(event.code, this.actions)));
      case "question_started":
        return this.live.push(this.#begin(new QuestionCard(event.question, event.mode, this.actions)));
      case "preview_started":
        return (this.#preview = this.#begin(new PreviewCard(event.code, event.force, this.actions)));
      case "preview_closed":
        if (event.committed) this.live.push(this.#preview);
        if (event.committed) this.element.append(...showReport(event, "The preview was kept only in part:"));
        return this.#closePreview(event.committed);
      case "file_uploaded":
        return this.#showUpload(event);
      case "checkpoint_saved":
        this.#lastSaved = event.checkpoint;
        return this.#saved.set(event.checkpoint, [...this.live]);
      case "restored":
        this.#goBack(this.#saved.get(event.checkpoint) ?? [], isComplete(event));
        return this.element.append(...showReport(event));
      case "restarted":
        return this.#showRestart();
      case "parked":
        return (this.#lastSaved = null);
      case "resumed":
        this.#closePreview(false);
        this.#divide("Resumed from the server's disk");
        return this.warn([...event.problems, ...leftBehind(event)]);
      case "session_closed":
        this.cutShort("Incomplete");
        this.#closePreview(false);
        this.offerUndo([]);
        this.#forgetSteps();
        return this.#divide(`${CLOSINGS[event.reason] ?? "The session has ended"}, and its variables are gone`);
      default:
        return this.#continue(event);
    }
  }

  /** Offer undo where the server still has the checkpoint. */
  offerUndo(checkpoints) {
    const live = new Set(this.live);
    for (const step of this.#steps) step.rewind.hidden = !(live.has(step) && checkpoints.includes(step.checkpoint));
  }

  /** Mark the running card, whose ending cannot be heard. */
  cutShort(label) {
    this.running?.mark("stopped", label);
  }

  warn(sentences) {
    if (sentences.length) this.element.append(warning(sentences));
  }

  #forgetSteps() {
    [this.live, this.#steps, this.#saved] = [[], [], new Map()];
    this.running = this.#lastSaved = this.#preview = null;
  }

  #addStep(step) {
    [step.checkpoint, step.checkpointProblem] = [this.#lastSaved, this.checkpointProblem];
    this.#lastSaved = this.checkpointProblem = null;
    this.#steps.push(step);
    this.element.append(step.element);
    return step;
  }

  #begin(card) {
    return (this.running = this.#addStep(card));
  }

  #continue(event) {
    if (event.type === "failed") this.running?.fail(event.message, event.refused);
    else if (this.running) this.running.add(event);
    else if (event.type === "gap") this.#divide(`${count(event.missed, "event")} could not be kept`);
    if (["cell_finished", "run_finished", "failed"].includes(event.type)) this.running = null;
  }

  #closePreview(isCommitted) {
    this.#preview?.close(isCommitted);
    this.#preview = null;
  }

  #goBack(steps, isWhole) {
    const [before, after] = [new Set(this.live), new Set(steps)];
    for (const step of this.#steps) {
      if (after.has(step)) step.markUndone(null);
      else if (before.has(step)) step.markUndone(isWhole ? "wholly" : "partly");
    }
    [this.live, this.#lastSaved] = [[...steps], null];
  }

  #showRestart() {
    const step = new Step(make("p", "divider", make("span", "", "Restarted with a fresh kernel")), this.actions);
    step.element.append(step.undoneMark, step.rewind);
    this.live.push(this.#addStep(step));
  }

  #showUpload({ path, size: bytes }) {
    const line = this.#divide(make("span", "", "Added ", make("b", "", path), `, ${size(bytes)}`));
    line.append(button("quiet", "Ask about it", () => this.actions.edit(`In ${path}, `, "chat")));
  }

  #divide(content) {
    return this.element.appendChild(make("p", "divider", content));
  }
}
