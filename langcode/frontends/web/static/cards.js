// The cards in the feed. A card shows one cell, one preview, or the agent's work on one question.

import { showChanges } from "./changes.js";
import { button, copyButton, count, make, warning } from "./dom.js";
import { listing } from "./editor.js";
import { Markdown } from "./markdown.js";
import { Output } from "./output.js";
import { isComplete, showReport, withoutReport } from "./report.js";

const CELL_ENDINGS = { error: "Error", stopped: "Stopped", timeout: "Timed out", died: "Kernel died", unknown: "Unknown" };
const RUN_ENDINGS = {
  max_attempts: "Failed", repeated: "Repeated itself", rejected: "Not approved", budget: "Out of tokens", stopped: "Stopped",
  not_undone: "Could not be undone",
};
const FATES = { undone: "Undone", "partly-undone": "Not fully undone", lost: "Variables lost" };

/** Something that Undo can take back: a card, or a restart. `actions` has the functions that its buttons call. */
export class Step {
  /** The checkpoint from just before this step, if it has one. */
  checkpoint = null;
  /** If that checkpoint could not be taken, or does not cover files, the reason. */
  checkpointProblem = null;
  /** The id of the event with which it became a step. */
  eventId = null;
  fateMark = make("span", "undone-mark");

  constructor(element, actions) {
    this.element = element;
    this.undoButton = button("quiet", "Undo from here", () => actions.undo(this));
    this.undoButton.hidden = true;
  }

  /** Show what became of the step's effects, as a key of `FATES`. Pass null to remove the mark. */
  showFate(fate) {
    for (const each of Object.keys(FATES)) this.element.classList.toggle(each, each === fate);
    this.fateMark.textContent = FATES[fate] ?? "";
  }
}

export class Card extends Step {
  badge = make("span", "badge");

  constructor(kind, text, mode, actions) {
    super(make("article", `card ${mode}-card`), actions);
    Object.assign(this, { text, mode, actions });
    const tools = make("span", "tools", copyButton(text), button("quiet", "Edit", () => actions.edit(text, mode)), this.undoButton);
    this.element.append(make("header", "", make("span", "kind", kind), this.fateMark, tools, this.badge));
    this.mark("running", "Running");
  }

  mark(state, label) {
    this.element.dataset.state = state;
    this.badge.textContent = label;
  }

  fail({ message, usage }) {
    this.element.append(make("p", "problem", message));
    this.mark("failed", ["Failed", ...tokenCount(usage)].join(" · "));
  }
}

/** Return a list with the number of tokens in words, or an empty list if the model reported none. */
function tokenCount(usage) {
  const tokens = usage ? usage.input_tokens + usage.output_tokens : 0;
  return tokens ? [count(tokens, "token")] : [];
}

function addOutput(output, event) {
  if (event.type === "execution_event") output.add(event);
  if (event.type === "gap") output.remark(`${count(event.missed, "piece")} of output could not be kept.`);
}

export class CellCard extends Card {
  #output = new Output();

