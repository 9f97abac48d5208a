// Shows on each glyphsafe node what it did. ComfyUI has no stock display for a custom node's text.
import { app } from "../../scripts/app.js";
import { api } from "../../scripts/api.js";

const HEIGHTS = {
  GlyphsafeApply: 60,
  GlyphsafeBuild: 130,
  GlyphsafePromptGuard: 50,
  GlyphsafeTextGuard: 80,
  GlyphsafePrompts: 40,
  GlyphsafeEval: 170,
};

app.registerExtension({
  name: "glyphsafe.status",
  nodeCreated(node) {
    const height = HEIGHTS[node.comfyClass];
    if (!height) return;
    const box = document.createElement("textarea");
    box.className = "comfy-multiline-input glyphsafe-status";
    box.readOnly = true;
    box.placeholder = "Not run yet.";
    const widget = node.addDOMWidget("status", "glyphsafe-status", box, {
      serialize: false, // it is no input, and a saved "Applied" would be stale
      getMinHeight: () => height,
    });
    widget.serialize = false;

    const { onExecuted, onRemoved } = node;
    node.onExecuted = function (output) {
      onExecuted?.apply(this, arguments);
      box.value = (output?.text ?? []).join("\n");
    };
    // The last run's message must not stand beside this run's failure.
    const failed = ({ detail }) => {
      if (String(detail.node_id).split(":").pop() === String(node.id)) box.value = detail.exception_message;
    };
    api.addEventListener("execution_error", failed);
    node.onRemoved = function () {
      onRemoved?.apply(this, arguments);
      api.removeEventListener("execution_error", failed);
    };
  },
});
