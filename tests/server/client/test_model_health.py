import pytest

from core.errors import RequestError
from core.messages import Details, StepOutput
from core.server.client.model_health import ModelHealth


def test_only_failed_trials_on_every_dp_rank_fail_the_health_check_and_a_token_restores_it():
    sent = {0: [], 1: []}
    health = ModelHealth(2, lambda dp_rank, requests: sent[dp_rank].extend(requests))

    def answer(dp_rank, *failures):
        for failure in failures:
            details = Details(finish_reason="abort" if failure else "length", failure=failure)
            health.read_trials(StepOutput({}, {sent[dp_rank].pop().id: details}))

    health.start(vocab_size=100)
    answer(0, "NaN", "NaN")
    answer(1, None, "NaN")
    health.record_failure(1, "NaN")
    health.check()
    answer(1, "NaN", "NaN")
    with pytest.raises(RequestError, match="can answer nothing: NaN"):
        health.check()
    health.record_success(0)
    health.check()
