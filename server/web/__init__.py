"""The web view: pages rendered on the server, which fetch themselves again to stay current.

Pages only read. Their buttons and logs call the API's own route functions, which `app` mounts a
second time behind a browser's session. Nothing is loaded from another host, and nothing is inline.
"""
