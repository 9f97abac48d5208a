// Keeps the editor's lists right: the LoRAs, our templates, and the choices of words.
import { app } from "../../scripts/app.js";
import { api } from "../../scripts/api.js";

// The editor would find the file that Build saved only on a refresh.
api.addEventListener("executed", ({ detail }) => {
  const file = detail.output?.adapter?.[0];
  const listed = LiteGraph.registered_node_types.GlyphsafeApply?.nodeData.input.required.adapter[1].options;
  if (file && !listed?.includes(file)) app.refreshComboInNodes();
});

// The server lists templates in the disk's own order. Our folder may have any name.
const getTemplates = api.getWorkflowTemplates;
api.getWorkflowTemplates = async function (...given) {
  const packs = await getTemplates.apply(this, given);
  Object.values(packs).find((names) => names.includes("02 Z-Image"))?.sort();
  return packs;
};

// An older workflow has an empty value for the policy's words.
app.registerExtension({
  name: "glyphsafe.lists",
  nodeCreated(node) {
    const words = node.comfyClass === "GlyphsafePrompts" && node.widgets.find((widget) => widget.name === "words");
    if (words) words.options.getOptionLabel = (value) => value || words.options.values[0];
  },
});
