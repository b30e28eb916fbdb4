import html
import re
import shlex
import shutil

import pytest
from safetensors.numpy import load_file, save_file

import specstop
from tests.support.planted import V, paper_run, write_run

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """205 checkpoints, with markup in a key and in a file's name."""
    folder = tmp_path_factory.mktemp("report")
    run = write_run(folder / "run", paper_run(range(1, 206), 64))
    for path in run.iterdir():
        save_file({f"{MARKUP}.{V}": load_file(path)[V]}, path)
    (run / f"epoch_206{MARKUP}.pt").touch()
    result = specstop.report(run, folder / "report.html", survey=True, C=1.9)
    return folder / "report.html", result


def test_the_page_is_small_self_contained_and_reproducible(page, command):
    path, result = page
    text = path.read_text()
    assert path.stat().st_size < 3_000_000
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', text))
    assert MARKUP not in text and text.count(html.escape(MARKUP)) >= 2
    assert re.search(f"<h1>STOP. Keep .*epoch {result.verdict.position} of .*</h1>", text)
    words = shlex.split(html.unescape(re.search(r"<code>(specstop report .*)</code>", text)[1]))
    path.unlink()
    command(*words[1:])
    assert path.read_text() == text


@pytest.mark.browser
def test_the_page_in_chromium_on_a_phone_and_in_print(page):
    from playwright.sync_api import sync_playwright

    path, result = page
    chromium = shutil.which("chromium")
    assert chromium, "install Chromium, as `apt install chromium`"
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page(
            viewport={"width": 360, "height": 640}
        )
        requests, dialogs = [], []
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("dialog", lambda dialog: dialogs.append(dialog.dismiss()))
        tab.goto(path.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert not dialogs and MARKUP in tab.inner_text("main")
        kept = path.parent / "run" / result.verdict.path
        assert tab.inner_text("body").startswith(f"STOP. Keep {kept} (epoch ")
        assert (
            tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
        )
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
        tab.emulate_media(media="print")
        tab.set_viewport_size({"width": 700, "height": 1000})
        assert tab.evaluate("document.documentElement.scrollWidth") <= 700
        assert tab.pdf().startswith(b"%PDF")
