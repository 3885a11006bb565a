"""Use the page in Chromium as a person would, and mostly by keyboard."""

import re
import shutil
import zipfile
from contextlib import contextmanager, nullcontext

import pytest
from playwright.sync_api import expect, sync_playwright

QUIET = [f"--disable-{it}" for it in ("gpu", "quic", "background-networking", "component-update", "sync")]
MARKUP = "<img src=x><b>sky</b>"
PHONE = {"width": 360, "height": 700}
expect.set_options(timeout=120_000)


@contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@contextmanager
def signed_in(browser, server):
    page, faults = browser.new_page(), []
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(server.link)
    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
    assert server.token not in page.url
    yield page
    assert not page.context.cookies()  # a browser would send one to every port of the host
    assert not page.locator('img[src="x"]').count()
    page.close()
    assert not faults


@contextmanager
def leaving_for(page, address):
    """A screen stays for a moment after its address has changed, and until then a locator would find its elements."""
    screen = page.query_selector("main > *")
    is_elsewhere = address != page.evaluate("location.href")
    yield
    if is_elsewhere:
        screen.wait_for_element_state("hidden")


def go(page, place):
    address = f"{page.url.partition('#')[0]}#/{place}"
    with leaving_for(page, address):
        page.goto(address)


def open_job(page, job):
    go(page, f"job/{job['id']}")
    expect(page.get_by_role("heading", name=job["title"], exact=True)).to_be_visible()


def press(page, name, role="button"):
    control = page.get_by_role(role, name=name, exact=True)
    expect(control).to_be_enabled()
    with leaving_for(page, control.evaluate("it => it.href")) if role == "link" else nullcontext():
        control.press("Enter")


def labelled(page, label):
    return page.get_by_label(label, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def fact(page, name):
    return page.locator(".facts div").filter(has=page.get_by_text(name, exact=True)).locator("dd")


def type_in(page, values):
    for label, value in values.items():
        labelled(page, label).fill(str(value))


def set_option(page, name, value):
    """One that is folded away."""
    labelled(page, "Find an option").fill(name)
    type_in(page, {name: value})


def pick(page, label, *names):
    for name in names:
        page.get_by_role("combobox", name=label, exact=True).fill(name)
        page.keyboard.press("Enter")


def picked(page, label):
    return (
        page.locator(".picker").filter(has=page.get_by_role("combobox", name=label, exact=True)).locator(".chip span")
    )


def upload(page, *paths):
    press(page, "Data", "link")
    labelled(page, "Upload files").set_input_files(paths)


def start(page, server, status="completed"):
    """Start the form's job, and return it once its screen shows that it has ended."""
    press(page, "Start")
    expect(page.locator("main .error:not(:empty), main [role=status] .status")).to_be_visible()
    assert "#/job/" in page.url, page.get_by_role("alert").all_inner_texts()
    job = server.ended({"id": page.url.rpartition("/")[2]}, status)
    expect(page.get_by_role("button", name="Delete")).to_be_visible()
    return job


def download(page, name):
    with page.expect_download() as started:
        page.get_by_role("link", name=re.compile(rf"^{name}( \(.*\))?$")).press("Enter")  # a size may follow
    return started.value


def unzipped(page, name, folder):
    with zipfile.ZipFile(download(page, name).path()) as archive:
        archive.extractall(folder)
    return folder


def ask(page, question):
    """Returns the reply, once it is whole."""
    type_in(page, {"Message": question})
    press(page, "Send")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    return page.locator(".turn.assistant").last


def assert_fits_a_phone(page):
    page.set_viewport_size(PHONE)
    too_wide = "[document.documentElement, ...document.querySelectorAll('.scroll')].filter(it => it.scrollWidth > it.clientWidth).length"  # noqa: E501
    assert page.evaluate(too_wide) == 0
