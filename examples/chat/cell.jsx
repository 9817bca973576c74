const LABELS = {
  running: "Running",
  in_review: "Waiting for you",
  passed: "Ran",
  failed: "Failed",
  rejected: "Rejected",
  stopped: "Stopped",
  not_run: "Not run",
};

/** One cell. `part` is its tool call, and `cell` is that call's output, once there is some. */
export function Cell({ part, cell, onDecide }) {
  const changes = [...(cell?.changes?.variables ?? []), ...(cell?.changes?.files ?? [])];
  const calls = (cell?.changes?.calls ?? []).map((name) => `The call of ${name} cannot be undone.`);
  const warnings = [cell?.remains, ...calls, ...(cell?.changes?.unknown ?? []), ...(cell?.warnings ?? [])];
  const isWaiting = part.state === "approval-requested";
  const label = isWaiting && !onDecide ? "Not kept" : LABELS[cell?.status]; // A later message ends the wait.
  return (
    <section className="cell" data-status={cell?.status}>
      <h2>
        {label ?? (part.state === "input-streaming" ? "Writing" : "Running")}
        {cell?.undone && ", and undone"}
        {cell?.remains && ", and not fully undone"}
      </h2>
      <pre className="code">{part.input?.code}</pre>
      {cell?.truncated && <p className="quiet">Earlier output is left out.</p>}
      {cell?.outputs.map((output, at) => <Output key={at} output={output} />)}
      {cell?.status === "failed" && cell.outputs.at(-1)?.type !== "error" && <pre className="error">{cell.problem}</pre>}
      {changes.length > 0 && (
        <ul className="changes quiet" aria-label={cell.undone ? "Undone changes" : "Changes"}>
          {changes.map(({ name, kind, summary }, at) => (
            <li key={at}>{cell.undone && "Had "}{kind} <code>{name}</code>{summary && `: ${summary}`}</li>
          ))}
        </ul>
      )}
      {warnings.filter(Boolean).map((text, at) => <p key={at} className="warning">{text}</p>)}
      {isWaiting && onDecide && (
        <p>
          <button className="primary" onClick={() => onDecide({ id: part.approval.id, approved: true })}>Keep</button>{" "}
          <button onClick={() => onDecide({ id: part.approval.id, approved: false })}>Undo</button>
        </p>
      )}
    </section>
  );
}

function Output({ output }) {
  if (output.type === "error") {
    return (
      <details className="error">
        <summary>{output.name}: {output.message}</summary>
        <pre>{output.text}</pre>
      </details>
    );
  }
  if (output.image) return <img src={output.image} alt={output.text} />;
  // The server has removed every script and every remote address from this HTML.
  if (output.html) return <div className="html" dangerouslySetInnerHTML={{ __html: output.html }} />;
  return <pre>{output.text}</pre>;
}
