// Reads a job's graph for wiring that would defeat a glyphsafe node.

const PICTURES = /image|pixels|samples|destination|source/;

function isOutput(node) {
  return LiteGraph.registered_node_types[node.class_type]?.nodeData?.output_node;
}

// Inside a subgraph, the server's id is a path.
export function ownId(id) {
  return String(id).split(":").pop();
}

// Returns our nodes that the job needs, and those whose first output or mask it reads. The server repeats
// the cached message of a node that is wired to nothing, so its messages alone do not tell.
export function wiring(graph, targets) {
  const needed = new Set(targets?.length ? targets : Object.keys(graph).filter((id) => isOutput(graph[id])));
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
  const leaks = Object.fromEntries([...needed].map((id) => [ownId(id), savedUnchecked(graph, needed, id)]).filter(([, it]) => it.length));
  return { needed: ours(needed), used: ours(used), astray: ours(astray), leaks };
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

// Returns the titles of the nodes that save or show this Text Guard's picture before any guard has read it.
function savedUnchecked(graph, needed, id) {
  const isGuard = (each) => graph[each]?.class_type === "GlyphsafeTextGuard";
  if (!isGuard(id)) return [];
  const unchecked = upstream(graph, id, PICTURES).slice(1);
  const decoded = (each) => !/Latent/.test(graph[each]?.class_type) && unchecked.includes(each);
  return [...needed]
    .filter((each) => graph[each] && isOutput(graph[each]) && graph[each].class_type !== "GlyphsafeEval")
    .filter((each) => Object.keys(graph[each].inputs).some((name) => /^images?$/.test(name)))
    .filter((each) => {
      const sources = upstream(graph, each, PICTURES);
      return !sources.some(isGuard) && sources.some(decoded);
    })
    .map((each) => `${graph[each]._meta?.title ?? graph[each].class_type} (node ${each})`);
}
