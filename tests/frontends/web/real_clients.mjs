// Drives the server with the clients from npm, as they are by default. Arguments: the address, and a case's name.
// Standard input has the token and the questions, in JSON.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { HttpAgent } from "@ag-ui/client";
import { Chat } from "@ai-sdk/react";
import { DefaultChatTransport, lastAssistantMessageIsCompleteWithApprovalResponses, validateUIMessages } from "ai";

const [url, name] = process.argv.slice(2);
const { token, ...ask } = JSON.parse(readFileSync(0));
const headers = { Authorization: `Bearer ${token}` };
const csv = btoa("a,b\n1,2\n");
console.warn = (text) => assert.fail(text); // AG-UI's client only warns of an event that it cannot apply.

async function until(condition) {
  while (!condition()) await new Promise((resolve) => setTimeout(resolve, 5));
}

async function aiSdk() {
  const chat = new Chat({
    transport: new DefaultChatTransport({ api: `${url}/ai-sdk`, headers }),
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
    onToolCall: () => assert.fail("The page was asked to run a cell."),
  });
  const parts = (type) => chat.lastMessage.parts.filter((part) => part.type === type);
  const cell = () => parts("tool-python").at(-1);
  const check = async () => {
    assert.ifError(chat.error);
    await validateUIMessages({ messages: chat.messages });
  };

  await chat.sendMessage({ text: ask.first, files: [{ type: "file", filename: "a.csv", mediaType: "text/csv", url: `data:text/csv;base64,${csv}` }] });
  await check();
  assert.deepEqual(parts("text").map((part) => part.text), ["Let me look.", "It has two lines."]);
  assert.deepEqual(parts("tool-python").map(({ output }) => [output.status, output.undone]), [["failed", true], ["passed", false]]);
  assert.match(cell().input.code, /^rows = open/);
  assert.equal(chat.lastMessage.metadata.usage.totalTokens, 33);

  await chat.sendMessage({ text: ask.grow });
  await chat.regenerate();
  assert.equal(cell().output.outputs[0].text, "3\n");
  await chat.sendMessage({ text: ask.count, messageId: chat.messages[2].id });
  assert.deepEqual([chat.messages.length, cell().output.outputs[0].text], [4, "2\n"]);

  for (const [approved, state] of [[false, "output-denied"], [true, "output-available"]]) {
    await chat.sendMessage({ text: ask.grow }, { body: { review: true } });
    await check();
    assert.equal(cell().approval.descriptor.changes.variables[0].name, "rows");
    await chat.addToolApprovalResponse({ id: cell().approval.id, approved });
    await until(() => chat.status === "error" || (chat.status === "ready" && cell().state === state));
    await check();
    assert.deepEqual(parts("data-rejected").map(({ data }) => data.undone), approved ? [] : [true]);
  }

  chat.sendMessage({ text: ask.forever });
  await until(() => cell()?.preliminary);
  await chat.stop();
  const count = chat.messages.length;
  await fetch(`${url}/ai-sdk/${chat.id}/stop`, { method: "POST", headers });
  await chat.resumeStream();
  await check();
  assert.deepEqual([chat.messages.length, parts("tool-python").length, cell().output.undone], [count, 1, true]);
  await chat.sendMessage({ text: ask.count });
  assert.equal(cell().output.outputs[0].text, "3\n");

  await chat.sendMessage({ text: ask.error });
  assert.deepEqual([chat.error.message, chat.lastMessage.metadata.usage.totalTokens], ["The model is away.", 11]);
}

async function agUi() {
  const agent = new HttpAgent({ url: `${url}/ag-ui`, headers });
  const say = (content, options) => {
    agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
    return agent.runAgent(options);
  };
  const cell = () => agent.messages.findLast((each) => each.activityType === "cell").content;
  const result = () => JSON.parse(agent.messages.findLast((each) => each.role === "tool").content);

  const file = { type: "document", source: { type: "data", value: csv, mimeType: "text/csv" }, metadata: { filename: "a.csv" } };
  const { newMessages } = await say([{ type: "text", text: ask.first }, file]);
  const replies = newMessages.filter((each) => each.role === "assistant");
  assert.deepEqual(replies.map((each) => each.content), ["Let me look.", undefined, "It has two lines."]);
  assert.match(JSON.parse(replies[1].toolCalls[0].function.arguments).code, /^rows = open/);

  const kept = agent.messages.length;
  await say(ask.grow);
  agent.setMessages(agent.messages.slice(0, kept + 1));
  await agent.runAgent();
  assert.equal(result().outputs[0].text, "3\n");
  agent.setMessages(agent.messages.slice(0, kept));
  await say(ask.count);
  assert.equal(result().outputs[0].text, "2\n");

  for (const approved of [false, true]) {
    await say(ask.grow, { forwardedProps: { review: true } });
    assert.equal(cell().status, "in_review");
    await agent.runAgent({ resume: [{ interruptId: agent.pendingInterrupts[0].id, status: "resolved", payload: { approved } }] });
    assert.deepEqual([result().undone, cell().undone], [!approved, !approved]);
  }

  const running = say(ask.forever);
  await until(() => cell().status === "running");
  agent.abortRun();
  await running.catch(() => {});
  await fetch(`${url}/ag-ui/${agent.threadId}/stop`, { method: "POST", headers });
  await agent.runAgent();
  assert.deepEqual([result().status, result().undone], ["stopped", true]);
  assert.deepEqual(agent.messages.filter((each) => each.content?.startsWith?.("Wait")).map((each) => each.content), ["Wait."]);
  await say(ask.count);
  assert.equal(result().outputs[0].text, "3\n");

  let failure;
  agent.subscribe({ onRunErrorEvent: ({ event }) => void (failure = event) });
  await say(ask.error);
  assert.deepEqual([failure.message, failure.usage[0].totalTokens], ["The model is away.", 11]);
}

await { aiSdk, agUi }[name]();
