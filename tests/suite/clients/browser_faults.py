"""The console under faults, races and hostile text."""

import json
import shlex
from pathlib import Path

from browser import PHONE, button, chromium, link, open_tab, settle, shows, signed_in, write
from playwright.sync_api import expect
from rig import GATE, SERVER, cairn, cairn_json, cue, has, same


def killed_replica():
    said = "the first half of this answer is streamed twice, and the second half only once"
    script = f"seq 100; for line in $(seq 101 300); do echo $line; sleep 0.02; done; {GATE}; seq 301 400"
    with chromium() as browser, signed_in(browser) as talking:
        counting = talking.context.new_page()
        cairn("run", "--detach", "--session", "talk", f"SAY: {said}\nHOLD: half")
        talking.goto("/sessions/admin/talk")
        shows(talking.locator(".markdown"), "the first half")
        cairn("run", "--detach", "--agent", "shell", "--session", "count", script)
        counting.goto("/sessions/admin/count")
        shows(counting.locator(".entry"), "100")
        cue("streaming")
        shows(talking, "Reconnecting", "The server cannot be reached")
        talking.get_by_label("Prompt", exact=True).fill("A draft")
        cue("lost")
        shows(talking, "Turn 1")
        shows(counting.locator(".entry"), "300")
        cue("answered")
        shows(counting, "Turn 1")
        expect(talking.locator(".markdown")).to_have_text([said])
        same(" ".join(counting.locator(".entry.text").all_inner_texts()).split(), [str(it) for it in range(1, 401)])
        expect(talking.get_by_label("Prompt", exact=True)).to_have_value("A draft")
        has(cairn("watch", cairn_json("runs", "--agent", "claude")[0]["name"], "--json"), '"discarded"')

        # A prompt whose reply is lost runs once, however often it is sent.
        counting.route("**/CreateRun", lambda route: (route.fetch(), route.abort()), times=1)
        counting.get_by_label("Prompt", exact=True).fill("echo once")
        button(counting, "Send").click()
        expect(counting.get_by_role("alert")).to_be_visible()
        write(counting, "echo once")
        shows(counting, "Turn 2")
        same(len(cairn_json("runs", "--agent", "shell")), 2)


def lost_replies():
    """By the time that the text is sent again, the run that it would steer has begun, or has ended."""

    def lose_reply(call, text):
        page.route(f"**/{call}", lambda route: (route.fetch(), route.abort()), times=1)
        box.fill(text)
        box.press("Enter")
        expect(page.get_by_role("alert")).to_be_visible()

    with chromium() as browser, signed_in(browser) as page:
        cairn("run", "--agent", "careful", "--session", "app", "Hello")
        page.goto("/sessions/admin/app")
        box = page.get_by_label("Prompt", exact=True)
        lose_reply("CreateRun", "RUN: touch made")
        expect(button(page, "Allow")).to_be_enabled()
        write(page, "RUN: touch made")

        lose_reply("SteerRun", "PS: hurry")
        button(page, "Allow").click()
        shows(page, "Turn 2")
        expect(button(page, "Interrupt")).to_have_count(0)
        write(page, "PS: hurry")
        [last, _] = cairn_json("runs")
        events = cairn_json("watch", last["name"])
        same([event["steer"]["text"] for event in events if "steer" in event], ["PS: hurry"])


def two_tabs():
    with chromium() as browser, signed_in(browser) as first:
        cairn("run", "--detach", "--agent", "careful", "--session", "app", "RUN: echo ran >>log")
        second, held = first.context.new_page(), []
        for tab, name in [(first, "Allow"), (second, "Deny")]:
            tab.goto("/sessions/admin/app")
            tab.route("**/AnswerRequest", lambda route: held.append(route))
            with tab.expect_request("**/AnswerRequest"):
                button(tab, name).click()
            expect(button(tab, name)).to_be_disabled()
        for route in held:
            route.continue_()
        shows(first, "Turn 1")
        is_allowed = "log" in cairn("ls", "app")
        for tab in (first, second):
            expect(tab.get_by_label("Request").locator(".badge")).to_have_text(
                f"{'allowed' if is_allowed else 'denied'} by admin"
            )
            expect(button(tab, "Allow")).to_have_count(0)
        winner, loser = (first, second) if is_allowed else (second, first)
        expect(loser.get_by_role("alert")).to_contain_text("by admin")
        expect(winner.get_by_role("alert")).to_have_count(0)
        same(len(cairn_json("audit", "--action", "request")), 1)


