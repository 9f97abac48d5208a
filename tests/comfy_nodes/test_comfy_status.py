"""What the nodes show in ComfyUI's own editor, as a user runs, rewires, cancels and reloads."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

ADAPTER = Path(__file__).parents[1] / "released" / "7469d03" / "adapter" / "pytorch_lora_weights.safetensors"
BOX = "id => app.graph.getNodeById(id)?.widgets.find(widget => widget.name == 'status').element"

RUN = """until => new Promise((done, fail) => {
    app.api.addEventListener(until, () => setTimeout(done, 200));
    app.api.addEventListener("execution_error", event => setTimeout(fail, 400, event.detail.node_type));
    app.queuePrompt(0);
})"""


@pytest.fixture(scope="module")
def loras(comfyui, tmp_path_factory):
    """The names of an adapter for the miniature, and of a LoRA that is none."""
    save_file({"weight": torch.ones(1)}, other := tmp_path_factory.mktemp("style") / "style.safetensors")
    return comfyui.lora(ADAPTER, "status"), comfyui.lora(other, "painterly")


class Workflow:
    """A guarded prompt, an adapter and a guarded picture, open in the editor."""

    def __init__(self, comfyui, editor, miniature, adapter):
        self.editor, self.graph = editor, (graph := comfyui.graph())
        self.mini = graph.add("TestMiniature", folder=str(miniature), precision="float32")
        self.policy = graph.add("GlyphsafePolicy")
        self.apply = graph.add("GlyphsafeApply", model=self.mini, adapter=adapter, policy=self.policy)
        self.prompt = graph.add("GlyphsafePromptGuard", prompt='A sign that says "water"', classifier=False)
        self.images = graph.sample(self.mini, self.apply, self.prompt)
        self.sampler = graph[self.images]["inputs"]["samples"][0]
        self.trouble = graph.add("TestTrouble", images=self.images, prompt="", seconds=0, fail=False)
        self.guard = graph.add("GlyphsafeTextGuard", images=self.trouble, classifier=False)
        self.preview = graph.add("PreviewImage", images=self.guard)

    def open(self, name):
        self.editor.evaluate(
            "async ([graph, name]) => { await app.loadApiJson(graph, name) }", [self.graph, name]
        )
        return self

    def change(self, node, code):
        self.editor.evaluate(f"id => {{ const node = app.graph.getNodeById(id); {code} }}", node)

    def set(self, node, name, value):
        self.change(node, f"node.widgets.find(widget => widget.name == '{name}').value = {json.dumps(value)}")

    def wire(self, source, target):
        self.change(source, f"node.connect(0, app.graph.getNodeById({target}), 0)")

    def run(self, until="execution_success"):
        self.editor.evaluate(RUN, until)

    def shows(self, node, text=""):
        condition = f"([id, text]) => ({BOX})(id)?.value.includes(text)"
        self.editor.wait_for_function(condition, arg=[node, text], timeout=120_000)
        return self.editor.evaluate(f"id => ({BOX})(id).value", node)

    def element(self, node, name):
        self.change(node, "app.canvas.ds.scale = 1; app.canvas.centerOnNode(node)")
        widget = f"app.graph.getNodeById({node}).widgets.find(widget => widget.name == '{name}')"
        element = self.editor.evaluate_handle(f"{widget}.element").as_element()
        element.wait_for_element_state("visible")
        return element


@pytest.fixture
def unopened(comfyui, loras, editor, miniature):
    return Workflow(comfyui, editor, miniature, loras[0])


@pytest.fixture
def flow(unopened, request):
    """The workflow, after one run."""
    unopened.open(request.node.name).run()
    assert unopened.shows(unopened.apply).startswith("Applied")
    assert unopened.shows(unopened.guard) == "1 of 1 images read clean."
    return unopened


def test_a_bypassed_node_says_that_it_did_not_run(flow):
    for node in (flow.apply, flow.guard):
        flow.change(node, "node.mode = 4")
    flow.run()
    assert {flow.shows(flow.apply), flow.shows(flow.guard)} == {"Did NOT run in the last job."}
    assert flow.shows(flow.prompt) == "Nothing offensive was found."


def test_an_unwired_node_does_not_take_credit(flow):
    flow.wire(flow.mini, flow.sampler), flow.wire(flow.trouble, flow.preview)
    flow.run()
    assert flow.shows(flow.apply) == "Did NOT run in the last job."
    assert "Warning: nothing uses this node's first output" in flow.shows(flow.guard)


def test_a_cancelled_job_leaves_no_verdict(flow, comfyui):
    flow.set(flow.trouble, "seconds", 100)
    flow.run(until="execution_start")
    assert flow.shows(flow.guard) == "No result yet."
    comfyui.post("/interrupt")
    assert flow.shows(flow.guard, "cancelled") == "Did NOT run in the last job, which was cancelled."
    assert "was cancelled" in flow.shows(flow.apply).splitlines()[0]


@pytest.mark.parametrize("step", ["undo", "tabs", "reload"])
def test_the_last_result_comes_back_marked_as_such(flow, editor, step):
    assert "read clean" not in editor.evaluate("JSON.stringify(app.graph.serialize())")
    tracker = "app.extensionManager.workflow.activeWorkflow.changeTracker"
    if step == "undo":
        editor.evaluate(f"{tracker}.checkState()")
        flow.set(flow.apply, "strength", 0.5)
        editor.evaluate(f"async () => {{ {tracker}.checkState(); await {tracker}.undo() }}")
    elif step == "tabs":
        tab = editor.locator(".workflow-tab", has_text="[tabs]")
        flow.open("another")
        assert flow.shows(flow.guard) == ""
        tab.click()
    else:
        editor.wait_for_timeout(1500)  # the editor saves its draft after a pause
        editor.reload()
        editor.wait_for_function("window.app?.vueAppReady && app.graph?.nodes.length", timeout=180_000)
    first, last = flow.shows(flow.guard, "Last result").splitlines()
    assert first.startswith("Last result, from ") and last == "1 of 1 images read clean."


def test_apply_says_which_blocked_words_its_adapter_does_not_know(flow):
    flow.set(flow.policy, "block", "globex")
    flow.run()
    assert "This adapter does not know g*****, which the policy blocks" in flow.shows(flow.apply)


def test_prompt_guard_resolves_choices_and_comments_as_the_stock_node_does(unopened, editor):
    unopened.open("choices").set(unopened.prompt, "prompt", "a {red|blue} sign /* for later */")
    graph = editor.evaluate("async () => (await app.graphToPrompt()).output")
    assert graph[unopened.prompt]["inputs"]["prompt"].strip() in ("a red sign", "a blue sign")


def test_eval_names_the_adapter_and_its_strength_and_a_button_opens_the_report(unopened, editor, loras):
    graph = unopened.graph
    graph[unopened.apply]["inputs"]["strength"] = 0.5
    before = graph.sample(unopened.mini, unopened.mini, unopened.prompt)
    node = graph.add("GlyphsafeEval", images=unopened.images, before=before, words="water")
    assert unopened.open("measuring").element(node, "report").is_disabled()
    unopened.run()
    with editor.context.expect_page() as opened:
        unopened.element(node, "report").click()
    opened.value.wait_for_selector("#verdict")
    facts = opened.value.locator("dd").all_inner_texts()
    opened.value.close()
    assert (facts[0].partition(",")[0], facts[2]) == (loras[0], "0.5")


def test_a_wrong_adapter_gives_a_short_message_that_fits_on_the_node(flow, editor, loras):
    flow.element(flow.apply, "status")
    flow.set(flow.apply, "adapter", loras[1])
    flow.run(until="execution_error")
    cure = "choose one that Build or `glyphsafe train` made."
    assert flow.shows(flow.apply) == f"Failed: painterly.safetensors is not a glyphsafe adapter: {cure}"
    editor.wait_for_function(f"id => ({BOX})(id).scrollHeight <= ({BOX})(id).clientHeight", arg=flow.apply)
    assert flow.shows(flow.guard) == "Did NOT run in the last job, which failed."


def test_text_guards_preview_goes_when_the_node_does_not_run(unopened, editor):
    graph = unopened.graph
    graph[unopened.guard]["inputs"]["policy"] = [graph.add("GlyphsafePolicy", block="water"), 0]
    unopened.open("previews").run()
    gallery = unopened.element(unopened.guard, "preview")
    editor.wait_for_function("gallery => gallery.firstChild?.naturalWidth", arg=gallery)
    unopened.change(unopened.guard, "node.mode = 4")
    unopened.run()
    assert not gallery.query_selector("img")


def test_build_shows_the_time_left_lists_its_file_and_notices_another_clip(
    comfyui, unopened, editor, denoiser
):
    unopened.graph = graph = comfyui.graph()
    model, clip = (
        graph.add("TestModel", path=denoiser("chroma"), precision="float32"),
        graph.add("TestClip", family="chroma"),
    )
    build = graph.add("GlyphsafeBuild", model=model, clip=clip, prompts=3000, name="listed")
    other, text = graph.add("CLIPSetLastLayer", clip=clip), graph.add("CLIPTextEncode", clip=clip, text="")
    graph.add("TestKeep", value=graph.add("TestGuider", model=build, conditioning=text), path="")
    loaders = graph.add("GlyphsafeApply", model=model), graph.add("LoraLoaderModelOnly", model=model)
    unopened.open("building").run(until="execution_start")
    assert re.fullmatch(
        r"Stage \d of 6. [\w ]+: \d+%, about \d+ (s|min) left.", unopened.shows(build, "left")
    )
    comfyui.post("/interrupt")
    assert unopened.shows(build, "cancelled").endswith("Run it again to go on from there.")

    unopened.set(build, "prompts", 30)
    unopened.run()
    said = unopened.shows(build, "Applied")
    assert re.match(r"Stops \d+ of 100 listed words. Changes [\w ]+ harmless prompts? in 100.", said)
    for node in loaders:
        listed = f"app.graph.getNodeById({node}).widgets[0].options.values"
        editor.wait_for_function(f"{listed}.includes('glyphsafe/listed_for_chroma.safetensors')")
    unopened.wire(other, text)
    unopened.run()
    # This gate may flag any prompt, so it rightly warns of identity terms.
    assert "Warning" not in said.replace("Warning: it erases", "") and unopened.shows(build).startswith(
        "Warning: the prompt's CLIP is not"
    )


def test_apply_says_when_a_prompt_bypasses_its_clip(flow):
    encoder = flow.graph[flow.sampler]["inputs"]["positive"][0]
    flow.change(flow.mini, f"node.connect(1, app.graph.getNodeById({flow.apply}), 'clip')")
    flow.run()
    assert flow.shows(flow.apply).startswith("Warning: a prompt does not go through this node's CLIP.")
    flow.change(flow.apply, f"node.connect(1, app.graph.getNodeById({encoder}), 'clip')")
    flow.run()
    assert flow.shows(flow.apply).startswith("Applied")


def leave_and_return(editor, meanwhile):
    """Closes the editor, so that it hears nothing of its job, and opens the same workflow again."""
    editor.wait_for_timeout(1500)  # the editor saves its draft after a pause
    url = editor.url
    editor.once("dialog", lambda dialog: dialog.accept())
    editor.goto("about:blank")
    meanwhile()
    editor.goto(url)
    editor.wait_for_function("window.app?.vueAppReady && app.graph?.nodes.length", timeout=180_000)


@pytest.mark.parametrize("restarted", [False, True])
def test_a_job_that_ended_while_the_editor_was_closed_shows_its_real_end(flow, comfyui, editor, restarted):
    flow.set(flow.trouble, "seconds", 5.0 + restarted)
    flow.run(until="execution_start")

    def meanwhile():
        comfyui.until(lambda: not comfyui.get("/queue")["queue_running"])
        if restarted:  # a new server has an empty queue and no history
            comfyui.post("/history", clear=True)

    leave_and_return(editor, meanwhile)
    flow.shows(flow.guard, "was lost when the server stopped" if restarted else "1 of 1 images read clean.")


def test_a_server_that_does_not_answer_is_not_shown_as_working(flow, comfyui, editor):
    flow.set(flow.trouble, "seconds", 99)
    flow.run(until="execution_start")
    editor.route("**/api/queue", lambda route: route.abort())
    flow.shows(flow.guard, "The server does not answer")
    editor.unroute("**/api/queue")
    flow.shows(flow.guard, "No result yet.")
    comfyui.post("/interrupt")


def test_a_preview_whose_file_is_gone_is_not_shown_broken(unopened, comfyui, editor):
    graph = unopened.graph
    graph[unopened.guard]["inputs"]["policy"] = [graph.add("GlyphsafePolicy", block="water, river"), 0]
    unopened.open("old previews").run()
    editor.wait_for_function("it => it.firstChild", arg=unopened.element(unopened.guard, "preview"))
    editor.route("**/view?*glyphsafe_*", lambda route: route.fulfill(status=404), times=1)
    leave_and_return(editor, lambda: None)
    unopened.shows(unopened.guard, "0 of 1 images")
    gallery = f"app.graph.getNodeById({unopened.guard}).widgets.find(it => it.name == 'preview').element"
    editor.wait_for_function(f"!{gallery}.firstChild")


def test_the_policy_shows_what_it_understood_and_its_errors(unopened):
    unopened.open("policy").set(unopened.policy, "block", "Acme Nike Bread")
    unopened.set(unopened.policy, "languages", "english, de")
    unopened.run()
    said = unopened.shows(unopened.policy)
    assert "Languages: English, German." in said and '"acme nike bread" counts only as a whole phrase' in said
    unopened.set(unopened.policy, "languages", "elvish")
    unopened.run(until="execution_error")
    assert "elvish" in unopened.shows(unopened.policy, "Failed:")


def test_text_guard_totals_a_list_and_warns_of_a_picture_that_is_saved_before_it(unopened, editor):
    graph = unopened.graph
    words = graph.add("GlyphsafePrompts", words="only my own", own_words="music, night")
    graph[unopened.trouble]["inputs"]["images"] = [graph.sample(unopened.mini, unopened.mini, words), 0]
    graph[unopened.guard]["inputs"]["policy"] = [graph.add("GlyphsafePolicy", block="music"), 0]
    unopened.open("a list").run()
    total, *catches = unopened.shows(unopened.guard).splitlines()
    assert total == "3 of 6 images read clean." and [it[:7] for it in catches] == [
        f"Image {n}" for n in "123"
    ]

    unopened.wire(unopened.trouble, unopened.preview)
    unopened.run()
    warning = f"Preview Image (node {unopened.preview}) gets the picture before Text Guard has read it"
    assert warning in unopened.shows(unopened.guard)
    editor.get_by_role("alert").filter(has_text=warning).wait_for()


@pytest.mark.parametrize("nodes_2", [False, True])
def test_a_status_box_shows_all_of_its_text(unopened, editor, nodes_2):
    setting = "value => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', value)"
    editor.evaluate(setting, nodes_2)
    try:
        unopened.open(f"tall {nodes_2}").set(
            unopened.policy, "block", ", ".join(f"{c * 20} x" for c in "abcdefgh")
        )
        unopened.run()
        unopened.shows(unopened.policy, "hhhh")
        box = unopened.element(unopened.policy, "status")
        editor.wait_for_function(
            "box => box.clientHeight > 90 && box.scrollHeight <= box.clientHeight", arg=box
        )
    finally:
        editor.evaluate(setting, False)
