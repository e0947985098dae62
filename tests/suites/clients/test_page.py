"""The page, in Chromium. With TURNPOINT_TEST_PICTURES set to a folder, it leaves pictures there."""

import os
import shutil
import time

import pytest
from rig import setting
from turnpoint import Rewound

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
HOSTILE = [
    "<img src=x onerror=alert(1)>",
    "\"'><script>alert(1)",
    "a\nb",
    "\u202etxt.exe",
    "x" * 250,
]


@pytest.fixture
def page(daemon):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, faults = browser.new_page(viewport={"width": 1240, "height": 640}), []
        page.set_default_timeout(120_000)
        page.on("dialog", faults.append)
        page.on("pageerror", faults.append)
        page.goto(daemon.json("page")["url"])
        page.shows = lambda selector, text: expect(page.locator(selector)).to_contain_text(text)
        yield page
        assert faults == []
        browser.close()


def picture(page, name):
    if folder := os.environ.get("TURNPOINT_TEST_PICTURES"):
        page.mouse.move(0, 0)
        page.screenshot(path=f"{folder}/{name}.png")


def press(page, *names):
    for name in names:
        page.get_by_role("button", name=name, exact=True).click()


def test_the_timeline_shows_branches_and_rewinds_and_forks(daemon, page):
    page.shows("main", "no sandboxes yet")
    box = daemon.sandbox(name="fix-login", rootfs=setting("DEMO_ROOTFS"))

    def play(*steps):
        for script, wait in steps:
            box.exec(script, check=True)
            box.end_turn()
            time.sleep(wait)
        box.exec("true")

    serve = "setsid -f python3 -c 'import signal; signal.pause()' >/dev/null 2>&1; sleep 0.2"
    play(("ls", 0.3), ("mkdir -p /app; echo 1 >/app/login.py", 0.5), ("cat /app/*", 0.35))
    play(("rm /app/login.py", 0.4), ("ls /app", 0.25))
    box.restore(3)
    play((f"{serve}; echo 2 >/app/login.py; echo >/app/test_login.py", 0.6), ("pgrep python3", 0.3))
    box.kill()
    # A restore that came before the recovery would be shown as a rewind.
    with pytest.raises(Rewound):
        box.exec("true")
    box.restore()
    box.effect("open-pull-request", {"title": "Fix login"}, lambda: 7)
    play((serve, 0.45), ("echo 3 >/app/login.py", 0.4))
    box.pin(label="tests-pass")
    page.get_by_label("Turn 6, full").click()
    page.shows("#turn", "added/app/test_login.py")
    page.shows("#timeline", "tests-pass")
    picture(page, "timeline")

    rows = page.locator("#timeline li")
    verdicts = [f"Turn {it.number}, {it.verdict}" for it in reversed(box.turns())]
    assert [it.get_attribute("aria-label") for it in rows.locator("a").all()] == verdicts
    assert rows.filter(has_text="↩").all_inner_texts() == [
        "↩ recovered at turn 7",
        "↩ rewound to turn 3",
    ]
    lanes = [it.get_attribute("cx") for it in page.locator("circle").all()]
    assert [lane != lanes[0] for lane in lanes] == [it in (4, 5) for it in range(9, -1, -1)]
    wait, saving = (
        page.get_by_label("Turn 6, full").locator(it).bounding_box() for it in (".wait", ".saving")
    )
    assert saving["x"] == wait["x"] and saving["width"] > 0 and wait["width"] > 100

    press(page, "Rewind to here", "Confirm")
    page.shows("dialog", "goes back past effect 1")
    page.get_by_role("combobox").select_option("replay them")
    press(page, "Confirm")
    page.shows("#effects", "done, owed")
    with pytest.raises(Rewound):
        box.exec("true")
    page.get_by_label("Turn 2, filesystem").click()
    page.shows("#turn", "Turn 2")
    press(page, "Fork from here", "Confirm")
    page.shows("#summary", "fix-login-2")
    assert daemon.open("fix-login-2").read("/app/login.py") == b"1\n"


def test_hostile_text_stays_text_and_an_escalation_is_answered(daemon, box, page):
    for name in HOSTILE:
        box.write(f"/{name}", "")
    box.exec(
        "cp /bin/sleep '/<b>s' && touch $(printf '/bad\\377') && setsid -f '/<b>s' 999 >&- 2>&-"
    )
    daemon.open(box.name, HOSTILE[0]).end_turn(wait=True)
    box.declare(HOSTILE[1], HOSTILE[0]), box.declare(HOSTILE[1], HOSTILE[0])
    for text in [*HOSTILE[:2], r"a\nb", r"\u{202e}txt.exe", r"/bad\xff", "<b>s ("]:
        page.shows("#turn", text)
    for part in ["#escalations", "#effects", "#timeline"]:
        page.shows(part, HOSTILE[0])
    page.shows("nav", "needs you")
    picture(page, "hostile")
    assert page.locator("main img, main script, #turn b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    press(page, "Done")
    page.get_by_label("Its result").fill("é")
    press(page, "Confirm")
    page.shows("nav", "running")
    assert box.declare(HOSTILE[1], HOSTILE[0]).result == "é".encode()
    daemon.json("token", "revoke", daemon.json("token", "ls")[0]["id"])
    page.shows("#trouble", "needs a token")
