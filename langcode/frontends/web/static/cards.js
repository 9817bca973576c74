// How a cell, and the agent's work on a question, are shown.

import { button, count, make } from "./dom.js";
import { coloured } from "./editor.js";
import { Output } from "./output.js";

const CELL_ENDINGS = { error: "Error", stopped: "Stopped", timeout: "Timed out", died: "Kernel died", unknown: "Unknown" };
const RUN_ENDINGS = {
  max_attempts: "Failed", repeated: "Repeated itself", rejected: "Not approved", budget: "Out of tokens", stopped: "Stopped",
};

function listing(source) {
  return make("pre", "code listing", coloured(source));
}

/** A model's words, with its code marked as code. */
function prose(text) {
  const parts = text.split(/```[^\n`]*\n([^]*?)(?:```|$)/).map((part, index) => {
    if (index % 2) return listing(part.trimEnd());
    const pieces = part.trim().split(/(`[^`\n]+`|\*\*[^*\n]+\*\*)/).map((piece, place) => {
      if (place % 2 === 0) return piece;
      return piece[0] === "`" ? make("code", "", piece.slice(1, -1)) : make("b", "", piece.slice(2, -2));
    });
    return part.trim() ? make("p", "words", ...pieces) : "";
  });
  return make("div", "", ...parts);
}

class Card {
  /** The checkpoint from just before this step, if it has one. */
  checkpoint = null;
  badge = make("span", "badge");

  constructor(kind, text, mode, actions) {
    this.text = text;
    this.mode = mode;
    this.rewind = button("quiet", "Undo from here", () => actions.undo(this));
    const tools = make("span", "tools", button("quiet", "Edit", () => actions.edit(text, mode)), this.rewind);
    const head = make("header", "", make("span", "kind", kind), make("span", "undone-mark", "Undone"), tools, this.badge);
    this.element = make("article", `card ${mode}-card`, head);
    this.mark("running", "Running");
  }

  mark(state, label) {
    this.element.dataset.state = state;
    this.badge.textContent = label;
  }

  fail(message) {
    this.element.append(make("p", "problem", message));
    this.mark("failed", "Failed");
  }
}

export class CellCard extends Card {
  #output = new Output();

  constructor(code, actions) {
    super("Code", code, "code", actions);
    this.element.append(listing(code), this.#output.element);
  }

  add(event) {
    if (event.type === "execution_event") this.#output.add(event);
    if (event.type !== "cell_finished") return;
    const time = event.duration < 1000 ? `${Math.ceil(event.duration)} ms` : `${(event.duration / 1000).toFixed(1)} s`;
    if (event.status === "ok") this.mark("passed", time);
    else this.mark(event.status === "stopped" ? "stopped" : "failed", `${CELL_ENDINGS[event.status]} · ${time}`);
  }
}

class Attempt {
  #reply = "";
  #words = make("div");
  #checks = make("span", "checks");
  #reason = make("span", "reason");
  #output = new Output();

  constructor(title, actions) {
    this.actions = actions;
    const summary = make("summary", "", make("b", "", title), this.#checks, this.#reason);
    this.element = Object.assign(make("details", "attempt", summary, this.#words, this.#output.element), { open: true });
    this.element.dataset.state = "running";
  }

  add(event) {
    if (event.type === "model_text") {
      this.#reply += event.text;
      this.#words.replaceChildren(prose(this.#reply));
    } else if (event.type === "solution_written") {
      const source = [event.solution.imports, event.solution.code].filter(Boolean).join("\n\n");
      const edit = button("quiet", "Edit as code", () => this.actions.edit(source, "code"));
      this.#words.replaceChildren(prose(event.solution.prefix), make("div", "solution", listing(source), edit));
    } else if (event.type === "execution_event") {
      this.#output.add(event);
    } else if (event.type === "check_finished") {
      this.#judge(event.verdict);
    } else if (event.type === "attempt_finished") {
      this.element.dataset.state = event.passed ? "passed" : "failed";
      if (event.rolled_back) this.#checks.append(make("span", "check", "rolled back"));
      if (event.rollback_error) this.element.append(make("p", "remark", `Not rolled back. ${event.rollback_error}`));
    }
  }

  #judge({ passed, check, feedback, hints }) {
    this.#checks.append(make("span", `check ${passed ? "passed" : "failed"}`, check.replaceAll("_", " ")));
    if (passed) return;
    const lines = feedback.trim().split("\n");
    this.#reason.textContent = check === "tests" ? lines[0] : lines.at(-1);
    if (check !== "execution") this.element.append(make("pre", "traceback", feedback));
    if (hints) this.element.append(make("p", "remark", hints));
  }
}

export class QuestionCard extends Card {
  #attempts = [];

  constructor(question, mode, actions) {
    super(mode === "chat" ? "Chat" : "Ask", question, mode, actions);
    this.actions = actions;
    this.element.append(make("p", "question", question));
  }

  add(event) {
    const last = this.#attempts.at(-1);
    if (event.type === "attempt_started") {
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

  #finish({ success, stop_reason, answer, usage }) {
    if (answer) {
      this.#attempts.pop()?.element.remove();
      this.element.append(make("div", "answer", prose(answer)));
    }
    const tokens = usage.input_tokens + usage.output_tokens;
    const facts = [
      success ? (answer ? "Answered" : "Passed") : RUN_ENDINGS[stop_reason],
      count(this.#attempts.length, this.mode === "chat" ? "step" : "attempt"),
      ...(tokens ? [count(tokens, "token")] : []),
    ];
    this.mark(success ? "passed" : stop_reason === "stopped" ? "stopped" : "failed", facts.join(" · "));
  }
}
