// The parts of CodeMirror that the page imports.
export { defaultKeymap, history, historyKeymap, indentWithTab } from "@codemirror/commands";
export { pythonLanguage } from "@codemirror/lang-python";
export { bracketMatching, indentOnInput, indentUnit, syntaxHighlighting } from "@codemirror/language";
export { Compartment } from "@codemirror/state";
export { EditorView, keymap, placeholder } from "@codemirror/view";
export { highlightCode, tagHighlighter, tags } from "@lezer/highlight";
