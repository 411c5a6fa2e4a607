import json

import pytest

from tests.support.history import jobacct, store


@pytest.fixture
def reported():
    """Stores records, and gives job 1's report with its findings by kind and its suggestions by option."""

    def reported(*records):
        for record in records:
            store(record)
        answer = json.loads(jobacct("report", "1", "--json").out)
        by_kind = {finding["kind"]: finding for finding in answer["findings"]}
        assert len(by_kind) == len(answer["findings"])
        return answer | {"findings": by_kind} | {item["option"]: item for item in answer["suggestions"]}

    return reported
