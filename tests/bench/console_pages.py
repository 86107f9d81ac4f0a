"""Times the console's pages, and prints the samples as JSON. It takes a sign-in link. console.rs makes the sessions."""

import json
import shutil
import sys
from collections import defaultdict

from playwright.sync_api import sync_playwright

SAMPLES = 10
# Each view's path, what shows that it has its content, and the pane to scroll with its pixels for each frame.
VIEWS = {
    "a session": ("short", ".exchange .markdown", None),
    "1,000 turns, the conversation": ("long", ".exchange:last-child .fold", (".conversation", -60)),
    "1,000 turns, the tree": ("long/turns", ".rail:has(.turn) + .detail:has(.said):has(.line)", (".rail", 60)),
    "20,000 lines, unified": ("patch/changes", ".line.added", (".detail", 60)),
    "20,000 lines, split": ("patch/changes?view=split", ".pair", (".detail", 60)),
}
# A timer that is set within a frame fires once that frame is painted.
NOTE_THE_PAINT = """window.painted = new Promise((resolve) => {
    const look = () =>
        document.querySelector(%s) ? setTimeout(() => resolve(performance.now())) : requestAnimationFrame(look);
    requestAnimationFrame(look);
})"""
SCROLL = """async ([selector, step]) => {
    const [pane, gaps, frame] = [document.querySelector(selector), [], () => new Promise(requestAnimationFrame)];
    for (let last = await frame(); gaps.length < 300; ) {
        const before = pane.scrollTop;
        pane.scrollTop += step;
        if (pane.scrollTop === before) pane.querySelector(".more").click();
        const now = await frame();
        gaps.push(now - last);
        last = now;
    }
    return gaps;
}"""
SCRIPT_BYTES = "performance.getEntries().filter((it) => it.name.endsWith('.js')).map((it) => it.encodedBodySize)"


def main(link: str) -> None:
    samples: dict[str, list[float]] = defaultdict(list)
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        first = browser.new_page()
        first.goto(link)
        first.wait_for_selector(".session-row")
        signed_in = first.context.storage_state()
        samples["the console's compressed script"].append(sum(first.evaluate(SCRIPT_BYTES)))
        first.close()
        for name, (path, selector, scrolling) in VIEWS.items():
            for sample in range(SAMPLES):
                # A new context has an empty cache.
                context = browser.new_context(storage_state=signed_in, viewport={"width": 1440, "height": 900})
                page = context.new_page()
                page.add_init_script(NOTE_THE_PAINT % json.dumps(selector))
                page.wait_for_timeout(1000)
                page.goto(f"{link.partition('#')[0]}sessions/admin/{path}", wait_until="commit")
                samples[f"opening {name}"].append(page.evaluate("painted") / 1000)
                if scrolling and sample < 3:
                    page.wait_for_timeout(1000)
                    gaps = page.evaluate(SCROLL, list(scrolling))
                    samples[f"a frame of scrolling {name}"] += [gap / 1000 for gap in gaps]
                context.close()
    print(json.dumps(samples))


if __name__ == "__main__":
    main(sys.argv[1])
