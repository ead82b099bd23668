"""The HTTP server.

Each API is one folder, such as `openai`, that is listed in `app.APIS`. It builds on `http`, on
`chat` and on the modules beside this one, none of which knows any API.
"""
