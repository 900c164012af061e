"""Reading a built site in headless Chromium, as a visitor would, and listing what is wrong."""

import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

WIDE, NARROW = {"width": 1400, "height": 900}, {"width": 360, "height": 740}
NO_SCRIPT = {"content_type": "text/javascript", "body": ""}
# Markdown or TeX that has reached the reader as it was typed.
UNRENDERED = re.compile(r"\]\(|`|\*\*\w|\|-{3}|^(?:[-*]|:::|>>>) |\$[^$\n]+\$|\\[a-z]{2,}", re.M)

CONTENTS = """() => {
  const prose = document.querySelector("article").cloneNode(true);
  prose.querySelectorAll("pre, code, style, .output").forEach(each => each.replaceWith("code"));
  return {
    ids: [...document.querySelectorAll("[id]")].map(each => each.id),
    links: [...document.querySelectorAll("a[href]")].map(each => each.href),
    hinted: [...document.querySelectorAll("link[rel=preconnect], link[rel=dns-prefetch]")]
      .map(each => each.href),
    blank: [...document.images].filter(each => !each.naturalWidth).map(each => each.src),
    prose: prose.textContent,
  };
}"""
# The theme hides what passes the window's edge, so the page's own width would not show it.
PAST_THE_EDGE = """() => {
  const article = document.querySelector("article");
  const edge = article.parentElement.getBoundingClientRect().right;
  const scrolls = box => box !== article
    && (/auto|scroll/.test(getComputedStyle(box).overflowX) || scrolls(box.parentElement));
  const texts = document.createTreeWalker(article, NodeFilter.SHOW_TEXT), range = new Range();
  const parts = [...article.querySelectorAll("img, table, pre")];
  while (texts.nextNode()) parts.push(texts.currentNode);
  return parts.filter(part => {
    range.selectNode(part);
    const isPast = (part instanceof Text ? range : part).getBoundingClientRect().right > edge + 1;
    return isPast && !part.parentElement.closest(".headerlink") && !scrolls(part.parentElement);
  }).map(part => (part.src || part.textContent).trim().slice(0, 60));
}"""


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def served(folder):
    """Gives the address at which this machine alone can read `folder`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_QuietHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@contextmanager
def visitor(browser, address, faults):
    """A tab that adds to `faults` each request that fails, and stops any that leaves the site."""
    with browser.new_context(viewport=WIDE, reduced_motion="reduce") as context:
        context.set_default_timeout(120_000)
        tab = context.new_page()

        def note(fault):
            faults.append(f"{tab.url.removeprefix(address)}: {fault}")

        def stop(route):
            note(f"outside request for {route.request.url}")
            route.abort()

        context.route(re.compile(f"^(?!{re.escape(address)})"), stop)
        context.on("response", lambda reply: reply.status < 400 or note(f"missing {reply.url}"))
        tab.on("pageerror", lambda error: note(f"script error: {error.message}"))
        yield tab


def faults_of(browser, folder):
    """A line for each fault of each page in `folder`."""
    faults, pages = [], {}
    with served(folder) as address, visitor(browser, address, faults) as tab:
        # Each page would index the whole site anew, which takes longer than all the rest.
        tab.route("**/workers/search*.js", lambda route: route.fulfill(**NO_SCRIPT))
        for path in sorted(folder.rglob("*.html")):
            name = path.relative_to(folder).as_posix()
            tab.goto(address + name)
            page = pages[name] = tab.evaluate(CONTENTS)
            faults += [f"{name}: broken figure {source}" for source in page["blank"]]
            # A hint connects with no request, so `visitor` does not see it.
            faults += [f"{name}: outside connection to {host}" for host in page["hinted"]]
            for found in UNRENDERED.finditer(page["prose"]):
                faults.append(f"{name}: unrendered {page['prose'][found.start() :][:60]!r}")
            for size in (WIDE, NARROW) if tab.viewport_size == WIDE else (NARROW, WIDE):
                tab.set_viewport_size(size)
                for part in tab.evaluate(PAST_THE_EDGE):
                    faults.append(f"{name}: overflow at {size['width']} px of {part!r}")
    for name, page in pages.items():
        for link in sorted(set(page["links"])):
            if link.startswith(address) and not _leads_somewhere(link, folder, pages):
                faults.append(f"{name}: broken link to {link.removeprefix(address)}")
    return faults


def _leads_somewhere(link, folder, pages):
    parts = urlsplit(link)
    name, anchor = unquote(parts.path).lstrip("/") or "index.html", unquote(parts.fragment)
    return anchor in ("", *pages[name]["ids"]) if name in pages else (folder / name).is_file()
