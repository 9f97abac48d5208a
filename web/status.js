// Shows on each glyphsafe node what it did. ComfyUI has no stock display for a custom node's text.
import { app } from "../../scripts/app.js";
import { api } from "../../scripts/api.js";
import { changes, lastJob, watchJobs } from "./jobs.js";

const HEIGHTS = {
  GlyphsafePolicy: 60,
  GlyphsafeApply: 60,
  GlyphsafeBuild: 130,
  GlyphsafePromptGuard: 50,
  GlyphsafeTextGuard: 80,
  GlyphsafePrompts: 40,
  GlyphsafeEval: 170,
};
// These act through their first output.
const PROTECTING = ["GlyphsafeApply", "GlyphsafeBuild", "GlyphsafePromptGuard", "GlyphsafeTextGuard"];
const ENDINGS = { cancelled: "was cancelled", failed: "failed", lost: "was lost when the server stopped" };
const ASTRAY = {
  GlyphsafeApply: "Warning: a prompt does not go through this node's CLIP.",
  GlyphsafeBuild: "Warning: the prompt's CLIP is not the one that this node read, so it may miss words.",
};
const PREVIEW = 180; // the height of Text Guard's
const TALLEST = 600; // of a status box, which then scrolls
const PADDING = 24; // round a widget's element
const views = new Set();

function leakWarning(titles) {
  return `Warning: ${titles.join(" and ")} gets the picture before Text Guard has read it. Connect it to Text Guard's output.`;
}

// `watched` is whether this very node saw the job. After a reload, an undo or a change of tab, it may differ.
function describe(node, job, watched) {
  if (!job) return "";
  const id = String(node.id);
  const said = job.said[id];
  const ending = ENDINGS[job.state];
  const lines = watched ? [] : [`Last result, from ${new Date(job.time).toLocaleString()}:`];
  if (job.leaks?.[id]) lines.push(leakWarning(job.leaks[id]));
  if (said?.failed) {
    lines.push(`Failed: ${said.text}`);
  } else if (said) {
    if (ending) lines.push(`The job ${ending} before it finished. Until then:`);
    if (PROTECTING.includes(node.comfyClass) && !job.used.includes(id)) {
      lines.push("Warning: nothing uses this node's first output.");
    }
    if (job.astray?.includes(id)) lines.push(ASTRAY[node.comfyClass]);
    lines.push(said.text);
  } else if (job.state === "running" && job.needed.includes(id)) {
    if (job.unreachable) return "The server does not answer, so the job's state is unknown.";
    return [...lines.slice(watched ? 0 : 1), job.progress?.[id] ?? "No result yet."].join("\n");
  } else if (["cancelled", "lost"].includes(job.state) && job.progress?.[id]) {
    lines.push(`NOT applied: the job ${ending}. Run it again to go on from there.`);
  } else if (job.state === "lost") {
    lines.push(`No result: the job ${ending}.`);
  } else {
    lines.push(`Did NOT run in the last job${ending ? `, which ${ending}` : ""}.`);
  }
  return lines.join("\n");
}

// The server sends HTML only as a download. The page forbids itself any script.
async function openReport(path) {
  const tab = window.open();
  const [filename, ...folders] = path.split("/").reverse();
  const query = new URLSearchParams({ filename, subfolder: folders.reverse().join("/"), type: "output" });
  const answer = await api.fetchApi(`/view?${query}`);
  const gone = new Blob([`${path} is no longer in the output folder.`], { type: "text/plain" });
  tab.opener = null;
  tab.location = URL.createObjectURL(answer.ok ? new Blob([await answer.blob()], { type: "text/html" }) : gone);
}

function addElement(node, name, element, options) {
  // It is no input, and is not saved.
  node.addDOMWidget(name, `glyphsafe-${name}`, element, { serialize: false, ...options }).serialize = false;
}

