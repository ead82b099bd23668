"""The one path from a conversation to a reply, whichever API asked for it.

An API translates its request into a `Conversation`, which `render_prompt` makes a prompt. A
`ReplyFormat` says what may follow that prompt, and a `ChatTurn` generates it. The turn hands each
`ChatUpdate` to the API's renderer, which writes the API's own JSON.
"""