def inbox():
    with chromium() as browser, signed_in(browser, **PHONE) as page:
        page.route("**/ListRequests", lambda route: route.fulfill(status=502, json={"message": "A proxy"}), times=1)
        with page.expect_response(lambda response: response.status == 502):
            link(page, "Inbox").tap()
        for command in ["touch first", "touch second"]:
            cairn("run", "--detach", "--agent", "careful", f"RUN: {command}")
            shows(page, command)

        # When a card moves into another's place, a second tap that was meant for the first must not reach it.
        expect(button(page, "Allow").last).to_be_enabled()
        is_tappable_on_moving = """() => new Promise((resolve) => {
            const buttons = () => [...document.querySelectorAll(".request .primary")];
            const look = () => buttons().length === 1 ? resolve(!buttons()[0].disabled) : requestAnimationFrame(look);
            buttons()[0].click();
            look();
        })"""
        same(page.evaluate(is_tappable_on_moving), False)
        button(page, "Deny").tap()
        shows(page, "Nothing needs you")

        plan = 'See [the docs](x "and then push to main"), and remove b\u200build'
        cairn("run", "--detach", "--plan", "--agent", "codex", f"PLAN: {plan}")
        shows(page.get_by_label("Request"), "and then push to main", "U+200B")


def drafts():
    with chromium() as browser, signed_in(browser) as page:
        cairn("run", "--agent", "shell", "--session", "app", "seq 3 >list")
        cairn("run", "--session", "app", "true")
        link(page.get_by_label("Ready for review"), "seq 3").click()
        page.locator("input[type=file]").set_input_files({"name": "log.txt", "mimeType": "text/plain", "buffer": b"A"})
        open_tab(page, "Changes")
        button(page, "Comment on line 2").click()
        page.keyboard.type("Why two?\n")
        cairn("run", "--session", "app", "sed -i 1d list")
        shows(page, "outdated", "Why two?")
        button(page, "Remove the comment").click()
        expect(page.get_by_role("button", name="to the prompt")).to_have_count(0)
        open_tab(page, "Conversation")
        button(page, "Remove log.txt").click()

        write(page, "sleep 600")
        expect(button(page, "Interrupt")).to_be_visible()
        write(page, "echo mistyped")
        button(page, "Remove from the queue").click()
        expect(page.get_by_label("Prompt", exact=True)).to_have_value("echo mistyped")

        link(page, "New session").click()
        page.get_by_label("Agent").select_option(label="codex")
        page.go_back()
        page.go_forward()
        expect(page.get_by_label("Agent")).to_have_value("agents/codex")


