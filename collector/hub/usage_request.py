"""The request `usage`: a question of usage/question.py, answered within the caller's scope."""

from jobacct.collector.hub.lookup import check_users
from jobacct.collector.hub.store import HubStore
from jobacct.collector.usage.answer import Answer, answer
from jobacct.collector.usage.dialects import duckdb_engine
from jobacct.collector.usage.question import Question
from jobacct.collector.usage.scope import ReaderScope


def usage(store: HubStore, scope: ReaderScope, request: object) -> Answer:
    question = Question.from_json(request)
    check_users(scope, question.uids)
    with store.reading() as sql:  # one moment, so that the parts agree
        return answer(duckdb_engine(sql), question, scope)
