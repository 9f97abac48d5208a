// Remembers what each glyphsafe node said in its workflow's last job. The browser keeps that, and never the
// workflow, in which a saved "Applied" would travel to people whose job it was not.
import { app } from "../../scripts/app.js";
import { api } from "../../scripts/api.js";
import { ownId, wiring } from "./wiring.js";

const KEY = "glyphsafe.jobs.1";
const KEPT = 200; // jobs, queued or done
const POLL = 2000; // milliseconds between two questions to the server, while a job is unfinished

// Each is { id, workflow, needed, used, astray, leaks, state, time, said, progress }, and the newest comes last.
let jobs = [];
try {
  jobs = JSON.parse(localStorage.getItem(KEY)) ?? [];
} catch {
  // With no storage, results last until the page is closed.
}

// Tells of each job that is queued, and of each change, with the job as its detail.
export const changes = new EventTarget();

export function lastJob(workflow) {
  return jobs.findLast((job) => job.workflow === workflow && job.state !== "queued");
}

function save() {
  jobs = jobs.slice(-KEPT);
  try {
    localStorage.setItem(KEY, JSON.stringify(jobs));
  } catch {
    // As above.
  }
}

// A quick job's events can come before the answer that names it, so they wait their turn.
let turn = Promise.resolve();

function inTurn(work) {
  turn = turn.then(work).catch(console.error);
}

function changed(job) {
  save();
  changes.dispatchEvent(new CustomEvent("change", { detail: job }));
}

// What each of the server's events does to its job. One that returns false has changed nothing.
const EVENTS = {
  execution_start(job, { timestamp }) {
    Object.assign(job, { state: "running", time: timestamp ?? Date.now() });
    jobs = [...jobs.filter((each) => each.workflow !== job.workflow || each.state === "queued"), job];
  },
  executed(job, { display_node, node, output }) {
    const id = ownId(display_node ?? node);
    if (!job.needed.includes(id) || !output?.text) return false;
    job.said[id] = { text: output.text.join("\n"), report: output.report?.[0], previews: output.previews };
  },
  "glyphsafe.progress": (job, { node, text }) => void (job.progress = { [ownId(node)]: text }),
  execution_error(job, { node_id, exception_message }) {
    job.state = "failed";
    if (job.needed.includes(ownId(node_id))) job.said[ownId(node_id)] = { text: exception_message.trim(), failed: true };
  },
  execution_interrupted: (job) => void (job.state = "cancelled"),
  execution_success: (job) => void (job.state = "finished"),
};

function isUnfinished(job) {
  return job.state === "queued" || job.state === "running";
}

async function ask(path) {
  return (await api.fetchApi(path, { cache: "no-store" })).json();
}

// The server tells only the tab that started a job, and only while it is open. So the rest is asked for.
async function catchUp() {
  const waiting = jobs.filter(isUnfinished);
  if (!waiting.length) return;
  const before = waiting.map((job) => JSON.stringify(job));
  let queue;
  const records = {};
  const holds = (entries, job) => entries.some((entry) => entry[1] === job.id);
  try {
    queue = await ask("/queue");
    const gone = waiting.filter((job) => !holds([...queue.queue_running, ...queue.queue_pending], job));
    for (const job of gone) records[job.id] = (await ask(`/history/${job.id}`))[job.id] ?? null;
  } catch {
    queue = null;
  }
  inTurn(() =>
    waiting.forEach((job, at) => {
      if (JSON.stringify(job) !== before[at] || !jobs.includes(job)) return; // an event has come since
      job.unreachable = !queue || undefined;
      if (queue && job.state === "queued" && holds(queue.queue_running, job)) EVENTS.execution_start(job, {});
      if (queue && job.id in records) settle(job, records[job.id]);
      if (JSON.stringify(job) !== before[at]) changed(job);
    }),
  );
}

// Ends a job that has left the queue, by its record in the server's history.
function settle(job, record) {
  if (!record && job.state === "queued") {
    jobs = jobs.filter((each) => each !== job); // it was taken off the queue
    return;
  }
  for (const [node, output] of Object.entries(record?.outputs ?? {})) {
    EVENTS.executed(job, { node: record.meta?.[node]?.display_node ?? node, output });
  }
  for (const [event, detail] of record?.status?.messages ?? []) EVENTS[event]?.(job, detail);
  if (isUnfinished(job)) job.state = "lost";
}

async function keepUp() {
  await catchUp();
  setTimeout(keepUp, POLL);
}

export function watchJobs() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (number, data, options, ...rest) {
    const workflow = data.workflow?.id ?? app.rootGraph.id;
    const answer = queuePrompt.call(this, number, data, options, ...rest);
    const named = answer.then((result) => result.prompt_id, () => null);
    inTurn(async () => {
      const id = await named;
      if (!id) return;
      const job = { id, workflow, ...wiring(data.output, options?.partialExecutionTargets), state: "queued", said: {} };
      jobs.push(job);
      save();
      changes.dispatchEvent(new CustomEvent("queued", { detail: job }));
    });
    return answer;
  };

  for (const [event, change] of Object.entries(EVENTS)) {
    api.addEventListener(event, ({ detail }) =>
      inTurn(() => {
        const job = jobs.find((each) => each.id === detail.prompt_id);
        if (job && change(job, detail) !== false) changed(job);
      }),
    );
  }
  keepUp();
}