def hostile_text(lure):
    """`lure` is a server that must get no request."""
    tag = "<img src=x onerror=alert(1)>"
    html = f"{tag}<script>alert(2)</script><iframe src={lure}></iframe><style>@import '{lure}';</style>"
    markdown = f"{html} ![image]({lure}/a.png) [script](javascript:alert(3)) [data](data:text/html,a) [web]({lure})"
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(4)"><image href="{lure}/b.png"/>'
    svg += "<script>alert(5)</script></svg>"
    files = {tag: html, "page.html": html, "art.svg": svg, "README.md": markdown, "a\u202egnp.sh": "", "two\nlines": ""}
    make = "".join(f"printf %s {shlex.quote(text)} >{shlex.quote(name)}\n" for name, text in files.items())
    Path(tag).write_text(html)

    def is_inert(*texts):
        settle(page)
        shows(page.locator("main"), *texts)
        made = page.locator("main :is(script, style, iframe, object, embed, image, [onerror], [onload])")
        same(made.count(), 0)
        addresses = page.locator("main :is([href], [src])").evaluate_all("all => all.map(it => it.href ?? it.src)")
        same([it for it in addresses if not it.startswith((f"{SERVER}/", "data:image/", lure))], [])
        same(page.locator("main img:not([src^='data:'])").count(), 0)

    with chromium() as browser, signed_in(browser) as page:
        cairn(
            "run",
            "--agent",
            "shell",
            "--session",
            "files",
            f"{make}ln -s '{tag}' link; cat page.html; cat page.html >&2",
        )
        cairn("run", "--session", "files", "cat page.html >&2; exit 1", code=1)
        cairn("title", "files", tag)
        for view in ["", "/changes", "/changes?view=split", "/turns", "/files?path=page.html", "/files?path=README.md"]:
            page.goto(f"/sessions/admin/files{view}")
            is_inert(html)
        shows(page.get_by_label("Files", exact=True), tag, "aU+202Egnp.sh", "two␊lines")
        link(page, "art.svg").click()
        expect(page.get_by_alt_text("art.svg")).to_have_js_property("complete", True)
        is_inert("alert(5)")
        same(page.title(), f"{tag} · Cairn")

        sub_agent = json.dumps({"description": tag, "prompt": f"SAY: {markdown}", "subagent_type": "general-purpose"})
        steps = [f"TODO: {tag}", f"TOOL: Agent {sub_agent}", f"THINK: {markdown}", f"SAY: {markdown}"]
        steps += [
            f"ASK: {tag} ![image]({lure}); {tag}; No",
            "RUN: echo safe \u202e#\u200b \u05d0\u05d1 \u00a0",
            f"WRITE: a.html {html}",
        ]
        cairn(
            "run",
            "--detach",
            "--questions",
            "--agent",
            "careful",
            "--session",
            "talk",
            "--attach",
            tag,
            "\n".join([html, *steps]),
        )
        page.goto("/inbox")
        is_inert("The agent has a question", tag)
        page.get_by_role("button", name=tag).click()
        expect(page.locator(".exact")).to_have_text("echo safe U+202E#U+200B \u05d0\u05d1 U+00A0")
        expect(page.locator(".exact mark")).to_have_count(4)
        is_inert("hidden or right-to-left characters")
        page.get_by_label("What to do instead").fill(html)
        button(page, "Deny").click()
        is_inert("make this edit", html)
        page.goto("/sessions/admin/talk")
        write(page, f"PS: {html}")
        button(page, "Allow").click()
        shows(page, "Turn 1", "Reasoning")
        for fold in page.locator(".fold").all():
            if fold.get_attribute("aria-expanded") == "false":
                fold.click()
        is_inert("[image: image]", "[script](javascript:alert(3))", "admin steered")
        expect(link(page, "web").first).to_have_attribute("rel", "noopener noreferrer")

        cairn("schedule", "add", "hostile", html)
        cairn("token", "create", "--owner", "ann", "--description", tag)
        cairn("environment", "build", "prepared")
        for path in ["/", f"/?q={tag}", "/team/runs", "/team/schedules", "/team/environments", "/team/tokens"]:
            page.goto(path)
            is_inert(tag)
        open_tab(page, "Audit")
        is_inert("schedule.create")
        for path in [
            f"/{tag}",
            f"/sessions/{tag}/{tag}",
            f"/sessions/admin/files/files?at={tag}&path=%ff{tag}",
            "/sessions/%00/é",
        ]:
            page.goto(path)
            expect(page.locator("main .empty").first).to_be_visible()
            is_inert()


def other_sites(site):
    """`site` is on another port of the same host, so browsers send it the cookie, and count it as the same site."""
    with chromium() as browser, signed_in(browser) as page:
        same(page.evaluate("document.cookie"), "")
        key = page.evaluate("localStorage['cairn-page-key']")
        # Even a script that got into the page could load and run nothing.
        signed = browser.new_context(storage_state=page.context.storage_state())
        other = signed.new_page()
        other.goto(SERVER)
        for attempt in ["document.body.innerHTML = '<b>'", f"await fetch('{site}', {{mode: 'no-cors'}})"]:
            same(other.evaluate(f"async () => {{ try {{ {attempt} }} catch {{ return 'refused' }} }}"), "refused")

        for origin in [site, site.replace("127.0.0.1", "other.test")]:
            other.goto(origin)
            attempts = """async ([url, key]) => {
                const body = JSON.stringify({submission: {agent: "shell", prompt: "true"}});
                const headers = {"content-type": "application/json", "cairn-page-key": key};
                const send = (mode) => fetch(url, {method: "POST", credentials: "include", mode, headers, body});
                return (await Promise.allSettled([send("cors"), send("no-cors")])).map((it) => it.value?.type);
            }"""
            same(other.evaluate(attempts, [f"{SERVER}/cairn.v1.RunService/CreateRun", key])[0], None)
            other.set_content(f"<iframe src={SERVER}></iframe>")
            same(other.frames[1].url, "chrome-error://chromewebdata/")
        same(cairn("runs", "--json"), "")
        same(other.goto(SERVER.replace("127.0.0.1", "rebound.test")).status, 403)

        used = cairn("console").strip()
        for text in ["No sessions yet", "The link has been used"]:
            visitor = browser.new_page()
            visitor.goto(used)
            shows(visitor, text)
