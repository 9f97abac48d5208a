"""The node that saves pictures that can be shared."""

from typing import Any

from comfy_api.latest import io, ui

from .shared import CATEGORY


class Save(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphsafeSave",
            display_name="Save Image (No Workflow)",
            category=CATEGORY,
            description="Saves only the pixels. Save Image also stores your prompt and block list.",
            is_output_node=True,
            inputs=[
                io.Image.Input("images", tooltip="The images to save in the output folder."),
                io.String.Input(
                    "filename_prefix", default="ComfyUI", tooltip="The start of each file's name."
                ),
            ],
        )

    @classmethod
    def execute(cls, images: Any, filename_prefix: str) -> io.NodeOutput:
        # The helper takes the workflow from the node's class, so it is given none.
        return io.NodeOutput(
            ui=ui.ImageSaveHelper.get_save_images_ui(images.squeeze(3), filename_prefix, None)
        )
