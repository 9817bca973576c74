// The feed: the list of the session's cards. It is built from the session's events alone, so a reload gives the same page.

import { Card, CellCard, PreviewCard, QuestionCard, Step } from "./cards.js";
import { button, count, make, size, warning } from "./dom.js";
import { isComplete, leftBehind, showReport } from "./report.js";

const CLOSINGS = {
  idle: "The session was closed for being idle, and its variables are gone",
  shutdown: "The server was shut down, and the session's variables are gone",
  unknown: "There is no session at this address. It may have been deleted.",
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
  /** The steps whose variables were lost with a kernel or with the server. */
  #lost;
  /** For each checkpoint's number, what `live` and `#lost` were when it was taken. */
  #stepsAtCheckpoint;
  /** The number of the checkpoint that the next step can be undone to. */
  #lastCheckpoint;
  #preview;

  /** The card of a preview that has ended and waits for the user's decision, or null. */
  get openPreview() {
    return this.#preview?.isOpen ? this.#preview : null;
  }

  clear() {
    this.element.replaceChildren();
    this.#forgetSteps();
  }

  add(event) {
    switch (event.type) {
      case "cell_started":
        return this.#addStep(this.#begin(new CellCard(event.code, this.actions)), event);
      case "question_started":
        return this.#addStep(this.#begin(new QuestionCard(event.question, event.mode, this.actions)), event);
      case "preview_started":
        return (this.#preview = this.#begin(new PreviewCard(event.code, event.force, this.actions)));
      case "preview_closed":
        if (event.committed && this.#preview) this.#addStep(this.#preview, event);
        if (event.committed) this.element.append(...showReport(event, "The preview was kept only in part:"));
        return this.closePreview(event.committed);
      case "file_uploaded":
        return this.#showUpload(event);
      case "file_deleted":
        return this.#addDivider(make("span", "", "Deleted ", make("b", "", event.path)));
      case "checkpoint_saved":
        this.#lastCheckpoint = event.checkpoint;
        return this.#stepsAtCheckpoint.set(event.checkpoint, { live: [...this.live], lost: [...this.#lost] });
      case "restored":
        this.closePreview(false);
        this.#goBack(this.#stepsAtCheckpoint.get(event.checkpoint) ?? { live: [], lost: [] }, isComplete(event));
        return this.element.append(...showReport(event));
      case "restarted":
        return this.#showRestart(event);
      case "parked":
        return (this.#lastCheckpoint = null);
      case "resumed":
        this.closePreview(false);
        this.#markLost(this.live.filter((step) => step.eventId > (event.lost_after ?? Infinity)));
        this.#addDivider("Resumed from the server's disk");
        return this.warn([...event.problems, ...leftBehind(event)]);
      case "session_closed":
        this.cutShort("Incomplete");
        this.closePreview(false);
        this.offerUndo([]);
        this.#forgetSteps();
        return this.#addDivider(CLOSINGS[event.reason] ?? "The session has ended, and its variables are gone");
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

  closePreview(isCommitted) {
    this.#preview?.close(isCommitted);
    this.#preview = null;
  }

  #forgetSteps() {
    [this.live, this.#steps, this.#lost, this.#stepsAtCheckpoint] = [[], [], new Set(), new Map()];
    this.running = this.#lastCheckpoint = this.#preview = null;
  }

  #addStep(step, { eventId }) {
    Object.assign(step, { eventId, checkpoint: this.#lastCheckpoint, checkpointProblem: this.checkpointProblem });
    if (step.checkpoint === null && step.checkpointProblem) this.warn([`This step cannot be undone. ${step.checkpointProblem}`]);
    this.#lastCheckpoint = this.checkpointProblem = null;
    this.#steps.push(step);
    this.live.push(step);
  }

  #begin(card) {
    this.closePreview(false); // The server sends no event to close a preview that it refused to run.
    this.element.append(card.element);
    return (this.running = card);
  }

  #passToRunningCard(event) {
    if (event.type === "failed") this.running?.fail(event);
    else if (this.running) this.running.add(event);
    else if (event.type === "gap") this.#addDivider(`${count(event.missed, "event")} could not be kept`);
    if (event.type === "cell_finished" && event.state_lost) {
      // A cell that ended by itself can only report a loss from before it began.
      const survivor = ["ok", "error"].includes(event.status) ? this.running : null;
      this.#markLost(this.live.filter((step) => step !== survivor));
    }
    if (["cell_finished", "run_finished", "failed"].includes(event.type)) this.running = null;
  }

  #markLost(steps) {
    for (const card of steps.filter((step) => step instanceof Card)) {
      this.#lost.add(card);
      card.showFate("lost");
    }
  }

  #goBack({ live, lost }, isWhole) {
    const [before, after] = [new Set(this.live), new Set(live)];
    [this.live, this.#lost, this.#lastCheckpoint] = [[...live], new Set(lost), null];
    for (const step of this.#steps) {
      if (after.has(step)) step.showFate(this.#lost.has(step) ? "lost" : null);
      else if (before.has(step)) step.showFate(isWhole ? "undone" : "partly-undone");
    }
  }

  #showRestart(event) {
    const step = new Step(this.#addDivider(make("span", "", "Restarted with a fresh kernel")), this.actions);
    step.element.append(step.fateMark, step.undoButton);
    this.closePreview(false);
    this.#addStep(step, event);
  }

  #showUpload({ path, size: bytes }) {
    const line = this.#addDivider(make("span", "", "Added ", make("b", "", path), `, ${size(bytes)}`));
    line.append(button("quiet", "Ask about it", () => this.actions.edit(`In ${path}, `, "chat")));
  }

  #addDivider(content) {
    return this.element.appendChild(make("p", "divider", content));
  }
}
