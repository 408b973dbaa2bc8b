"""Headless Chromium, and a browser's requests without one."""

import http.client
import json
import os
import shutil
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest
from selenium import webdriver
from selenium.common import NoSuchElementException, StaleElementReferenceException
from selenium.webdriver.common.by import By

from tests.waiting import until

_FLAGS = [
    "--headless",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # root cannot have one
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--window-size=1280,900",
]


def program(name):
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


class Browser(webdriver.Chrome):
    def __init__(self):
        options = webdriver.ChromeOptions()
        options.binary_location = program("chromium")
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        for flag in _FLAGS:
            options.add_argument(flag)
        super().__init__(options, webdriver.ChromeService(program("chromedriver")))

    def text(self, selector="main"):
        script = "return document.querySelector(arguments[0])?.innerText ?? ''"
        return self.execute_script(script, selector)

    def shows(self, words, selector="main"):
        until(lambda: words in self.text(selector))

    def click(self, words):
        path = f'//*[self::a or self::button][normalize-space() = "{words}"]'
        self.use(By.XPATH, path, lambda element: element.click())

    def type(self, name, text):
        self.use(By.NAME, name, lambda field: (field.clear(), field.send_keys(text)))

    def use(self, by, value, action):
        """Looks again if the element is not there yet, or a refresh has just replaced it."""

        def succeeds():
            with suppress(NoSuchElementException, StaleElementReferenceException):
                action(self.find_element(by, value))
                return True
            return False

        until(succeeds)

    def sign_in(self, client):
        self.get(client.sign_in_link())
        self.shows("Machines by load")


def request(url, method="GET", body=None, **headers):
    """The response, with its `text`. Underscores in a header's name stand for dashes."""
    address = urlsplit(url)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if body is not None:
        body, headers["Content-Type"] = json.dumps(body), "application/json"
    with closing(http.client.HTTPConnection(address.netloc)) as connection:
        connection.request(method, f"{address.path}?{address.query}", body, headers)
        response = connection.getresponse()
        response.text = response.read().decode()
    return response


def sign_in(url, **body):
    return request(f"{url}/ui/calls/session", "POST", body, Cellsched_Session="none")


class Visitor:
    """Signs in with a token, and then sends what the pages' script would."""

    def __init__(self, url, token):
        answer = sign_in(url, token=token)
        assert answer.status == 200, answer.text
        self.url, self.session = url, json.loads(answer.text)

    def get(self, path):
        return self.call(path, method="GET")

    def call(self, path, body=None, method="POST"):
        return request(f"{self.url}/ui{path}", method, body, Cellsched_Session=self.session)
