"""The people of the long chaos run who work through Cairn's own clients. replicas/chaos/surroundings.rs starts them.

Each is an owner who reaches the replicas through a load balancer, and takes one session after another from its start to
its removal. They repeat what fails, as a person would, but only if its reason is one that the faults explain.
"""

import asyncio
import datetime
import itertools
import json
import os
import re
import select
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from uuid import uuid4

import httpx
from browser import button, chromium, shows, signed_in
from cairn_sdk import Cairn, errors, types
from mcp_server import connect
from playwright.sync_api import Error as PageError
from playwright.sync_api import expect
from rig import WAIT_SECONDS, cue, eventually, has, run, same

OUTAGES = ["server_unreachable", "database_unavailable", "sandbox_lost"]
PAUSE_SECONDS = 8
"""Between two sessions. It leaves most of the machine to the other people."""

client, deeds = Cairn(), Counter()


def sessions():
    """New names, until the Rust half closes standard input. Then it prints what happened."""
    cue("ready")
    for number in itertools.count():
        yield f"s{number}"
        deeds["sessions"] += 1
        if select.select([sys.stdin], [], [], PAUSE_SECONDS)[0]:
            break
    print(json.dumps(deeds))


def excuse(message, *also):
    reasons = [reason for reason in [*OUTAGES, *also] if re.search(rf'[("]{reason}[)"]', message)]
    assert reasons, message
    deeds[reasons[0]] += 1


def insist(call):
    """Repeats a call of the SDK, and returns its result."""

    def attempt():
        try:
            return [call()]
        except errors.LimitError:
            raise
        except errors.CairnError as error:
            excuse(str(error))

    return eventually(attempt)[0]


def insist_on_command(*arguments, also=()):
    """Repeats a command, and returns its last line of JSON."""

    def attempt():
        command = ["cairn", *arguments, "--json"]
        done = subprocess.run(command, capture_output=True, text=True, input="", timeout=WAIT_SECONDS)
        if done.returncode == 0:
            return json.loads(done.stdout.splitlines()[-1])
        excuse(f"{arguments}: {done.stdout[-2000:]} {done.stderr}", *also)

    return eventually(attempt)


def take(session, prompt, **options):
    """Takes a turn. It has one id, so that an outage does not run it twice."""
    return insist(partial(session.start, prompt, run_id=uuid4().hex, **options)).wait()


def finish(session, prompt, **options):
    """Takes a turn, again if its sandbox is lost."""
    for _ in range(10):
        try:
            return take(session, prompt, **options)
        except errors.RunFailedError as error:
            excuse(str(error))
    raise AssertionError("every attempt lost its sandbox")


def runs_once_idle(name):
    def probe():
        runs = insist(lambda: list(client.session(name).runs()))
        return all(it.end_time for it in runs) and runs

    return eventually(probe)


def remove(session):
    def attempt():
        with suppress(errors.NotFoundError):
            session.delete()

    insist(attempt)


def bot():
    """Has Claude Code call a function, ask a question, and have a plan and a command approved."""
    calls = []

    def lookup(ticket: str) -> str:
        """Finds a ticket."""
        calls.append(ticket)
        return f"{ticket} is number {len(calls)}."

    def answer(request):
        return "Rightwards" if request.question else True

    for name in sessions():
        session = client.session(name, agent="claude-asks")
        script = f"TOOL: mcp__client__lookup {json.dumps({'ticket': name})}\nASK: Which way?; Left; Right"
        before, losses = len(calls), deeds["sandbox_lost"]
        said = finish(session, f"{script}\nRUN: echo asked >>log", tools=[lookup], on_request=answer).answer
        assert len(calls) - before <= 1 + deeds["sandbox_lost"] - losses, "the function was called twice for one turn"
        same((said.count(f"{name} is number {len(calls)}."), said.count("Rightwards")), (1, 1))
        finish(session, "PLAN: Add a line\nRUN: echo planned >>log", plan=True, on_request=answer)
        same(insist(partial(session.exec, "cat log")).stdout, "asked\nplanned\n")
        remove(session)


