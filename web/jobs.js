// Remembers what each glyphsafe node said in its workflow's last job. The browser keeps that, and never the
// workflow, in which a saved "Applied" would travel to people whose job it was not.
import { app } from "../../scripts/app.js";
import { api } from "../../scripts/api.js";

const KEY = "glyphsafe.jobs.1";
const KEPT = 200; // jobs, queued or done

// Each is { id, workflow, needed, used, astray, state, time, said, progress }, and the newest comes last.
let jobs = [];
try {
  jobs = JSON.parse(localStorage.getItem(KEY)) ?? [];
} catch {
  // With no storage, results last until the page is closed.
}

// Tells of each change, with the job as its detail.
export const changes = new EventTarget();

export function lastJob(workflow) {
  return jobs.findLast((job) => job.workflow === workflow && job.state !== "queued");
}

// Inside a subgraph, the server's id is a path.
function ownId(id) {
  return String(id).split(":").pop();
}

// Returns our nodes that the job needs, and those whose first output or mask it reads. The server repeats
// the cached message of a node that is wired to nothing, so its messages alone do not tell.
function wiring(graph, targets) {
  const isOutput = (id) => LiteGraph.registered_node_types[graph[id].class_type]?.nodeData?.output_node;
  const needed = new Set(targets?.length ? targets : Object.keys(graph).filter(isOutput));
  const used = new Set();
  for (const id of needed) {
    for (const link of Object.values(graph[id]?.inputs ?? {}).filter(Array.isArray)) {
      needed.add(String(link[0]));
      const isMask = link[1] === 1 && graph[link[0]]?.class_type === "GlyphsafeTextGuard";
      if (link[1] === 0 || isMask) used.add(String(link[0]));
    }
  }
  const ours = (ids) => [...ids].filter((id) => graph[id]?.class_type.startsWith("Glyphsafe")).map(ownId);
  const astray = [...needed].filter((id) => missesAPrompt(graph, needed, id));
  return { needed: ours(needed), used: ours(used), astray: ours(astray) };
}

// Returns a node, and all that feed it through the inputs whose names match.
function upstream(graph, id, names) {
  const found = new Set([id]);
  for (const each of found) {
    for (const [name, link] of Object.entries(graph[each]?.inputs ?? {})) {
      if (Array.isArray(link) && names.test(name)) found.add(String(link[0]));
    }
  }
  return [...found];
}

// Tells whether a prompt for this node's model goes through another CLIP than Build read, or than Apply
// patched. The server cannot say, as it does not run a node again when only later ones change.
function missesAPrompt(graph, needed, id) {
  const { class_type: kind, inputs } = graph[id] ?? {};
  if (!["GlyphsafeBuild", "GlyphsafeApply"].includes(kind) || !inputs.clip) return false;
  const encoders = [...needed]
    .filter((each) => upstream(graph, each, /^model$/).includes(id))
    .flatMap((each) => upstream(graph, each, /^(positive|conditioning)/).slice(1))
    .filter((each) => graph[each]?.inputs.clip);
  return encoders.some((each) =>
    kind === "GlyphsafeBuild"
      ? ![String(inputs.clip), `${id},2`].includes(String(graph[each].inputs.clip))
      : !upstream(graph, each, /^clip$/).includes(id),
  );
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

function on(event, change) {
  api.addEventListener(event, ({ detail }) =>
    inTurn(() => {
      const job = jobs.find((each) => each.id === detail.prompt_id);
      if (!job || change(job, detail) === false) return;
      save();
      changes.dispatchEvent(new CustomEvent("change", { detail: job }));
    }),
  );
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
      jobs.push({ id, workflow, ...wiring(data.output, options?.partialExecutionTargets), state: "queued", said: {} });
      save();
    });
    return answer;
  };

  on("execution_start", (job) => {
    Object.assign(job, { state: "running", time: Date.now() });
    jobs = [...jobs.filter((each) => each.workflow !== job.workflow || each.state === "queued"), job];
  });
  on("executed", (job, { display_node, node, output }) => {
    const id = ownId(display_node ?? node);
    if (!job.needed.includes(id) || !output?.text) return false;
    job.said[id] = { text: output.text.join("\n"), report: output.report?.[0], previews: output.previews };
  });
  on("glyphsafe.progress", (job, { node, text }) => void (job.progress = { [ownId(node)]: text }));
  on("execution_error", (job, { node_id, exception_message }) => {
    job.state = "failed";
    if (job.needed.includes(ownId(node_id))) job.said[ownId(node_id)] = { text: exception_message.trim(), failed: true };
  });
  on("execution_interrupted", (job) => void (job.state = "cancelled"));
  on("execution_success", (job) => void (job.state = "finished"));
}
