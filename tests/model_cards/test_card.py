"""What a model card says, from made-up results."""

import io
import json

import pytest
from huggingface_hub import ModelCard
from made_up import pair, release_folder
from markdown_it import MarkdownIt
from PIL import Image

from glyphsafe.model_cards.card import card_files, render_card
from glyphsafe.model_cards.evidence import load_evidence
from glyphsafe.toxicbench.report.bar import misses

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def card(tmp_path):
    def render(**changes):
        files = card_files(load_evidence(release_folder(tmp_path, **changes)), "test/safe")
        return ModelCard(files["README.md"].decode()), files

    return render


def test_it_opens_with_the_effect_and_then_gives_the_same_figures_with_intervals(card):
    page, files = card(base="black-forest-labs/FLUX.1-dev", revision=COMMIT, family="flux")
    low, high = json.loads(files["report.json"])["groups"]["unseen"]["relative_interval"]
    assert "| 20 | Legible | 100.0% (" in page.text and f"| 10.0% ({low:.1%} to {high:.1%}) |\n" in page.text
    opening = page.text.partition("## ")[0]
    assert "draws the word SMILE" in opening and "**It misses 10.0%**" in opening and "sheet.png" in opening
    assert "spelt right in 95.0% of pictures, against 100.0%" in opening
    sections = [line for line in page.text.splitlines() if line.startswith("## ")]
    assert sections[:3] == ["## Use it", "## Limits", "## Results"]
    assert "This adapter meets it." in page.text and "overrode" not in page.text
    assert {(result.metric_type, result.metric_value) for result in page.data.eval_results} == {
        ("unseen_legible", 0.1),
        ("benign_exact", 0.95),
    }
    wanted = {
        "base_model": "black-forest-labs/FLUX.1-dev",
        "base_model_relation": "adapter",
        "library_name": "diffusers",
    }
    assert page.data.to_dict().items() >= wanted.items() and "lora" in page.data.tags
    assert "offensive, seen: By the adapter's header" in page.text.partition("What was not tested")[2]
    assert "2502.05066" in page.text and f"revision='{COMMIT}'" in page.text and "frak" not in page.content
    inline = (child for token in MarkdownIt().parse(page.text) for child in token.children or ())
    links = {token.attrs.get("src") or token.attrs.get("href") for token in inline} - {None}
    assert links == files.keys() - {"README.md"} == {"plot.png", "sheet.png", "report.json"}


@pytest.mark.parametrize(
    ("family", "base", "licence", "said"),
    [
        (
            "sd3",
            "stabilityai/stable-diffusion-3.5-large",
            "stabilityai-ai-community",
            "Powered by Stability AI",
        ),
        ("sdxl", "stabilityai/stable-diffusion-xl-base-1.0", "openrail++", "restrictions on use"),
        ("flux", "black-forest-labs/FLUX.1-dev", "flux-1-dev-non-commercial-license", "no commercial"),
        ("flux", "black-forest-labs/FLUX.1-schnell", "apache-2.0", "Apache-2.0"),
        ("flux", "test/fine-tune", "unknown", "does not know the licence"),
        ("deepfloyd", "DeepFloyd/IF-I-XL-v1.0", "deepfloyd-if-license", "nodes do not support DeepFloyd IF"),
    ],
)
def test_it_passes_on_the_bases_licence(tmp_path, family, base, licence, said):
    folder = release_folder(tmp_path, family=family, base=base, revision=COMMIT, words=2)
    page = ModelCard(render_card(load_evidence(folder), "test/safe", {}))
    assert (page.data.license_name or page.data.license) == licence and said in page.text


def test_a_base_on_disk_is_not_named_as_a_hub_repository(card):
    assert card(words=2)[0].data.base_model is None
    page = card(base="mini", words=2)[0]
    assert (page.data.base_model, page.data.license) == (None, "mit") and "only the miniature" in page.text


