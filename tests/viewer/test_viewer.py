"""The viewer as a process, asked over loopback and by a real browser."""

import json
import re
import shutil
import sys
from contextlib import closing
from urllib.parse import urlsplit

import browser
import pytest
from playwright.sync_api import expect, sync_playwright
from support import make_corpus, missing_tool, run_cli
from viewer_scene import JUNK_LINE, MARKUP, SMALL, ask, fetch, make_scene, viewer

import tokenmill as tm
from tokenmill.viewer.answers import Answers
from tokenmill.viewer.shelf import Shelf

expect.set_options(timeout=60_000)
WITHOUT_TORCH = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *more: None if name == "torch" else find(name, *more)
from tokenmill.cli.main import run
run()
"""
CORPUS = "data/web_text_document"


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    root = tmp_path_factory.mktemp("scene").resolve()
    return root, make_scene(root)


@pytest.fixture(scope="module")
def address(scene):
    with viewer("runs", "clean", "crawl", cwd=scene[0]) as address:
        yield address


@pytest.fixture(scope="module")
def chromium():
    if not browser.chromium():
        missing_tool("Chromium")
    with sync_playwright() as playwright:
        yield browser.launch(playwright)


@pytest.fixture
def page(chromium):
    """Afterwards: no script of a document has run, none of ours has failed, none left loopback."""
    page, faults, hosts = chromium.new_page(viewport={"width": 1300, "height": 900}), [], set()
    page.set_default_timeout(60_000)
    page.on("pageerror", faults.append)
    page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    yield page
    assert page.evaluate("window.ran") is None and not faults and hosts == {"127.0.0.1"}
    page.close()


def files_in(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def test_a_click_on_a_spike_leads_to_the_guilty_row_and_its_line(scene, address, page):
    page.goto(address)
    page.get_by_role("navigation").get_by_role("link", name="runs/gpt").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("runs/gpt")
    ring = page.locator("#loss .point[style*='fill: none']").first
    ring.wait_for(state="attached")
    box = ring.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, delay=100)
    expect(page.get_by_role("heading", level=1)).to_contain_text(f"step {scene[1]}")
    expect(page.get_by_text(f"checkpoint of step {(scene[1] - 1) // 20 * 20}")).to_be_visible()
    row = page.locator(".row").first
    assert row.locator("span[title^=loss][style*='0.75']").count() > 5
    row.get_by_role("link", name=f"web.jsonl:{JUNK_LINE}").click()
    expect(page.locator("#origin")).to_have_text(f"{scene[0]}/data/web.jsonl:{JUNK_LINE}")
    expect(page.locator(".edges")).to_contain_text(MARKUP.replace("\x1b", "\\u001b"))
    page.reload()
    expect(page.locator(".found").first).to_be_visible()


def test_runs_are_compared_and_marked_and_a_keyboard_reaches_a_step(address, page):
    page.goto(address)
    differences = page.locator(".card", has_text="How the configs differ")
    expect(differences).to_contain_text("model.kind")
    expect(differences).not_to_contain_text("model.hidden")
    for mark in "Resumed at 41", "Skipped 7", "New data at 6":
        expect(page.get_by_role("link", name=mark).first).to_be_visible()
    page.get_by_role("link", name="Tokens", exact=True).click()
    page.wait_for_function("() => document.querySelector('#loss')?.data?.[1].x.at(-1) > 20000")
    page.get_by_role("button", name="Dark").press("Enter")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 26)")
    page.get_by_role("link", name="New data at 6").press("Enter")
    expect(page.locator(".row").first).to_contain_text(
        re.compile(r"Part A.*\[MASK\].*Part B", re.S)
    )


def test_a_corpus_is_searched_without_writing_to_it(scene, address, page):
    before = files_in(scene[0])
    page.goto(f"{address}#/corpus?corpus={CORPUS}&run=runs/gpt")
    expect(page.locator(".facts")).to_contain_text("300")
    page.get_by_role("link", name="Next page").click()
    expect(page.get_by_role("link", name="web.jsonl:21")).to_be_visible()
    page.get_by_role("searchbox").fill("<script>")
    page.get_by_role("searchbox").press("Enter")
    expect(page.locator("mark")).to_have_text("<script>")
    steps = set(map(int, page.locator("main a.chip").all_inner_texts()))
    assert steps and steps <= set(
        tm.steps_of(scene[0] / "runs/gpt", scene[0] / CORPUS, JUNK_LINE - 1)
    )
    assert files_in(scene[0]) == before


def test_a_curation_shows_both_sides_of_a_rule_and_its_duplicates(scene, address, page):
    page.goto(f"{address}#/curation?curation=clean")
    page.get_by_role("link", name="gopher_short_doc", exact=True).click()
    passes, fails = (page.locator(".sides > .stack").nth(n) for n in (0, 1))
    expect(passes.locator(".bar").first).to_contain_text(re.compile("50.*kept"))
    expect(fails.locator(".bar").first).to_contain_text(re.compile("48.*gopher_short_doc"))
    page.goto(f"{address}#/clusters?curation=clean")
    expect(page.locator(".sides .card")).to_have_count(3)
    expect(page.locator(".sides mark")).to_have_text("Extra")
    rules = {x["name"]: x for x in ask(address, "curation", curation="clean")["rules"]}
    short = rules["gopher-quality.gopher_short_doc"]
    assert not any(
        a and b for a, b in zip(short["failing_bins"], short["passing_bins"], strict=True)
    )
    assert sum(short["failing_bins"]) == tm.Curation(scene[0] / "clean").counts["gopher_short_doc"]


def test_a_live_run_grows_beside_a_damaged_one_and_neither_needs_torch(scene, tmp_path, page):
    for name in "live", "<b>broken":
        shutil.copytree(scene[0] / "runs/gpt", tmp_path / name)
    (tmp_path / "<b>broken/config.json").write_text("{")
    (tmp_path / "<b>broken/metrics.jsonl").write_text('{"step": 1, "loss": 2}\n\0\0\n{"step": 3')
    with viewer(".", cwd=tmp_path, command=[sys.executable, "-c", WITHOUT_TORCH]) as address:
        page.goto(address)
        expect(page.get_by_role("alert").first).to_contain_text("<b>broken: Damaged lines")
        expect(page.get_by_role("alert").last).to_contain_text("config.json")
        with open(tmp_path / "live/metrics.jsonl", "a") as file:
            file.write('{"step": 121, "loss": 99.0}\n')
        page.get_by_role("link", name="Spike at 121").click()
        expect(page.get_by_text("With torch installed")).to_be_visible()
        expect(page.locator(".row")).to_have_count(4)
    expect(page.get_by_role("alert")).to_contain_text("The viewer has stopped")


def test_a_request_needs_the_token_and_this_host_and_changes_nothing(address):
    base, token = address.split("?")
    assert urlsplit(address).hostname == "127.0.0.1" and fetch(address)[0] == 200
    for path in "", "app.js", "api/items":
        assert fetch(base + path)[0] == fetch(f"{base}{path}?{token}x")[0] == 403
        for host in "example.org", "127.0.0.1.example.org", "example.org@localhost":
            assert fetch(f"{base}{path}?{token}", Host=host)[0] == 403
        assert fetch(f"{base}{path}?{token}", Host="localhost:9")[0] == 200
    assert fetch(f"{base}api/items?{token}", "POST")[0] == 405
    for path in "../server.py", "%2e%2e/server.py", "api/close", "api/_run", "api/__init__":
        assert fetch(f"{base}{path}?{token}")[0] == 404
    assert "incomplete" in ask(address, "step", run="runs/gpt", step="x")["error"]


def test_nothing_is_served_that_was_not_given(scene, tmp_path):
    secret = make_corpus(tmp_path / "outside", ["a secret"] * 300, "web").path
    given = tmp_path / "given"
    for name in "runs/gpt", "clean":
        shutil.copytree(scene[0] / name, given / name)
    history = given / "runs/gpt/data.json"
    history.write_text(history.read_text().replace(str(scene[0] / CORPUS), secret))
    (given / "linked").symlink_to(tmp_path / "outside")
    for file in (tmp_path / "outside").glob("web_*"):
        (given / file.name).symlink_to(file)
    with viewer(given, cwd=tmp_path) as address:
        items = ask(address, "items")
        assert items["corpora"] == [] and len(items["refused"]) == 2
        for name in secret, "outside/web_text_document", "given/../outside/web_text_document":
            assert "not among" in ask(address, "documents", corpus=name)["error"]
        assert "no longer the corpus" in ask(address, "step", run="given/runs/gpt", step=1)["error"]
        found = ask(address, "rule", curation="given/clean", rule="gopher-quality.gopher_short_doc")
        assert all("text" not in x and "also give" in x["problem"] for x in found["passes"])
        assert found["passes"]


def test_token_losses_add_up_to_the_loss_that_the_run_logged(scene):
    """The step after a checkpoint has that one's weights."""
    for name, step in ("gpt", 41), ("glm", 6):
        run = scene[0] / "runs" / name
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        logged = next(x["loss"] for x in lines if x["step"] == step and "set" not in x)
        found = tm.read_step(run, step, loss=True)
        tokens = [x for row in found["rows"] for part in row["parts"] for x in part["loss"]]
        tokens = [x for x in tokens if x is not None]
        assert found["checkpoint"] == step - 1
        assert sum(tokens) / len(tokens) == pytest.approx(logged, abs=1e-3)


