// The feed: the list of the session's cards. It is built from the session's events alone, so a reload gives the same page.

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

  /** The card of the cell or question that is running, or null. */
  running;
  /** The steps that have not been undone, oldest first. */
  live;
  /** Why the next step's checkpoint is missing or does not cover files, if so. The page sets it before sending the step. */
  checkpointProblem;
  #steps;
  /** For each checkpoint's number, what `live` was when it was taken. */
  #stepsAtCheckpoint;
  /** The number of the checkpoint that the next step can be undone to. */
  #lastCheckpoint;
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
        this.#lastCheckpoint = event.checkpoint;
        return this.#stepsAtCheckpoint.set(event.checkpoint, [...this.live]);
      case "restored":
        this.#goBack(this.#stepsAtCheckpoint.get(event.checkpoint) ?? [], isComplete(event));
        return this.element.append(...showReport(event));
      case "restarted":
        return this.#showRestart();
      case "parked":
        return (this.#lastCheckpoint = null);
      case "resumed":
        this.#closePreview(false);
        this.#addDivider("Resumed from the server's disk");
        return this.warn([...event.problems, ...leftBehind(event)]);
      case "session_closed":
        this.cutShort("Incomplete");
        this.#closePreview(false);
        this.offerUndo([]);
        this.#forgetSteps();
        return this.#addDivider(`${CLOSINGS[event.reason] ?? "The session has ended"}, and its variables are gone`);
      default:
        return this.#passToRunningCard(event);
    }
  }

  /** Show "Undo from here" on the steps whose checkpoints the server still has. */
  offerUndo(checkpoints) {
    const live = new Set(this.live);
    for (const step of this.#steps) step.undoButton.hidden = !(live.has(step) && checkpoints.includes(step.checkpoint));
  }

  /** Label the running card when its last event will not arrive, as when the connection is lost. */
  cutShort(label) {
    this.running?.mark("stopped", label);
  }

  warn(sentences) {
    if (sentences.length) this.element.append(warning(sentences));
  }

  #forgetSteps() {
    [this.live, this.#steps, this.#stepsAtCheckpoint] = [[], [], new Map()];
    this.running = this.#lastCheckpoint = this.#preview = null;
  }

  #addStep(step) {
    [step.checkpoint, step.checkpointProblem] = [this.#lastCheckpoint, this.checkpointProblem];
    this.#lastCheckpoint = this.checkpointProblem = null;
    this.#steps.push(step);
    this.element.append(step.element);
    return step;
  }

  #begin(card) {
    return (this.running = this.#addStep(card));
  }

  #passToRunningCard(event) {
    if (event.type === "failed") this.running?.fail(event.message, event.refused);
    else if (this.running) this.running.add(event);
    else if (event.type === "gap") this.#addDivider(`${count(event.missed, "event")} could not be kept`);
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
    [this.live, this.#lastCheckpoint] = [[...steps], null];
  }

  #showRestart() {
    const step = new Step(make("p", "divider", make("span", "", "Restarted with a fresh kernel")), this.actions);
    step.element.append(step.undoneMark, step.undoButton);
    this.live.push(this.#addStep(step));
  }

  #showUpload({ path, size: bytes }) {
    const line = this.#addDivider(make("span", "", "Added ", make("b", "", path), `, ${size(bytes)}`));
    line.append(button("quiet", "Ask about it", () => this.actions.edit(`In ${path}, `, "chat")));
  }

  #addDivider(content) {
    return this.element.appendChild(make("p", "divider", content));
  }
}
