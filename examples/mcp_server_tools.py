"""Give an agent the tools of an MCP server. This file is the server too, when run with --serve."""

import sys

from treadle import AIMessage, Command, InMemorySaver, create_agent, mcp_tools
from treadle.testing import ScriptedModel


def serve():
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("lights")

    @server.tool()
    def switch(room: str, on: bool) -> str:
        """Switch the light in a room."""
        return f"The light in the {room} is {'on' if on else 'off'}."

    server.run()


def main():
    call = {"name": "switch", "args": {"room": "hall", "on": True}}
    model = ScriptedModel([AIMessage(tool_calls=[call]), "It is on."])  # Or "openai:gpt-6-luna".
    config = {"configurable": {"thread_id": "home"}}

    with mcp_tools([sys.executable, __file__, "--serve"], needs_approval=["switch"]) as tools:
        agent = create_agent(model, tools, checkpointer=InMemorySaver())
        (question,) = agent.invoke({"messages": "Light the hall."}, config)["__interrupt__"]
        print("Approving", question.value["tool"], question.value["args"])
        for message in agent.invoke(Command(resume=True), config)["messages"]:
            message.pretty_print()


if __name__ == "__main__":
    serve() if "--serve" in sys.argv else main()
