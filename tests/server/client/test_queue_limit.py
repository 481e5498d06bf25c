from types import SimpleNamespace

from core.server.client.queue_limit import QueueLimit


def sequences(job, count, dp_rank=0, has_started=False):
    return [SimpleNamespace(job=job, dp_rank=dp_rank, has_started=has_started)] * count


def test_a_burst_stays_on_trial_until_the_engine_starts_it_or_is_full():
    limit, running = QueueLimit(2), sequences("old", 3, has_started=True)
    burst = [*sequences("a", 1), *sequences("wide", 2), *sequences("b", 1), *sequences("c", 1)]
    assert dict(limit.decide(["a", "wide", "b", "c"], running + burst)) == {"a": True}
    limit.record_room(0, 3)
    assert dict(limit.decide(["wide", "b", "c"], running + burst)) == {"wide": False, "b": True, "c": False}


def test_the_limit_spans_dp_ranks_but_a_full_rank_refuses_no_job_of_another():
    limit = QueueLimit(1)
    running = sequences("old", 1, 0, has_started=True) + sequences("old", 1, 1, has_started=True)
    queued = sequences("old", 1, 0)
    limit.record_room(0, 1)
    assert dict(limit.decide(["new"], running + queued + sequences("new", 1, 1))) == {}
    assert dict(limit.decide(["new"], running + queued + sequences("new", 1, 1, has_started=True))) == {"new": True}
    limit.record_room(1, 1)
    assert dict(limit.decide(["new"], running + queued + sequences("new", 1, 1))) == {"new": False}