def spender():
    """Makes a new owner for each session, whose third request reaches the cap."""

    def usage_with(owner, requests):
        usage = insist(partial(owner.api.call, types.ListUsageRequest())).total
        return usage.requests >= requests and usage

    def count_takeovers(event):
        deeds["takeovers"] += bool(event.status and "taken the turn over" in event.status.message)

    def upsets():
        """At each, the last request can stay in flight on a frozen replica, while another replica admits the next."""
        return deeds["takeovers"] + deeds["sandbox_lost"]

    script = "".join(f"RUN: touch step{step}\n" for step in range(12))
    for name in sessions():
        day, earlier = datetime.datetime.now(datetime.UTC).date(), upsets()
        token = types.Token(owner=f"spender-{name}", role=types.Role.USER)
        with Cairn(token=insist(partial(client.api.call, types.CreateTokenRequest(token=token))).secret) as owner:
            session, steps = owner.session(name, agent="codex"), 0
            for _ in range(10):
                try:
                    turn = take(session, script, model="gpt-6-sol", on_event=count_takeovers)
                except errors.LimitError as error:
                    same(error.reason, "spending_cap_reached")
                    break
                except errors.RunFailedError as error:
                    excuse(str(error), "spending_cap_reached")
                else:
                    same(turn.run.stop_reason, types.StopReason.SPENDING_CAP)
                    steps += turn.checkpoint.changed_files
                    deeds["stopped at the cap"] += 1
            else:
                raise AssertionError("the cap refuses nothing")
            usage = eventually(partial(usage_with, owner, steps))
            # The cap begins anew at midnight. A request whose replica died counts only at its estimate.
            if datetime.datetime.now(datetime.UTC).date() == day:
                assert usage.requests - usage.estimated_requests <= 3 + upsets() - earlier, usage
            remove(session)


def reviewer():
    """Prompts, steers and approves in the console. The page is never reloaded, and must still show each thing once."""

    def open_session(name):
        with suppress(PageError):
            page.goto(f"/sessions/reviewer/{name}")
            page.get_by_text("Turn 1").wait_for(timeout=5000)
            return True

    def send(text):
        def press():
            if box.input_value():
                deeds["presses of Enter"] += 1
                box.press("Enter")
                expect(box).to_be_editable()
            return not box.input_value()

        box = page.get_by_label("Prompt", exact=True)
        box.fill(text)
        eventually(press)

    def allow_until_it_ends(exchange):
        with suppress(PageError):
            button(exchange, "Allow").click(timeout=1000)
        return exchange.locator("footer.ending").count()

    with chromium() as browser, signed_in(browser) as page:
        for name in sessions():
            finish(client.session(name, agent="codex-asks"), "Hello")
            eventually(partial(open_session, name))
            prompt, steer = "RUN: echo allowed >>log", "PS: keep it short"
            send(prompt)
            exchange = page.locator("article").filter(has=page.locator(".said", has_text=prompt))
            expect(exchange.locator(".request, footer.ending").first).to_be_visible()
            send(steer)
            eventually(partial(allow_until_it_ends, exchange))

            [asked] = [it for it in runs_once_idle(name) if it.prompt == prompt]
            if asked.error:
                same(asked.error.reason, "sandbox_lost")
                shows(exchange, "failed: sandbox_lost")
            else:
                same((asked.answer.count(steer), asked.answer.count(prompt)), (1, 0))
                expect(exchange.locator(".markdown").filter(has_text="HEARD")).to_have_count(1)
                shows(exchange, "allowed by reviewer", "Turn 2")
                same(insist(partial(client.session(name).read_text, "log")), "allowed\n")
                deeds["approved"] += 1
            page.goto("about:blank")
            remove(client.session(name))


