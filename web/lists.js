// Puts the file that Build saved in every list of LoRAs, which the editor otherwise reads only on a refresh.
import { app } from "../../scripts/app.js";
import { api } from "../../scripts/api.js";

api.addEventListener("executed", ({ detail }) => {
  const file = detail.output?.adapter?.[0];
  const listed = LiteGraph.registered_node_types.GlyphsafeApply?.nodeData.input.required.adapter[1].options;
  if (file && !listed?.includes(file)) app.refreshComboInNodes();
});