  constructor(code, actions, kind = "Code") {
    super(kind, code, "code", actions);
    this.element.append(listing(code), this.#output.element);
  }

  add(event) {
    addOutput(this.#output, event);
    if (event.type !== "cell_finished") return;
    const time = event.duration < 1000 ? `${Math.ceil(event.duration)} ms` : `${(event.duration / 1000).toFixed(1)} s`;
    if (event.status === "ok") this.mark("passed", time);
    else this.mark(event.status === "stopped" ? "stopped" : "failed", `${CELL_ENDINGS[event.status]} · ${time}`);
    this.showOutcome(event);
  }

  showOutcome({ changes }) {
    this.element.append(showChanges(changes));
  }
}

export class PreviewCard extends CellCard {
  /** Whether the code has run. If so, the server holds the preview until it is kept or discarded. */
  hasRun = false;
  #decision = make("footer", "decision");
  #kind;
  #remains = [];

  constructor(code, isForced, actions) {
    const kind = isForced ? "Forced preview" : "Preview";
    super(code, actions, kind);
    this.#kind = kind;
    this.element.classList.add("preview");
  }

  get isOpen() {
    return this.#decision.isConnected;
  }

  /**
   * Show the changes, and the Keep and Discard buttons.
   * Old stored events have no `report`, so the card then does not say whether the preview was undone.
   */
  showOutcome({ changes, report, refused, can_commit: canKeep = true }) {
    this.hasRun = true;
    const boxes = report ? showReport(report) : [];
    const outcome = report && (isComplete(report) ? "Your variables and files are as they were." : "Some effects could not be undone. They stay even if you discard the preview.");
    this.#remains = boxes.filter((box) => box.classList.contains("remains"));
    this.#decision.append(
      make("span", "", outcome ?? ""),
      button("", "Discard", () => this.actions.closePreview(false)),
      canKeep ? button("primary", "Keep", () => this.actions.closePreview(true)) : "",
    );
    const title = canKeep ? "Keep would change" : "Had changed";
    this.element.append(showChanges(report ? withoutReport(changes, report) : changes, { title, isOpen: true }), ...boxes, this.#decision);
    if (refused) this.#offerForce();
  }

  fail(event) {
    super.fail(event);
    if (!event.refused) return;
    this.#decision.append(make("span", "", "None of the code has run."));
    this.element.append(this.#decision);
    this.#offerForce();
  }

  #offerForce() {
    this.mark("stopped", "Refused");
    this.#decision.firstChild.prepend("The preview refused an action that it could not undo. ");
    this.#decision.firstChild.after(button("", "Run it anyway…", () => this.actions.forcePreview(this.text)));
  }

  close(isCommitted) {
    const discarded = this.#remains.length ? ["not fully undone", "Had changed"] : ["discarded", "Would have changed"];
    const [outcome, title] = isCommitted ? ["kept", "Changed"] : discarded;
    if (isCommitted) for (const box of this.#remains) box.remove();
    this.#decision.remove();
    this.element.classList.toggle("preview", !isCommitted);
    this.element.querySelector(".kind").textContent = `${this.#kind}, ${outcome}`;
    this.element.querySelector(".changes > summary")?.firstChild.replaceWith(title);
  }
}

/** One attempt inside a question's card: the model's text, its code, the output and the checks. */
class Attempt {
  #modelText = new Markdown();
  #checks = make("span", "checks");
  #reason = make("span", "reason");
  #output = new Output();
  hasCode = false;

  constructor(title, actions) {
    this.actions = actions;
    const summary = make("summary", "", make("b", "", title), this.#checks, this.#reason);
    this.element = Object.assign(make("details", "attempt", summary, this.#modelText.element, this.#output.element), { open: true });
    this.element.dataset.state = "running";
  }

  add(event) {
    addOutput(this.#output, event);
    if (event.type === "model_text") {
      this.#modelText.text += event.text;
    } else if (event.type === "solution_written") {
      const source = [event.solution.imports, event.solution.code].filter(Boolean).join("\n\n");
      const tools = make("span", "tools", copyButton(source), button("quiet", "Edit as code", () => this.actions.edit(source, "code")));
      this.hasCode = true;
      this.#modelText.text = event.solution.prefix;
      this.#output.element.before(make("div", "solution with-tools", listing(source), tools));
    } else if (event.type === "check_finished") {
      this.#showVerdict(event.verdict);
    } else if (event.type === "attempt_finished") {
      this.element.dataset.state = event.passed ? "passed" : "failed";
      if (event.rolled_back) this.#checks.append(make("span", "check", "rolled back"));
      if (event.rollback_error) this.#checks.append(make("span", "check doubtful", "not fully rolled back"));
      this.element.append(showChanges(event.changes, { title: event.rolled_back ? "Had changed" : "Changed" }));
      const remains = event.rollback_error ? [`A failed attempt was not fully undone. ${event.rollback_error}`] : [];
      this.element.append(warning([...remains, ...(event.warnings ?? [])]));
    }
  }

  #showVerdict({ passed, check, feedback, hints }) {
    this.#checks.append(make("span", `check ${passed ? "passed" : "failed"}`, check.replaceAll("_", " ")));
    if (passed) return;
    const raised = check === "execution" && this.element.querySelector(".exception .message")?.textContent;
    const lines = (raised || feedback).trim().split("\n");
    this.#reason.textContent = raised || check === "tests" ? lines[0] : lines.at(-1);
    if (check !== "execution") this.element.append(make("pre", "traceback", feedback));
    if (hints) this.element.append(make("p", "remark", hints));
  }
}

export class QuestionCard extends Card {
  #attempts = [];
  /** What is shown while a chat page decides whether to keep a cell. */
  #approval = make("div", "");

  constructor(question, mode, actions) {
    super(mode === "chat" ? "Chat" : "Ask", question, mode, actions);
    this.element.append(make("p", "question", question));
  }

  add(event) {
    const last = this.#attempts.at(-1);
    if (this.#approval.isConnected && event.type !== "execution_event") {
      this.#approval.remove();
      this.mark("running", "Running");
    }
    if (event.type === "approval_requested") {
      const note = make("span", "", "Approve or reject this cell in the chat page that asked. Stop undoes it.");
      this.#approval.replaceChildren(showChanges(event.changes, { title: "Keeping it would change", isOpen: true }), make("footer", "decision", note));
      this.element.append(this.#approval);
      this.mark("running", "Waiting for approval");
    } else if (event.type === "attempt_started") {
      if (last?.element.dataset.state === "failed") last.element.open = false;
      const candidate = event.candidate > 1 ? `, candidate ${event.candidate}` : "";
      this.#attempts.push(new Attempt(`${this.mode === "chat" ? "Step" : "Attempt"} ${event.attempt}${candidate}`, this.actions));
      this.element.append(this.#attempts.at(-1).element);
    } else if (event.type === "run_finished") {
      this.#finish(event);
    } else {
      last?.add(event);
    }
  }

  fail(event) {
    this.#approval.remove();
    super.fail(event);
  }

  #finish({ success, stop_reason, answer, usage, unsupported = [], warnings = [] }) {
    const last = this.#attempts.at(-1);
    // A chat's last reply is the answer. It is shown below, so drop the step that it streamed into.
    if (answer && last?.element.dataset.state === "running" && !last.hasCode) this.#attempts.pop().element.remove();
    if (answer && !success) {
      this.element.append(make("p", "problem", "The agent did not reach an answer. This is its last reply, and any code in it has not run."));
    }
    if (answer) this.element.append(make("div", success ? "answer" : "", new Markdown(answer).element));
    const alreadyShown = [...this.element.querySelectorAll("details[open] > .warning")].flatMap((each) => each.textContent.split("\n"));
    const guessed = answer && unsupported.length ? [`These numbers are not in any cell's output, and may be guesses: ${unsupported.join(", ")}.`] : [];
    this.element.append(warning([...guessed, ...warnings.filter((each) => !alreadyShown.includes(each))]));
    const facts = [
      success ? (answer ? "Answered" : "Passed") : RUN_ENDINGS[stop_reason] ?? "Failed",
      ...(this.#attempts.length ? [count(this.#attempts.length, this.mode === "chat" ? "step" : "attempt")] : []),
      ...tokenCount(usage),
    ];
    this.mark(success ? "passed" : stop_reason === "stopped" ? "stopped" : "failed", facts.join(" · "));
  }
}
