"""The tools of a Messages request, as the plain functions that a model knows."""

from octavo.core.validation import InvalidValue, checked
from octavo.server.anthropic.bodies import CountTokensBody, Tool
from octavo.server.bodies import Json
from octavo.server.chat.tools import Tools


def tools_of(body: CountTokensBody) -> Tools:
    """The client's own tools. The model is not shown the others, and so never calls them."""
    choice, current = body.tool_choice, _current(body)
    own = [_definition(tool) for tool in current if tool.type in (None, "custom")]
    hosted = [tool.name for tool in current if tool.type not in (None, "custom")]
    required = choice.type in ("any", "tool")
    if required and hosted and (not own or (choice.type == "tool" and choice.name in hosted)):
        raise InvalidValue(
            "tool_choice needs a tool that only Anthropic can run; define one with an input_schema",
            "tool_choice",
        )
    tools = Tools.read(own)
    names = {"none": [], "tool": [choice.name]}.get(choice.type, list(tools.functions))
    parallel = not (choice.disable_parallel_tool_use or choice.type == "tool")
    return tools.with_choice(names, required=required, parallel=parallel)


def _current(body: CountTokensBody) -> list[Tool]:
    """The request's tools, after its system messages have added and removed theirs."""
    added: dict[str, Tool] = {}
    removed: set[str] = set()
    contents = (message.content for message in body.messages if message.role == "system")
    for block in (block for each in contents if isinstance(each, list) for block in each):
        match block:
            case {"type": "tool_addition", "tool": {"definition": definition}}:
                tool = checked("messages", definition, Tool)
                added[tool.name] = tool
                removed.discard(tool.name)
            case {"type": "tool_addition", "tool": {"name": str(name)}}:
                removed.discard(name)
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                removed.add(name)
    declared = [tool for tool in body.tools if tool.name not in added]
    return [tool for tool in (*declared, *added.values()) if tool.name not in removed]


def _definition(tool: Tool) -> Json:
    fields = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.input_schema,
        "strict": tool.strict or None,
    }
    given = {name: value for name, value in fields.items() if value is not None}
    return {"type": "function", "function": given}