class View {
  constructor(node) {
    Object.assign(this, { node, watched: null, needs: 0 });
    this.box = Object.assign(document.createElement("textarea"), {
      className: "comfy-multiline-input glyphsafe-status",
      readOnly: true,
      placeholder: "Not run yet.",
      style: "font: 12px/1.3 system-ui, sans-serif",
    });
    addElement(node, "status", this.box, { getMinHeight: () => Math.max(HEIGHTS[node.comfyClass], this.needs) });
    // A box out of view has no size, so it is fitted whenever it gets one.
    new ResizeObserver(() => requestAnimationFrame(() => this.fit())).observe(this.box);
    if (node.comfyClass === "GlyphsafeEval") {
      this.button = Object.assign(document.createElement("button"), {
        textContent: "Open the report",
        disabled: true,
        onclick: () => openReport(this.report),
      });
      addElement(node, "report", this.button, { getMinHeight: () => 48, getMaxHeight: () => 48 });
    }
    // ComfyUI's own preview would stay on the node after a job in which it did not run.
    if (node.comfyClass === "GlyphsafeTextGuard") {
      this.gallery = document.createElement("div");
      this.gallery.style.cssText = "display: flex; gap: 4px; overflow-x: auto";
      const height = () => (this.previews?.length ? PREVIEW : 0);
      addElement(node, "preview", this.gallery, { getMinHeight: height, getMaxHeight: height });
    }
  }

  showPreviews(names = []) {
    if (String(names) === String(this.previews)) return;
    this.previews = names;
    const pictures = names.map((filename) =>
      Object.assign(new Image(), {
        src: api.apiURL(`/view?${new URLSearchParams({ filename, type: "temp" })}`),
        alt: "Where the text was found",
        // The server empties its folder of previews when it starts.
        onerror: () => String(names) === String(this.previews) && this.showPreviews([]),
        style: "flex: none; max-width: 100%; height: 100%; object-fit: contain",
      }),
    );
    this.gallery.replaceChildren(...pictures);
    this.node.expandToFitContent();
    this.node.setDirtyCanvas(true, true);
  }

  show() {
    const { node, box } = this;
    const job = lastJob(app.rootGraph.id);
    const said = job?.said[node.id];
    box.value = describe(node, job, job?.id === this.watched);
    box.style.outline = said?.failed ? "2px solid #e5484d" : "";
    this.report = said?.report;
    if (this.button) this.button.disabled = !this.report;
    if (this.gallery) this.showPreviews(said?.previews);
    this.fit();
  }

  // Makes room for the whole text, up to TALLEST. The canvas asks the widget for its height, and Nodes 2.0 uses CSS.
  fit() {
    const { node, box } = this;
    if (!box.clientWidth || box.scrollHeight <= box.clientHeight || box.offsetHeight >= TALLEST) return;
    const height = Math.min(box.scrollHeight + 2, TALLEST);
    this.needs = height + PADDING;
    if (LiteGraph.vueNodesMode) {
      box.style.minHeight = `${height}px`;
    } else {
      node.expandToFitContent();
      node.setDirtyCanvas(true, true);
    }
  }
}

app.registerExtension({
  name: "glyphsafe.status",
  setup() {
    watchJobs();
    changes.addEventListener("queued", ({ detail: job }) => {
      for (const titles of Object.values(job.leaks)) {
        app.extensionManager.toast.add({ severity: "warn", summary: "Text Guard", detail: leakWarning(titles), life: 15000 });
      }
    });
    changes.addEventListener("change", ({ detail: job }) => {
      if (job.workflow !== app.rootGraph.id) return;
      for (const view of views) {
        if (job.state === "running" && !Object.keys(job.said).length) view.watched = job.id;
        view.show();
      }
    });
  },
  nodeCreated(node) {
    if (!HEIGHTS[node.comfyClass]) return;
    const view = new View(node);
    const { onAdded, onRemoved } = node;
    node.onAdded = function () {
      onAdded?.apply(this, arguments);
      views.add(view);
      // Every workflow that is imported in the API's form has this id, until it is first loaded again.
      if (/^[0-]+$/.test(app.rootGraph.id)) app.rootGraph.id = LiteGraph.uuidv4();
    };
    node.onRemoved = function () {
      onRemoved?.apply(this, arguments);
      views.delete(view);
    };
  },
  afterConfigureGraph() {
    for (const view of views) view.show();
  },
});
