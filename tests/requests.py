"""HTTP without our client."""

import json
import urllib.error
import urllib.request

from cellsched.cellstate.settings import server_address


def request(path, method="GET", body=None, token=True, **headers):
    [url], secret = server_address()
    if token:
        headers["Authorization"] = f"Bearer {secret if token is True else token}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        answer = opener.open(urllib.request.Request(url + path, body, headers, method=method))
    except urllib.error.HTTPError as error:
        answer = error
    with answer:
        is_json = answer.headers.get_content_type() == "application/json"
        return answer.status, json.load(answer) if is_json else answer.read()