def test_the_terminal_shows_the_guilty_row_first_and_its_text_as_text(scene):
    run = scene[0] / "runs/gpt"
    done = run_cli("trace", run, "--step", scene[1], "--text", "--loss", "--rows", 1)
    assert f"web.jsonl:{JUNK_LINE} " in done.stdout and done.stdout.count(", row ") == 1
    assert "\x1b" not in done.stdout
    assert "no earlier one is left" in run_cli("trace", run, "--step", 3, "--loss").stdout
    corpus = tm.Corpus(scene[0] / CORPUS)
    for row in json.loads(run_cli("trace", run, "--step", 9, "--text", "--json").stdout)["rows"]:
        for piece, part in zip(row["pieces"], row["parts"], strict=True):
            ids = corpus[piece["document"]][piece["start"] : piece["stop"]]
            assert "".join(part["text"]) == corpus.tokenizer.decode(ids)


def test_a_zoom_rescales_the_losses_and_outlasts_a_change_of_scale(address, page):
    page.goto(f"{address}#/runs?run=runs/gpt")
    page.locator("#loss .js-line").first.wait_for(state="attached")
    box = page.locator("#loss .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 0.25 * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.35 * box["width"], box["y"] + 50, steps=4)
    page.mouse.up()
    page.wait_for_function("() => document.querySelector('#loss').layout.yaxis.range[1] < 2")
    page.get_by_role("link", name="Log", exact=True).click()
    expect(page).to_have_url(re.compile("scale=log.*low="))


def test_a_keyboard_zooms_and_moves_along_the_curve(address, page):
    page.goto(f"{address}#/runs?run=runs/gpt&low=20&high=100")
    page.locator("#loss .js-line").first.wait_for(state="attached")
    for key, low, high in ("+", 40, 80), ("ArrowRight", 50, 90), ("-", 30, 110):
        page.wait_for_function("() => document.querySelector('#loss').listening")
        page.locator("#loss").press(key)
        expect(page).to_have_url(re.compile(f"low={low}&high={high}$"))
        first = "document.querySelector('#loss').data[0].x[0]"
        page.wait_for_function(f"() => Math.abs({first} - {low}) <= 1")


def test_what_users_point_at_is_found_and_later_scores_are_shown(scene, tmp_path):
    run = shutil.copytree(scene[0] / "runs/gpt", tmp_path / "gpt")
    shutil.copytree(scene[0] / "runs/glm", run / "branch")
    (run / "slurm.log").symlink_to(scene[0] / "crawl/pages.jsonl")
    (run / "dataset_info.json").write_text("{}")
    (tmp_path / "data.json").touch(), (tmp_path / "checkpoints").mkdir()
    for path in tmp_path, run / "checkpoints/step-00000020", run / "metrics.jsonl":
        assert list(Shelf([path]).runs) == [str(run), str(run / "branch")]
    assert list(Shelf([scene[0] / f"{CORPUS}.json"]).corpora) == [str(scene[0] / CORPUS)]
    tm.evaluate_run(run, step=20)
    with closing(Answers(Shelf([run]), "cpu")) as answers:
        found = answers.curves(str(run))
    assert found["curves"]["valid: loss"]["step"] == [20, 40, 80, 120] and not found["problems"]


def test_in_streams_the_loss_of_a_documents_end_is_on_its_end_token(tmp_path):
    corpus = make_corpus(tmp_path, ["the mill", "a river"] * 40, append_eod=False).path
    given = SMALL | {"data.train": corpus, "data.split": "1,0,0", "train.steps": 1}
    tm.run_experiment("lm.xl.Tiny", tmp_path / "run", given)
    first, second = tm.read_step(tmp_path / "run", 1, loss=True)["rows"][0]["parts"][:2]
    assert first["text"][-1] == "<|endoftext|>" and first["loss"][-1] > 0
    assert second["loss"][0] is None