def assistant():
    """Hands a task over through `cairn mcp`, approves its command, and tries the result in a fork."""
    asyncio.run(hand_over())


async def hand_over():
    async def call(tool, done=None, **arguments):
        """`done` is the reason which says that an earlier attempt arrived."""
        async with asyncio.timeout(WAIT_SECONDS):
            while True:
                result = await server.call_tool(tool, arguments)
                text = result.content[0].text
                if not result.is_error or f"({done})" in text:
                    return text
                excuse(text)
                await asyncio.sleep(0.2)

    async with connect("--answer-requests") as server:
        for name in sessions():
            # Without a name, a `start` that is repeated begins a session of its own.
            started = await call("start", agent="codex-asks", prompt=f"RUN: echo {name} >>log")
            run_id, session = re.findall(r"Started run (\w+) in session (\S+)\.", started)[0]
            async with asyncio.timeout(WAIT_SECONDS):
                while not re.match("The run (completed|failed)", report := await call("wait", run=run_id)):
                    for request in re.findall(r"an answer to request (\S+)", report):
                        await call("answer", done="request_resolved", request=request, allow=True)
            if "The run failed" in report:
                excuse(report)
            else:
                has(await call("changes", session=session), f"@@ -0,0 +1 @@\n+{name}\n")
                await call("fork", done="session_exists", session=session, name=name)
                same((await call("exec", session=name, command="cat log")).count(name), 1)
                remove(client.session(name))
                deeds["handed over"] += 1
            remove(client.session(session))


def developer(remote, api, token):
    """Goes from a checkout to a reviewed pull request, with the CLI."""
    forge = httpx.Client(base_url=api, headers={"authorization": f"token {token}"}, timeout=WAIT_SECONDS)
    Path(".gitconfig").write_text("[user]\nname = Test\nemail = test@example.invalid\n")
    run("git", "clone", "--quiet", remote, "app")
    os.chdir("app")

    def turn(*options):
        """Returns the name of its session."""
        for _ in range(10):
            queued = insist_on_command("run", "--detach", "--id", uuid4().hex, *options)
            session = queued["session"].removeprefix("sessions/")
            if not (error := runs_once_idle(session)[0].error):
                return session
            same(error.reason, "sandbox_lost")
        raise AssertionError("every attempt lost its sandbox")

    def publish(session):
        """A replica that was frozen may have lost its turn to open the pull request."""
        return insist_on_command("publish", session, "--pull-request", also=["server_busy"])["pull_request"]["number"]

    def is_addressed(session):
        insist_on_command("review", "--detach", session)
        runs_once_idle(session)
        return "reviewed" in insist(lambda: client.session(session).read_text("log"))

    for name in sessions():
        run("git", "clean", "--quiet", "--force")
        Path("draft").write_text(f"{name}\n")
        session = turn("--here", "--agent", "forge", "RUN: cat draft >>log")
        insist_on_command("apply", session)
        # Both edits are to one line, so the second conflicts if the checkout has forgotten the first.
        for version in ["first", "second"]:
            Path("draft").write_text(f"{version}\n")
            insist_on_command("send", session, also=["head_moved"])
        turn("--session", session, "RUN: cat draft >>log")
        insist_on_command("apply", session)
        same(Path("log").read_text(), f"{name}\nsecond\n")

        number = publish(session)
        forge.post(f"/issues/{number}/comments", json={"body": "Add\nRUN: echo reviewed >>log"}).raise_for_status()
        eventually(partial(is_addressed, session))
        same(publish(session), number)
        same([it["number"] for it in forge.get("/pulls", params={"state": "open"}).json()], [int(number)])
        same(forge.get("/raw/log", params={"ref": f"cairn/{session}"}).text, f"{name}\nsecond\nreviewed\n")
        forge.patch(f"/pulls/{number}", json={"state": "closed"}).raise_for_status()
        remove(client.session(session))
