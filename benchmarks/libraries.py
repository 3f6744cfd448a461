"""The names that differ between the two libraries, so that each program is written once."""

import asyncio
import time
from contextlib import asynccontextmanager
from importlib import import_module


class Library:
    """Each name is imported at first use, so a process holds only what its program needs."""

    name: str

    def __getattr__(self, attribute):
        value = getattr(import_module(self.module_of(attribute)), attribute)
        setattr(self, attribute, value)
        return value


class Treadle(Library):
    name = "Treadle"

    def module_of(self, attribute):
        return "treadle"

    def sqlite_saver(self, path):
        return self.SqliteSaver(path)

    @asynccontextmanager
    async def async_saver(self, db):
        with self.open_saver(db) as saver:
            yield saver

    def scripted_model(self, respond, delay=0):
        from treadle.testing import ScriptedModel

        return ScriptedModel(lambda request: respond(request.messages), delay=delay)


class LangGraph(Library):
    name = "LangGraph"

    def module_of(self, attribute):
        return {
            "AIMessage": "langchain_core.messages",
            "AsyncPostgresSaver": "langgraph.checkpoint.postgres.aio",
            "AsyncSqliteSaver": "langgraph.checkpoint.sqlite.aio",
            "HumanMessage": "langchain_core.messages",
            "InMemorySaver": "langgraph.checkpoint.memory",
            "Send": "langgraph.types",
            "SqliteSaver": "langgraph.checkpoint.sqlite",
            "create_agent": "langchain.agents",
            "tool": "langchain_core.tools",
        }.get(attribute, "langgraph.graph")

    def sqlite_saver(self, path):
        return self.SqliteSaver.from_conn_string(str(path))

    @asynccontextmanager
    async def async_saver(self, db):
        if "://" not in db:
            async with self.AsyncSqliteSaver.from_conn_string(db) as saver:
                await saver.setup()
                yield saver
            return
        from psycopg.rows import dict_row
        from psycopg_pool import AsyncConnectionPool

        # As many connections as Treadle's saver opens.
        settings = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
        async with AsyncConnectionPool(db, min_size=10, kwargs=settings, open=False) as pool:
            saver = self.AsyncPostgresSaver(pool)
            await saver.setup()
            yield saver

    def scripted_model(self, respond, delay=0):
        from langchain_core.language_models import BaseChatModel
        from langchain_core.outputs import ChatGeneration, ChatResult

        def answer(messages):
            return ChatResult(generations=[ChatGeneration(message=respond(messages))])

        class Scripted(BaseChatModel):
            @property
            def _llm_type(self):
                return "scripted"

            def bind_tools(self, tools, **options):
                return self

            def _generate(self, messages, **options):
                if delay:
                    time.sleep(delay)
                return answer(messages)

            async def _agenerate(self, messages, **options):
                await asyncio.sleep(delay)
                return answer(messages)

        return Scripted()


class Ported(LangGraph):
    """Treadle, as a ported program uses it: with LangChain's messages and models."""

    name = "Treadle"
    sqlite_saver = Treadle.sqlite_saver

    def module_of(self, attribute):
        module = super().module_of(attribute)
        return module if module.startswith("langchain_core") else "treadle.langchain"


PORTED = Ported()
TREADLE, LANGGRAPH = Treadle(), LangGraph()
LIBRARIES = {library.name: library for library in (TREADLE, LANGGRAPH)}
