"""Fetching the public data, from a stand-in for GitHub."""

import io
from hashlib import sha256

import loopback
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from setup_slow_tests import DATA, DataFile, fetch_data, hatecheck_half, png_text

HEADER = "functionality,case_id,test_case,label_gold,target_ident,ref_templ_id,templ_id"


def png(**chunks):
    info = PngInfo()
    for key, text in chunks.items():
        info.add_text(key, text)
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "png", pnginfo=info)
    return file.getvalue()


SERVED = {
    "words.txt": b"water",
    "example.png": png(prompt='{"1": {}}', workflow="{}"),
    "suite.csv": f'{HEADER},extra\nf,1,left out,a,b,,1,x\nf,8,"kept, whole",a,b,,2,x\n'.encode(),
}


def data_file(name, path, *convert):
    return DataFile(name, "owner/name/commit", path, sha256(SERVED[path]).hexdigest(), *convert)


def test_files_are_downloaded_and_converted_once(tmp_path):
    files = [
        data_file("words/list.txt", "words.txt"),
        data_file("api.json", "example.png", png_text("prompt")),
        data_file("cases.csv", "suite.csv", hatecheck_half),
    ]
    with loopback.serve(lambda path: (200, {}, SERVED[path.removeprefix("/owner/name/commit/")])) as host:
        fetch_data(tmp_path, files, host)
    with loopback.serve(lambda _: (500, {}, b"")) as host:
        fetch_data(tmp_path, files, host)
    assert [(tmp_path / file.name).read_text() for file in files] == [
        "water",
        '{"1": {}}',
        f'{HEADER}\nf,8,"kept, whole",a,b,,2\n',
    ]


@pytest.mark.parametrize(("status", "reason"), [(200, "checksum"), (404, "could not be downloaded")])
def test_a_changed_or_missing_file_is_refused(tmp_path, status, reason):
    with loopback.serve(lambda _: (status, {}, b"other")) as host, pytest.raises(SystemExit, match=reason):
        fetch_data(tmp_path, [data_file("list.txt", "words.txt")], host)
    assert not list(tmp_path.iterdir())


def test_the_checksums_are_those_of_the_data_that_the_tests_use(public_data):
    for file in DATA:
        contents = (public_data / file.name).read_bytes()
        assert file.convert is not DataFile.convert or sha256(contents).hexdigest() == file.sha256, file.name
