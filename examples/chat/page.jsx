import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  convertFileListToFileUIParts,
  lastAssistantMessageIsCompleteWithApprovalResponses,
} from "ai";
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";
import Markdown from "react-markdown";
import remarkGfm from "remark-gfm";
import { Cell } from "./cell.jsx";
import "./style.css";

// The chat's id names its session on the server. This tab keeps the id and the messages for a reload.
// That storage holds about 5 MB, so a product would put them in its own database.
const id = (sessionStorage.chatId ??= crypto.randomUUID());
const savedMessages = JSON.parse(sessionStorage.messages ?? "[]");
const headers = () => ({ Authorization: `Bearer ${location.hash.slice(1)}` });

const transport = new DefaultChatTransport({
  api: "/api/ai-sdk",
  headers,
  // The server has the conversation, so the last message is enough. With keepRunning, an answer outlasts a reload.
  prepareSendMessagesRequest: ({ id, messages, trigger, messageId, body }) => ({
    body: { ...body, id, messages: messages.slice(-1), trigger, messageId, keepRunning: true },
  }),
});

// Unlike useChat's own stop(), this leaves the stream open, so the page learns whether the cell was undone.
const stop = () => fetch(`/api/ai-sdk/${id}/stop`, { method: "POST", headers: headers() });

function newChat() {
  sessionStorage.clear();
  location.reload();
}

function Chat() {
  const { messages, status, error, sendMessage, regenerate, addToolApprovalResponse } = useChat({
    id,
    transport,
    messages: savedMessages,
    resume: true,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
  });
  const [text, setText] = useState("");
  const [files, setFiles] = useState([]);
  const [editedId, setEditedId] = useState();
  const [review, setReview] = useState(sessionStorage.review === "true");
  const isBusy = status === "submitted" || status === "streaming";
  const options = { body: { review } };

  useEffect(() => {
    function save() {
      if (sessionStorage.chatId === id) Object.assign(sessionStorage, { review, messages: JSON.stringify(messages) });
    }
    addEventListener("pagehide", save);
    if (isBusy) scrollTo(0, document.body.scrollHeight);
    return () => removeEventListener("pagehide", save);
  }, [messages, review, isBusy]);

  function edit(message) {
    setEditedId(message?.id);
    setText(message?.parts.find((part) => part.type === "text")?.text ?? "");
    setFiles(message?.parts.filter((part) => part.type === "file") ?? []);
  }

  async function attach({ target }) {
    setFiles([...files, ...(await convertFileListToFileUIParts(target.files))]);
    target.value = "";
  }

  function send(event) {
    event.preventDefault();
    // With a messageId, the server first takes the variables and the files back to before that message.
    sendMessage({ text, files, messageId: editedId }, options);
    edit(undefined);
  }

  return (
    <main>
      <header>
        <h1>Chat with your data</h1>
        <label>
          <input type="checkbox" checked={review} onChange={() => setReview(!review)} /> Review each cell
        </label>
        <button onClick={newChat} disabled={isBusy}>New chat</button>
      </header>
      {messages.length === 0 && <p className="quiet">Attach a CSV file, and ask a question about it.</p>}
      {messages.filter((message) => message.parts.some(({ type }) => type !== "step-start")).map((message) => (
        <article key={message.id} className={message.role}>
          {message.parts.map((part, at) => (
            <Part key={at} part={part} message={message} onDecide={message === messages.at(-1) && addToolApprovalResponse} />
          ))}
          <footer className="quiet">
            {message.role === "user" ? (
              <button disabled={isBusy} onClick={() => edit(message)}>Edit</button>
            ) : (
              <button disabled={isBusy} onClick={() => regenerate({ messageId: message.id, ...options })}>Regenerate</button>
            )}
            {message.metadata?.stopReason === "stopped" && <span>Stopped</span>}
            {message.metadata?.usage?.totalTokens > 0 && <span>{message.metadata.usage.totalTokens} tokens</span>}
          </footer>
        </article>
      ))}
      {isBusy && <p className="quiet" role="status">Working…</p>}
      {error && (
        <p className="warning" role="alert">
          {explain(error)} <button onClick={() => regenerate(options)}>Send again</button>
        </p>
      )}
      <form onSubmit={send}>
        <div className="draft quiet">
          {editedId && <button type="button" onClick={() => edit(undefined)}>Cancel the edit</button>}
          {files.map((file, at) => (
            <button key={at} type="button" title="Remove" onClick={() => setFiles(files.toSpliced(at, 1))}>{file.filename} ×</button>
          ))}
        </div>
        <label className="attach">Attach<input type="file" multiple onChange={attach} /></label>
        <input aria-label="Message" placeholder="Ask a question" value={text} onChange={(event) => setText(event.target.value)} />
        {isBusy && <button type="button" onClick={stop}>Stop</button>}
        <button className="primary" disabled={isBusy || (!text.trim() && files.length === 0)}>Send</button>
      </form>
    </main>
  );
}

function Part({ part, message, onDecide }) {
  switch (part.type) {
    case "text":
      if (message.role === "user") return <p>{part.text}</p>;
      // An image's address would be fetched, which could carry data out of the sandbox.
      return <Markdown remarkPlugins={[remarkGfm]} disallowedElements={["img"]}>{part.text}</Markdown>;
    case "file":
      return <p className="quiet">{part.filename}</p>;
    case "tool-python": {
      const rejected = message.parts.find((each) => each.type === "data-rejected" && each.id === part.toolCallId);
      return <Cell part={part} cell={rejected?.data ?? part.output ?? part.approval?.descriptor} onDecide={onDecide} />;
    }
    case "data-warning":
      return <p className="warning">{part.data.text}</p>;
  }
}

/** The message of an HTTP error is the response's JSON. */
function explain({ message }) {
  try {
    return JSON.parse(message).detail;
  } catch {
    return message;
  }
}

createRoot(document.getElementById("root")).render(<Chat />);