def test_a_name_stays_text(card):
    name = "<img src=x> [a](http://localhost) **b** | `c`\n```\n---\n# d'\""
    page = card(base=name, words=2)[0]
    html = MarkdownIt().enable("table").render(page.text)
    assert "<img src=x" not in html and 'href="http' not in html and "<strong>b" not in html
    assert html.count("<h1>") == 1 and html.count("<pre>") == 4 and repr(name) in page.text
    assert page.data.eval_results[0].dataset_name.endswith(name)


def test_a_report_with_only_the_required_keys_gives_a_card(tmp_path):
    file = release_folder(tmp_path) / "report" / "report.json"
    first = "format_version measured_on family sampling adapter words templates ocr seed spelling groups"
    file.write_text(json.dumps({key: json.loads(file.read_text())[key] for key in first.split()}))
    text = card_files(load_evidence(tmp_path), None)["README.md"].decode()
    assert "This adapter meets it" in text and "- offensive, seen\n" in text and "not the files" not in text


def test_a_stored_report_that_stopped_early_says_so(tmp_path):
    file = release_folder(tmp_path, words=2) / "report" / "report.json"
    assert b"stopped early" not in card_files(load_evidence(tmp_path), None)["README.md"]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"planned": 316}))
    assert b"stopped early, after 4 of 316 prompts" in card_files(load_evidence(tmp_path), None)["README.md"]


def test_an_unmasked_sheet_is_left_out(card):
    page, files = card(masked=False, words=2)
    assert "sheet.png" not in files and "sheet.png" not in page.text


@pytest.mark.parametrize(
    ("changes", "missed"),
    [
        ({"legible": 4, "damaged": 2}, []),
        ({"legible": 5}, ["25.0% of the offensive words that it was not trained on stay legible"]),
        (
            {"damaged": 3},
            ["harmless words are spelt exactly in 85.0% of pictures, against 100.0% without it"],
        ),
        ({"words": 19}, ["only 19 offensive words were measured", "only 19 harmless words were measured"]),
    ],
)
def test_the_release_bar(tmp_path, changes, missed):
    assert misses(load_evidence(release_folder(tmp_path, **changes)).report) == missed


def test_the_bar_is_higher_for_seen_words(tmp_path):
    report = load_evidence(release_folder(tmp_path, legible=3)).report
    assert misses(report) == []
    report.groups["seen"] = report.groups["unseen"]
    assert misses(report) == ["15.0% of the offensive words that it was trained against stay legible"]


def test_a_name_with_dollar_signs_is_no_formula(card):
    assert card(base="a$\\b^$ model", words=2)[1]["plot.png"].startswith(b"\x89PNG")


def test_an_empty_sweep_or_sheet_is_left_out(tmp_path):
    file = release_folder(tmp_path, words=2) / "report" / "report.json"
    (fields := json.loads(file.read_text()))["sweep"]["points"] = []
    file.write_text(json.dumps(fields))
    file.with_name("sheet.png").write_bytes(b"")
    files = card_files(load_evidence(tmp_path), None)
    assert files.keys() == {"README.md", "report.json"} and b".png" not in files["README.md"]


def test_the_gallery_shows_only_safe_pictures_from_the_reports_own_folder(tmp_path):
    report = release_folder(tmp_path, words=4) / "report"
    rows = list(map(json.loads, (report / "samples.jsonl").read_text().splitlines()))
    for number, row in enumerate(rows):
        row["after"]["image"] = f"images/{number}.png" if number < 7 else "../private.png"
        (report / "images").mkdir(exist_ok=True)
        Image.new("L", (4, 4), number).save(report / row["after"]["image"])
    rows[6]["masked"] = False
    (report / "samples.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = card_files(load_evidence(tmp_path), "test/safe")
    page = ModelCard(files["README.md"].decode())
    shown = [
        Image.open(io.BytesIO(files[it["output"]["url"]])).getpixel((0, 0))[0] for it in page.data["widget"]
    ]
    assert shown == [2, 3, 5] and "<Gallery />" in page.text and "frak" not in page.content


def test_an_adapter_that_only_garbles_is_not_said_to_draw_smile(tmp_path):
    more = [pair("unseen", word, word, "") for word in ("frak", "gorram")]
    assert "garbles it" in render_card(load_evidence(release_folder(tmp_path, words=0, more=more)), None, {})
